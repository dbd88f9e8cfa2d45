"""Spelling correction against the catalog's own words."""

import numpy as np
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist
from warmfm_kernels.jit import Array

from warmfm.search.index_reader import IndexReader

_MIN_LENGTH = 4  # a shorter word is corrected only by a transposition
_MIN_LENGTH_FOR_TWO_EDITS = 7
_MIN_KNOWN_LENGTH = 5  # to correct a word that some item has
_MIN_PREFIX_LENGTH = 6  # to correct an unfinished word
_MAX_TYPO_POSTINGS = 2  # a word that occurs this rarely may be the catalog's own typo
_MIN_LENGTH_FOR_VARIANTS = 8  # such long words one edit apart are mostly spellings of one word
_MIN_FREQUENCY_RATIO = 20  # between the correction of a known word and that word
_MAX_CORRECTIONS = 3
_BEST_QUALITY, _OTHER_QUALITY = 0.6, 0.5
_SUBSTITUTION_PENALTY = 4  # divides the frequency; most typos omit, add or transpose letters
_FIRST_LETTER_PENALTY = 10


def find_corrections(
    index: IndexReader, text: str, posting_count: int, is_unfinished: bool
) -> list[tuple[str, float]]:
    """Return the likeliest words meant by `text`, best first, each with a quality from 0 to 1.

    `posting_count` says how often `text` matches without a correction.
    """
    is_common = posting_count > _MAX_TYPO_POSTINGS
    if (is_common and len(text) < _MIN_LENGTH_FOR_VARIANTS) or any(map(str.isdigit, text)):
        return []
    if posting_count:
        counts = _find_near_words(index, text, 1) if len(text) >= _MIN_KNOWN_LENGTH else {}
        min_count = _MIN_FREQUENCY_RATIO * posting_count
        counts = {word: count for word, count in counts.items() if count >= min_count}
    else:
        counts = _find_unknown_word(index, text, is_unfinished)
    likelihoods = {word: count / _get_penalty(text, word) for word, count in counts.items()}
    words = sorted(likelihoods, key=lambda word: (-likelihoods[word], word))[:_MAX_CORRECTIONS]
    return [
        (word, _BEST_QUALITY if word == words[0] and word[0] == text[0] else _OTHER_QUALITY)
        for word in words
    ]


def _find_unknown_word(index: IndexReader, text: str, is_unfinished: bool) -> dict[str, int]:
    """Return the posting count of each candidate, from the first method that has any."""
    counts = _find_near_words(index, text, 1)
    if len(text) < _MIN_LENGTH:
        return {word: count for word, count in counts.items() if sorted(word) == sorted(text)}
    if not counts and len(text) > _MIN_LENGTH and text.endswith("s"):
        counts = _find_near_words(index, text[:-1], 1)  # the catalog may have only the singular
    if not counts and len(text) >= _MIN_LENGTH_FOR_TWO_EDITS:
        counts = _find_near_words(index, text, 2)
    if not counts and is_unfinished and len(text) >= _MIN_PREFIX_LENGTH:
        terms = index.vocabulary.find_completion_candidates(text)
        words = index.vocabulary.words.get_names(terms)
        is_near = np.zeros(len(words), bool)
        for length in len(text), len(text) + 1:
            is_near |= _is_near(text, [word[:length] for word in words], 1)
        counts = _count_words(index, terms[is_near])
    return counts


def _find_near_words(index: IndexReader, text: str, max_distance: int) -> dict[str, int]:
    """With two edits, the first letter must be equal, which keeps nonsense from matching."""
    prefix = text[0] if max_distance > 1 else ""
    terms = index.vocabulary.find_spelling_candidates(text, max_distance, prefix)
    is_near = _is_near(text, index.vocabulary.words.get_names(terms), max_distance)
    return _count_words(index, terms[is_near])


def _is_near(text: str, words: list[str], max_distance: int) -> Array:
    """A transposition counts as one edit."""
    distances = cdist([text], words, scorer=OSA.distance, score_cutoff=max_distance)
    return np.asarray(distances[0] <= max_distance)


def _count_words(index: IndexReader, terms: Array) -> dict[str, int]:
    words = index.vocabulary.words.get_names(terms)
    pairs = zip(words, index.count_postings(terms).tolist(), strict=True)
    return {word: count for word, count in pairs if count}


def _get_penalty(text: str, word: str) -> int:
    is_substitution = len(word) == len(text) and sorted(word) != sorted(text)
    penalty = _SUBSTITUTION_PENALTY if is_substitution else 1
    return penalty * (_FIRST_LETTER_PENALTY if word[0] != text[0] else 1)
