"""Text analysis for search, applied equally to items and to queries.

It is separate from `tokenizer`, whose tokens are part of stored models and must not change.
"""

import re
import unicodedata
from functools import lru_cache

import numpy as np
import Stemmer

from warmfm.dataset.tokenizer import MAX_WORD_LENGTH, UNSPACED_SCRIPTS

MAX_INDEXED_CHARACTERS = 6_000  # of a field

_WORD_BYTE = r"a-z0-9.\x80-\U0010ffff"
IS_WORD_BYTE = np.array([bool(re.match(f"[{_WORD_BYTE}]", chr(byte))) for byte in range(256)])
_WORD_PATTERN = re.compile(f"[{_WORD_BYTE}]{{1,{MAX_WORD_LENGTH}}}")
_COMPOUND_PATTERN = re.compile(f"(?<![{_WORD_BYTE}])[{_WORD_BYTE}]++(?:[-'][{_WORD_BYTE}]++)+")
_UNSPACED_PATTERN = re.compile(f"[{UNSPACED_SCRIPTS}]+")
_NON_ASCII_PATTERN = re.compile(r"[^\x00-\x7f]+")
# Each of these starts with a literal character, which `re` finds without running the pattern.
_CONTRACTION_PATTERN = re.compile(r"'(?=(?:s|t|d|m|re|ll|ve)\b)")
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))")
_DECIMAL_COMMA_PATTERN = re.compile(r",(?<=\d,)(?=\d)")
_INITIALS_DOT_PATTERN = re.compile(r"\.(?<=\b[a-z]\.)(?=[a-z]\b)")
_FULL_STOP_PATTERN = re.compile(r"\.(?!(?<=\d\.)\d)")

# Latin, Greek and Cyrillic accents, Hebrew and Arabic vowel marks, and invisible characters.
_IGNORED_PATTERN = re.compile(
    r"[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u064b-\u065f\u0640\xad\u200c\u200d\ufe00-\ufe0f]"
)
_REPLACEMENTS = (
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th"}
    | dict.fromkeys("’‘ʼ´", "'")
    | dict.fromkeys("‐‑", "-")
    | {"×": "x"}
    | {chr(code): chr(code - 0x60) for code in range(0x30A1, 0x30F7)}  # katakana to hiragana
)
_CYRILLIC_PATTERN = re.compile(r"[\u0400-\u04ff]")
# Snowball removes only regular suffixes.
_SINGULARS = {
    "calves": "calf",
    "children": "child",
    "feet": "foot",
    "geese": "goose",
    "halves": "half",
    "knives": "knife",
    "leaves": "leaf",
    "loaves": "loaf",
    "men": "man",
    "mice": "mouse",
    "scarves": "scarf",
    "shelves": "shelf",
    "teeth": "tooth",
    "wives": "wife",
    "wolves": "wolf",
    "women": "woman",
}
_PLURALS = {singular: plural for plural, singular in _SINGULARS.items()}


def prepare_field(text: str, joins_compounds: bool = True) -> bytes:
    """Return UTF-8 in which each run of IS_WORD_BYTE is a word of an item's `text`.

    Words that only aid matching come last, so that the others stay adjacent: single characters of
    scripts without spaces and, if `joins_compounds`, "tshirt" for "t-shirt".
    """
    text = _fold_text(text[:MAX_INDEXED_CHARACTERS])
    extra_words: list[str] = []
    if not text.isascii():
        extra_words += "".join(_UNSPACED_PATTERN.findall(text))
        text = _UNSPACED_PATTERN.sub(_format_bigrams, text)
    if joins_compounds and ("-" in text or "'" in text):
        compounds = (re.sub("[-']", "", chunk) for chunk in _COMPOUND_PATTERN.findall(text))
        extra_words += (compound for compound in compounds if not compound.isdigit())
    return " ".join([text, *extra_words]).encode()


def split_prepared_field(prepared_text: bytes) -> list[str]:
    """Return the words that the index holds for a result of `prepare_field`."""
    return _WORD_PATTERN.findall(prepared_text.decode())


def split_words(text: str) -> list[str]:
    """Return the words of a query. A script without spaces yields overlapping bigrams."""
    return _WORD_PATTERN.findall(_UNSPACED_PATTERN.sub(_format_bigrams, _fold_text(text)))


def normalize_id(item_id: str) -> str:
    """Return `item_id` without letter case and punctuation, so that "sku 9" finds "SKU-9"."""
    return "".join(_WORD_PATTERN.findall(_fold_text(item_id)))


def is_unspaced(word: str) -> bool:
    return bool(_UNSPACED_PATTERN.match(word))


def stem_words(words: list[str]) -> list[str]:
    """Return Snowball stems: Russian for Cyrillic words, and otherwise English."""
    # A stemmer is not thread-safe, and cheap to create without its cache.
    english, russian = Stemmer.Stemmer("english", 0), Stemmer.Stemmer("russian", 0)
    return [
        russian.stemWord(word)
        if _CYRILLIC_PATTERN.match(word)
        else english.stemWord(_SINGULARS.get(word.removesuffix("s"), _SINGULARS.get(word, word)))
        for word in words
    ]


def get_number_forms(word: str) -> list[str]:
    """Return `word` and what its English singular or plural could be. Not all are real words."""
    forms = [word, word + "s", _SINGULARS.get(word) or _PLURALS.get(word) or word]
    if word.endswith("s") and len(word) > 3:
        forms.append(word[:-1])
    if word.endswith(("s", "x", "ch", "sh", "o")):
        forms.append(word + "es")
    if word.endswith(("ses", "xes", "ches", "shes", "oes")):
        forms.append(word[:-2])
    if word.endswith("y"):
        forms.append(word[:-1] + "ies")
    if word.endswith("ies"):
        forms.append(word[:-3] + "y")
    return list(dict.fromkeys(forms))


def _fold_text(text: str) -> str:
    """Return `text` in lower case without accents. Every separator in it is ASCII."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _NON_ASCII_PATTERN.sub(_fold_characters, text))
    text = text.lower()
    if "'" in text:
        text = _CONTRACTION_PATTERN.sub("", text)
    if "," in text:
        text = _DECIMAL_COMMA_PATTERN.sub(".", _THOUSANDS_SEPARATOR_PATTERN.sub("", text))
    if "." in text:
        text = _FULL_STOP_PATTERN.sub(" ", _INITIALS_DOT_PATTERN.sub("", text))
    return text


def _fold_characters(match: re.Match[str]) -> str:
    return "".join(map(_fold_character, match[0]))


@lru_cache(maxsize=1 << 14)
def _fold_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    if unicodedata.category(character) == "So":  # NFKD would append "tm" to the word before ™
        return " "
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(
        _REPLACEMENTS.get(part)
        or (part if part.isascii() or unicodedata.category(part)[0] in "LMN" else " ")
        for part in _IGNORED_PATTERN.sub("", decomposed)
    )


def _format_bigrams(match: re.Match[str]) -> str:
    run = match[0]
    return f" {' '.join(run[start : start + 2] for start in range(max(len(run) - 1, 1)))} "
