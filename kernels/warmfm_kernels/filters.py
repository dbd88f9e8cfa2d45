"""Predicates for item filters. An attribute column is a list of (record slot, value) pairs."""

import numpy as np

from warmfm_kernels.jit import Array, kernel

_CHUNK_SIZE = 32
_PREFILTER_SIZE = 1 << 16


@kernel(allocates=False)
def match_range(slots: Array, values: Array, low: float, high: float, slot_mask: Array) -> None:
    """Set `slot_mask` (bool [slots]) for the slots with a value in [low, high].

    `slots` (int32 [n]) and `values` (float64 [n]) are the column.
    """
    for start in range(0, len(values), _CHUNK_SIZE):
        chunk = values[start : start + _CHUNK_SIZE]
        match_count = 0
        for entry in range(len(chunk)):
            match_count += (chunk[entry] >= low) & (chunk[entry] <= high)
        if match_count:
            chunk_slots = slots[start : start + _CHUNK_SIZE]
            for entry in range(len(chunk)):
                is_match = (chunk[entry] >= low) & (chunk[entry] <= high)
                slot_mask[np.uint32(chunk_slots[entry])] |= is_match


@kernel
def find_in_set(values: Array, sorted_targets: Array, bit_mask: int) -> Array:
    """Return the indices i (int32) at which `values[i] & bit_mask` is in `sorted_targets`.

    Both arrays are uint64. A hashed prefilter rejects most values before the binary search.
    """
    prefilter = np.zeros(_PREFILTER_SIZE, np.bool_)
    for value in sorted_targets:
        prefilter[_hash_to_16_bits(value)] = True
    indices = np.empty(len(values), np.int32)
    candidate_count = 0
    for index in range(len(values)):
        indices[candidate_count] = index
        candidate_count += prefilter[_hash_to_16_bits(values[index] & np.uint64(bit_mask))]
    match_count = 0
    for index in indices[:candidate_count]:
        value = values[index] & np.uint64(bit_mask)
        indices[match_count] = index
        target_index = min(np.searchsorted(sorted_targets, value), len(sorted_targets) - 1)
        match_count += sorted_targets[target_index] == value
    return indices[:match_count]


@kernel(allocates=False)
def _hash_to_16_bits(value: np.uint64) -> np.uint64:
    return np.uint64(value * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(48))


@kernel
def add_masked_adjustments(
    score_adjustments: Array,
    slots: Array,
    slot_mask: Array,
    matched_delta: float,
    unmatched_delta: float,
) -> Array:
    """Return `score_adjustments` plus, for each item, a delta chosen by `slot_mask[slots[item]]`.

    `score_adjustments` is float32 [at least items], `slots` int32 [items], and `slot_mask`
    bool [slots].
    """
    result = score_adjustments.copy()
    deltas = np.array([unmatched_delta, matched_delta], np.float32)
    for item in range(len(slots)):
        result[item] += deltas[np.uint8(slot_mask[np.uint32(slots[item])])]
    return result
