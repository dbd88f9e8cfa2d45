"""Tokenization of many records at once, with the same results as `tokenizer.tokenize_record`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.record_tokens import deduplicate_tokens
from warmfm_kernels.words import pack_distinct_words

from warmfm.dataset import tokenizer
from warmfm.dataset.tokenizer import FeatureValue, Record
from warmfm.dataset.vocabulary import Vocabulary

_UNSPACED_PATTERN = re.compile(f"[{tokenizer.UNSPACED_SCRIPTS}]")
_NON_ASCII_SEPARATOR_PATTERN = re.compile(r"[^\x00-\x7f\w]")
_IS_WORD_BYTE = np.array([byte > 127 or bool(re.match(r"\w", chr(byte))) for byte in range(256)])
_WORD_PREFIX = np.array(list(f"{tokenizer.WORD_FIELD}:".encode()), np.uint8)
_TEXT_WEIGHTS = np.array(list(tokenizer.TEXT_FIELD_WEIGHTS.values()), np.float32)


class TokenLists(NamedTuple):
    """The tokens of some records.

    Attributes:
        lengths: int64 [records], the number of tokens of each.
        tokens: int32 [n], concatenated.
        weights: float32 [n].
    """

    lengths: Array
    tokens: Array
    weights: Array


class ParsedFeatures(NamedTuple):
    """The feature values of some records, in order.

    Attributes:
        values: the values, of which most occur only once here.
        value_indices: int64 [n], an index into `values` for each occurrence.
        record_indices: int64 [n], ascending, the record of each occurrence.
    """

    values: list[FeatureValue]
    value_indices: Array
    record_indices: Array


def parse_features(records: Sequence[Record], numeric_fields: set[str]) -> ParsedFeatures:
    """Like `iterate_feature_values` for each of `records`, but parse a repeated value only once."""
    # The type is part of a key, because in Python `True == 1`.
    index_by_key: dict[tuple[str, Any, type], int] = defaultdict(count().__next__)
    key_indices = []
    ends = [0]
    for record in records:
        for name, value in (record.get("features") or {}).items():
            value_type = type(value)
            if value_type is list:
                for element in value:
                    key_indices.append(index_by_key[name, element, type(element)])
            elif value_type is dict:
                for tag_and_weight in value.items():
                    key_indices.append(index_by_key[name, tag_and_weight, dict])
            else:
                key_indices.append(index_by_key[name, value, value_type])
        ends.append(len(key_indices))
    values: list[FeatureValue] = []
    value_index_by_key = []
    for name, value, value_type in index_by_key:
        value_index = len(values)
        feature = {name: dict([value]) if value_type is dict else value}
        values += tokenizer.iterate_feature_values(feature, numeric_fields)  # one value or none
        value_index_by_key.append(value_index if len(values) > value_index else -1)
    value_indices = np.array(value_index_by_key, np.int64)[np.array(key_indices, np.int64)]
    boundaries = np.array(ends)
    record_indices = np.arange(len(records)).repeat(boundaries[1:] - boundaries[:-1])
    is_present = value_indices >= 0
    return ParsedFeatures(values, value_indices[is_present], record_indices[is_present])


def tokenize_features(
    features: ParsedFeatures, record_count: int, vocabulary: Vocabulary
) -> TokenLists:
    """Return the feature tokens of each record, adding those that are new to `vocabulary`."""
    values, value_indices, record_indices = features
    index_by_name: dict[str, int] = defaultdict(count().__next__)
    name_indices = [
        index_by_name[tokenizer.format_feature_token(field, value)] for field, value, _ in values
    ]
    lengths, distinct_name_indices, weights = deduplicate_tokens(
        record_indices,
        np.array(name_indices, np.int32)[value_indices],
        np.array([weight for _, _, weight in values], np.float32)[value_indices],
        record_count,
        len(index_by_name),
    )
    return TokenLists(lengths, vocabulary.add_names(index_by_name)[distinct_name_indices], weights)


def tokenize_texts(records: Iterable[Record], vocabulary: Vocabulary) -> TokenLists:
    """Return the word tokens of each record, adding those that are new to `vocabulary`."""
    texts = [
        _encode_text(text) if (text := record.get(field)) else b""
        for record in records
        for field in tokenizer.TEXT_FIELD_WEIGHTS
    ]
    words, word_counts = pack_distinct_words(
        np.frombuffer(b"".join(texts), np.uint8),
        np.fromiter(map(len, texts), np.int64, len(texts)).reshape(-1, len(_TEXT_WEIGHTS)),
        _IS_WORD_BYTE,
        _WORD_PREFIX,
        tokenizer.MAX_WORD_LENGTH,
        tokenizer.MAX_WORDS_PER_RECORD,
    )
    weights = np.tile(_TEXT_WEIGHTS, len(word_counts)).repeat(word_counts.ravel())
    return TokenLists(word_counts.sum(1), vocabulary.add_packed_names(words.tobytes()), weights)


def _encode_text(text: str) -> bytes:
    """Return UTF-8 text with the words of `text`, in which every separator is ASCII."""
    text = tokenizer.prepare_text(text)
    if text.isascii():
        return text.encode()
    if _UNSPACED_PATTERN.search(text):
        return " ".join(tokenizer.split_words(text)).encode()
    return _NON_ASCII_SEPARATOR_PATTERN.sub(" ", text).encode()
