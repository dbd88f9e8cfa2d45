"""Splits UTF-8 texts into word tokens, without a Python object for each word."""

import numpy as np

from warmfm_kernels.jit import Array, inline, kernel


@kernel
def pack_distinct_words(
    texts: Array,
    text_lengths: Array,
    is_word_byte: Array,
    prefix: Array,
    max_word_length: int,
    max_word_count: int,
) -> tuple[Array, Array]:
    """Find the first `max_word_count` distinct words of each record.

    Args:
        texts: uint8, the concatenated texts.
        text_lengths: int64 [records, texts of a record], in bytes.
        is_word_byte: bool [256]. It must be true for every byte of a multi-byte character.
        prefix: uint8, written before each word.
        max_word_length: in characters. A longer word is split.
        max_word_count: for all texts of a record together.

    Returns:
        The words, each with `prefix` and a final NUL (uint8), and how many of them each text
        contributed (int64, shaped like `text_lengths`).
    """
    max_total_count = min(len(texts) // 2 + text_lengths.size, len(text_lengths) * max_word_count)
    packed = np.empty(len(texts) + max_total_count * (len(prefix) + 1), np.uint8)
    word_counts = np.zeros_like(text_lengths)
    # An open-addressing table of the words' ranges in `texts`. Earlier records' count as empty.
    bucket_count = 4 * max_word_count
    word_starts = np.full(bucket_count, -1, np.int64)
    word_lengths = np.zeros(bucket_count, np.int64)
    size = text_stop = 0
    for record in range(len(text_lengths)):
        record_start, record_word_count = text_stop, 0
        for text in range(text_lengths.shape[1]):
            position = text_stop
            text_stop += text_lengths[record, text]
            while position < text_stop and record_word_count < max_word_count:
                start, character_count, word_hash = position, 0, np.uint64(0)
                while position < text_stop and is_word_byte[texts[position]]:
                    character_count += texts[position] & 0xC0 != 0x80
                    if character_count > max_word_length:
                        break
                    word_hash = (word_hash + texts[position]) * np.uint64(0x9E3779B97F4A7C15)
                    position += 1
                length = position - start
                if length == 0:
                    position += 1
                    continue
                bucket = np.int64(word_hash >> np.uint64(32)) * bucket_count >> 32
                while word_starts[bucket] >= record_start and not (
                    word_lengths[bucket] == length
                    and _are_ranges_equal(texts, word_starts[bucket], start, length)
                ):
                    bucket = (bucket + 1) % bucket_count
                if word_starts[bucket] < record_start:
                    word_starts[bucket], word_lengths[bucket] = start, length
                    word_counts[record, text] += 1
                    record_word_count += 1
                    for index in range(len(prefix)):
                        packed[size + index] = prefix[index]
                    size += len(prefix)
                    for index in range(length):
                        packed[size + index] = texts[start + index]
                    packed[size + length] = 0
                    size += length + 1
    return packed[:size], word_counts


@inline
def _are_ranges_equal(data: Array, first_start: int, second_start: int, length: int) -> bool:
    index = 0
    while index < length and data[first_start + index] == data[second_start + index]:
        index += 1
    return index == length
