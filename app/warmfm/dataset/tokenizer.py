"""Tokenization of records: weighted tokens of the form `field:value`.

Tokens are independent of any model. A number keeps four significant digits, and each model
assigns it to one of its own buckets.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from warmfm.schemas.validators import format_category, normalize_text, parse_number

WORD_FIELD = "#word"
MAX_WORDS_PER_RECORD = 300  # the start of a long text is enough to identify its topic
MAX_WORD_LENGTH = 40  # a longer word is split
TEXT_FIELD_WEIGHTS = {"title": 1.0, "description": 0.5}
# Chinese, Japanese and Thai have no spaces between words, so they become character bigrams.
UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = re.compile(
    rf"(?=([{UNSPACED_SCRIPTS}]{{2}}))|([^\W{UNSPACED_SCRIPTS}]{{1,{MAX_WORD_LENGTH}}})"
)
_NUMBER_SEPARATOR = ":\0"  # no text holds a NUL

FeatureValue = tuple[str, str | float, float]  # a field, a category or number, and its weight
Record = Mapping[str, Any]


def iterate_feature_values(
    features: Mapping[str, Any], numeric_fields: set[str]
) -> Iterator[FeatureValue]:
    """Yield each value of a record's `features`, with field names and categories normalized."""
    for name, raw_value in features.items():
        field = normalize_text(name)
        if isinstance(raw_value, dict):
            for tag, weight in raw_value.items():
                if weight:
                    yield field, normalize_text(tag), weight
            continue
        for value in raw_value if isinstance(raw_value, list) else (raw_value,):
            is_numeric = field in numeric_fields
            parsed_value = parse_number(value) if is_numeric else format_category(value)
            if parsed_value is not None and parsed_value != "":
                yield field, parsed_value, 1.0


def tokenize_record(record: Record, values: list[FeatureValue]) -> dict[str, float]:
    """Return the weight of each token of a record's title, description and feature `values`."""
    tokens: dict[str, float] = {}
    for text_field, weight in TEXT_FIELD_WEIGHTS.items():
        for word in split_words(prepare_text(record.get(text_field) or "")):
            if len(tokens) < MAX_WORDS_PER_RECORD:
                tokens.setdefault(f"{WORD_FIELD}:{word}", weight)
    return tokens | {format_feature_token(field, value): weight for field, value, weight in values}


def prepare_text(text: str) -> str:
    """Return the part of a title or description that is tokenized, normalized."""
    return normalize_text(text[: 20 * MAX_WORDS_PER_RECORD])


def split_words(prepared_text: str) -> list[str]:
    return [bigram or word for bigram, word in _WORD_PATTERN.findall(prepared_text)]


def format_feature_token(field: str, value: str | float) -> str:
    if isinstance(value, str):
        return f"{field}:{value}"
    return f"{field}{_NUMBER_SEPARATOR}{value + 0.0:.4g}"  # the addition turns -0.0 into 0.0


def parse_numeric_token(token: str) -> tuple[str, float] | None:
    """Return the field and value of a numeric token, or None for any other token."""
    field, separator, number = token.partition(_NUMBER_SEPARATOR)
    return (field, float(number)) if separator else None
