"""A hash table of byte strings, with open addressing and linear probing."""

from typing import NamedTuple

import numpy as np

from warmfm_kernels.jit import Array, inline, kernel
from warmfm_kernels.simd import prefetch

# Neither byte occurs in UTF-8.
REMOVED_BYTE = 0xFF
SEPARATOR_BYTE = 0xFE
_KEYS_PER_BLOCK = 64


class ByteStrings(NamedTuple):
    """String i is `data[offsets[i] : offsets[i + 1] - 1]`. One terminator byte follows each.

    Attributes:
        data: uint8.
        offsets: int64 [strings + 1].
    """

    data: Array
    offsets: Array


@inline
def _hash_to_bucket(table: Array, seed: int, key: Array, start: int, stop: int) -> int:
    state = np.uint64(seed)
    for index in range(start, stop):
        state = (state ^ np.uint64(key[index])) * np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(32)
    return int(np.int64(state >> np.uint64(1)) & (len(table) - 1))


@inline
def _probe_table(
    table: Array, bucket: int, data: Array, offsets: Array, key: Array, start: int, stop: int
) -> int:
    """From `bucket` on, return that of `key[start:stop]`, or the empty one where it belongs."""
    while table[bucket]:
        stored_start = offsets[table[bucket] - 1]
        if offsets[table[bucket]] - 1 - stored_start == stop - start:
            offset = 0
            while offset < stop - start and data[stored_start + offset] == key[start + offset]:
                offset += 1
            if offset == stop - start:
                break
        bucket = (bucket + 1) & (len(table) - 1)
    return int(bucket)


@kernel(allocates=False)
def find_string(table: Array, seed: int, data: Array, offsets: Array, key: Array) -> int:
    """Return the index of the bytes `key` among the strings (`data`, `offsets`), or -1.

    `table` is int32 [a power of two]: a string's index plus one, or 0 in an empty bucket.
    """
    bucket = _hash_to_bucket(table, seed, key, 0, len(key))
    return int(table[_probe_table(table, bucket, data, offsets, key, 0, len(key))]) - 1


@kernel(allocates=False)
def find_strings(
    table: Array, seed: int, stored: ByteStrings, keys: ByteStrings, indices: Array
) -> None:
    """Fill `indices`, int32 [keys], with the index in `stored` of each of `keys`, or -1."""
    # A lookup has three dependent cache misses, so each is prefetched for a block of keys.
    for block_start in range(0, len(indices), _KEYS_PER_BLOCK):
        block_stop = min(block_start + _KEYS_PER_BLOCK, len(indices))
        for index in range(block_start, block_stop):
            stop = keys.offsets[index + 1] - 1
            indices[index] = _hash_to_bucket(table, seed, keys.data, keys.offsets[index], stop)
            prefetch(table, indices[index])
        for index in range(block_start, block_stop):
            prefetch(stored.offsets, table[indices[index]])
        for index in range(block_start, block_stop):
            prefetch(stored.data, stored.offsets[max(table[indices[index]] - 1, 0)])
        for index in range(block_start, block_stop):
            start = keys.offsets[index]
            stop = keys.offsets[index + 1] - 1
            bucket = _probe_table(
                table, indices[index], stored.data, stored.offsets, keys.data, start, stop
            )
            indices[index] = table[bucket] - 1


@kernel(allocates=False)
def insert_strings(
    table: Array, seed: int, stored: ByteStrings, count: int, keys: ByteStrings, indices: Array
) -> int:
    """Add the `keys` whose entry in `indices` is -1, set those entries, and return the new count.

    `stored` holds `count` strings. It and `table` must have room for the new ones.
    """
    for index in range(len(indices)):
        if indices[index] >= 0:
            continue
        start = keys.offsets[index]
        stop = keys.offsets[index + 1] - 1
        bucket = _hash_to_bucket(table, seed, keys.data, start, stop)
        bucket = _probe_table(table, bucket, stored.data, stored.offsets, keys.data, start, stop)
        if not table[bucket]:
            stored_start = stored.offsets[count]
            for offset in range(stop - start):
                stored.data[stored_start + offset] = keys.data[start + offset]
            count += 1
            stored.offsets[count] = stored_start + stop - start + 1
            table[bucket] = count
        indices[index] = table[bucket] - 1
    return count


@kernel(allocates=False)
def fill_table(table: Array, seed: int, stored: ByteStrings) -> None:
    """Enter all of `stored` into the empty `table`."""
    data, offsets = stored
    for index in range(len(offsets) - 1):
        stop = offsets[index + 1] - 1
        bucket = _hash_to_bucket(table, seed, data, offsets[index], stop)
        table[_probe_table(table, bucket, data, offsets, data, offsets[index], stop)] = index + 1


@kernel
def gather_strings(data: Array, offsets: Array, indices: Array) -> Array:
    """Return the strings at `indices` (int64), each followed by SEPARATOR_BYTE, as uint8.

    A string that was overwritten with REMOVED_BYTE becomes empty.
    """
    size = 0
    for index in indices:
        if not 0 <= index < len(offsets) - 1:
            raise IndexError("string index out of range")
        size += offsets[index + 1] - offsets[index]
    gathered = np.empty(size, np.uint8)
    size = 0
    for index in indices:
        if data[offsets[index]] != REMOVED_BYTE:
            for offset in range(offsets[index], offsets[index + 1] - 1):
                gathered[size] = data[offset]
                size += 1
        gathered[size] = SEPARATOR_BYTE
        size += 1
    return gathered[:size]
