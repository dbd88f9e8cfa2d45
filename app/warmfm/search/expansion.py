"""Query expansion: the indexed terms that each word of a query stands for.

Every decision rests on words and on counts of current records, so all replicas make the same ones.
"""

from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.search_postings import FEATURES, FIELD_COUNT, TITLE

from warmfm import limits
from warmfm.dataset.search_text import get_number_forms, is_unspaced, split_words
from warmfm.errors import InvalidInput
from warmfm.features.function_words import FUNCTION_WORDS
from warmfm.search.index_reader import IndexReader
from warmfm.search.spelling import find_corrections

MatchKind = Literal["exact", "inflection", "compound", "prefix", "spelling"]

TITLE_ONLY, TITLE_AND_FEATURES = TITLE + 1, FEATURES + 1  # values of `field_count`
_STOP_WORDS = FUNCTION_WORDS | {"a", "my", "our", "your", "some"}
_MIN_PREFIX_LENGTH = 3  # a shorter prefix matches in titles only, and only as the last word
_MIN_JOINED_PREFIX_LENGTH = 5
# Without "i", "v" and "x", which are more often words or letters.
_ROMAN_NUMERALS = {"2": "ii", "3": "iii", "4": "iv", "6": "vi", "7": "vii", "8": "viii", "9": "ix"}
_OTHER_NUMERALS = _ROMAN_NUMERALS | {roman: digit for digit, roman in _ROMAN_NUMERALS.items()}

_NUMBER_FORM_QUALITY = 0.98
_COMPOUND_QUALITY = 0.97
_STEM_QUALITY = 0.8  # also of a completion of something that is no word
_COMPLETION_QUALITY = 0.5


class TermGroup(NamedTuple):
    """Terms that match a word equally well.

    Attributes:
        terms: int32 [n].
        quality: from 0 to 1, where 1 is the word itself.
        field_count: the terms match in that many fields, starting with the title.
        first_term: unless -1, the terms match only directly after this one.
    """

    kind: MatchKind
    terms: Array
    quality: float
    field_count: int = FIELD_COUNT
    first_term: int = -1


class QueryWord(NamedTuple):
    """An item that lacks a word with `is_required` is at most a partial match."""

    text: str
    is_required: bool
    groups: list[TermGroup]

    @property
    def is_indexed(self) -> bool:
        """Whether an item has some form of the word, without completion or correction."""
        return any(group.kind not in ("prefix", "spelling") for group in self.groups)


def expand_query(index: IndexReader, query: str) -> list[QueryWord]:
    """Return the distinct words of `query`. The last is also a prefix, unless a space follows."""
    all_texts = split_words(query)
    if len(all_texts) > limits.MAX_QUERY_WORDS:
        raise InvalidInput(f"query: more than {limits.MAX_QUERY_WORDS} words")
    texts = _drop_boundary_bigrams(index, list(dict.fromkeys(all_texts)))
    unfinished_text = all_texts[-1] if all_texts and not query[-1].isspace() else None
    has_content_word = not _STOP_WORDS.issuperset(texts)
    words = [
        QueryWord(text, text not in _STOP_WORDS or not has_content_word, _find_forms(index, text))
        for text in texts
    ]
    for first, second in pairwise(words):
        groups = _find_joined(index, first.text, second.text, second.text == unfinished_text)
        first.groups.extend(groups)
        second.groups.extend(groups)
    for word in words:
        if not is_unspaced(word.text):
            _add_inexact_groups(index, word, words, word.text == unfinished_text)
        if not word.is_required:  # nearly every description has it
            word.groups[:] = [
                group._replace(field_count=min(group.field_count, TITLE_AND_FEATURES))
                for group in word.groups
            ]
    return words


def _drop_boundary_bigrams(index: IndexReader, texts: list[str]) -> list[str]:
    """Drop each unknown bigram whose characters are in known ones: it spans two words."""
    bigrams = [text for text in texts if is_unspaced(text)]
    known = {text for text in bigrams if len(_find_used_terms(index, [text]))}
    return [
        text
        for text in texts
        if text not in bigrams or text in known or not set(text) <= set("".join(known))
    ]


def _find_used_terms(index: IndexReader, texts: list[str]) -> Array:
    # For a few words, single lookups cost less than the arrays of one batch.
    found = map(index.vocabulary.words.find_index, texts)
    terms = np.array([term for term in found if term >= 0], np.int32)
    return np.asarray(terms[index.count_postings(terms) > 0]) if len(terms) else terms


def _find_forms(index: IndexReader, text: str) -> list[TermGroup]:
    """Return the groups for `text` itself, for its singular or plural, and for its stem."""
    terms = index.vocabulary.find_by_stem(text)
    terms = terms[index.count_postings(terms) > 0]
    number_forms = get_number_forms(text)
    if numeral := _OTHER_NUMERALS.get(text):
        terms = np.append(terms, _find_used_terms(index, [numeral]))
        number_forms.append(numeral)
    terms_by_quality: dict[float, list[int]] = {}
    for term, name in zip(terms.tolist(), index.vocabulary.words.get_names(terms), strict=True):
        quality = _NUMBER_FORM_QUALITY if name in number_forms else _STEM_QUALITY
        terms_by_quality.setdefault(1 if name == text else quality, []).append(term)
    return [
        TermGroup("exact" if quality == 1 else "inflection", np.array(group, np.int32), quality)
        for quality, group in sorted(terms_by_quality.items(), reverse=True)
    ]


def _find_joined(
    index: IndexReader, first: str, second: str, is_unfinished: bool
) -> list[TermGroup]:
    """Return the groups that find "teacup" for "tea cup", and for "tea cu"."""
    joined = first + second
    if (first[-1].isdigit() and second[0].isdigit()) or is_unspaced(first):
        return []
    forms = [form for form in get_number_forms(joined) if form != first]
    groups = [TermGroup("compound", _find_used_terms(index, forms), _COMPOUND_QUALITY)]
    if is_unfinished and len(joined) >= _MIN_JOINED_PREFIX_LENGTH and len(second) > 1:
        terms = index.vocabulary.find_by_prefix(joined)
        groups.append(TermGroup("prefix", terms, _COMPLETION_QUALITY, TITLE_ONLY))
    return [group for group in groups if len(group.terms) and _count_postings(index, [group])]


def _find_splits(index: IndexReader, text: str) -> list[TermGroup]:
    """Return the groups that find "tea cup" for "teacup", and "500 ml" for "500ml"."""
    groups = []
    for stop in range(1, len(text)):
        first_term = index.vocabulary.words.find_index(text[:stop])
        if first_term >= 0 and not text[stop - 1 : stop + 1].isdigit():
            terms = _find_used_terms(index, get_number_forms(text[stop:]))
            if len(terms) and index.has_pair(first_term, terms, TITLE_AND_FEATURES):
                groups.append(
                    TermGroup("compound", terms, _COMPOUND_QUALITY, TITLE_AND_FEATURES, first_term)
                )
    return groups


def _add_inexact_groups(
    index: IndexReader, word: QueryWord, words: list[QueryWord], is_unfinished: bool
) -> None:
    """Add splits, completions and corrections, each limited by what the earlier ones match."""
    text, is_required, groups = word
    groups += _find_splits(index, text)
    is_known = any(group.quality > _STEM_QUALITY for group in groups)
    is_short = len(text) < _MIN_PREFIX_LENGTH
    if text.isdigit():  # "2" is no start of "2003" where it is a word
        is_prefix = is_unfinished and not is_known
    else:
        is_prefix = is_unfinished or not (groups or is_short)
    if is_prefix:
        terms = index.vocabulary.find_by_prefix(text)
        for other in words:  # in "star s", the prefix does not stand for "star"
            if other is not word and other.text.startswith(text):
                terms = terms[terms != index.vocabulary.words.find_index(other.text)]
        field_count = TITLE_ONLY if is_short else TITLE_AND_FEATURES if is_known else FIELD_COUNT
        if index.count_postings(terms, field_count).any():
            quality = _COMPLETION_QUALITY if is_known else _STEM_QUALITY
            groups.append(TermGroup("prefix", terms, quality, field_count))
    if is_required and not is_short:
        posting_count = _count_postings(index, groups)
        for correction, quality in find_corrections(index, text, posting_count, is_unfinished):
            groups += [
                TermGroup("spelling", group.terms, quality * group.quality)
                for group in _find_forms(index, correction)
            ]


def _count_postings(index: IndexReader, groups: list[TermGroup]) -> int:
    """Return the number of postings of the group that has the most."""
    counts = (index.count_postings(group.terms, group.field_count).sum() for group in groups)
    return int(max(counts, default=0))
