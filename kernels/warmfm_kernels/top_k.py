"""Top-k selection, with ties broken by id hash."""

import numpy as np

from warmfm_kernels.jit import Array, kernel
from warmfm_kernels.quantized_search import BLOCK_SIZE
from warmfm_kernels.simd import LANES, count_trailing_zeros, load, maximum, splat, store


@kernel
def select_top_indices(scores: Array, priors: Array, k: int) -> Array:
    """Return the indices (int32, unsorted) of the `k` largest finite values of scores + priors.

    Both are float32, with a length that is a multiple of BLOCK_SIZE. The values are split into more
    than `k` groups. At least `k` values reach the k-th largest group maximum, and few others do, so
    the exact selection runs only on those.
    """
    group_count = (2 * k // LANES + 1) * LANES
    group_maxima = np.full(group_count, -np.inf, np.float32)
    group_offset = 0
    block_maxima = np.empty((len(scores) // BLOCK_SIZE, LANES), np.float32)
    for block in range(len(block_maxima)):
        block_max = splat(-np.inf)
        for offset in range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE, LANES):
            block_max = maximum(block_max, load(scores, offset) + load(priors, offset))
        store(block_maxima, (block, 0), block_max)
        store(group_maxima, group_offset, maximum(load(group_maxima, group_offset), block_max))
        group_offset = group_offset + LANES if group_offset + LANES < group_count else 0
    threshold = max(_select_kth_largest(group_maxima, k), np.float32(-3e38))
    indices = np.empty(len(scores), np.int32)
    values = np.empty(len(scores), np.float32)
    match_count = 0
    for block in range(len(block_maxima)):
        if not load(block_maxima, (block, 0)) >= threshold:
            continue
        block_start = block * BLOCK_SIZE
        lane_mask = 0
        for offset in range(0, BLOCK_SIZE, LANES):
            totals = load(scores, block_start + offset) + load(priors, block_start + offset)
            lane_mask |= (totals >= threshold) << offset
        while lane_mask:
            index = block_start + count_trailing_zeros(lane_mask)
            indices[match_count] = index
            values[match_count] = scores[index] + priors[index]
            match_count += 1
            lane_mask &= lane_mask - 1
    if match_count <= k:
        return indices[:match_count].copy()
    threshold = _select_kth_largest(values[:match_count].copy(), k)
    above_threshold = indices[:match_count][values[:match_count] > threshold]
    at_threshold = indices[:match_count][values[:match_count] == threshold]
    return np.concatenate((above_threshold, at_threshold[: k - len(above_threshold)]))


@kernel(allocates=False)
def _select_kth_largest(values: Array, k: int) -> np.float32:
    """Return the k-th largest of `values`, by quickselect, which reorders them."""
    low = 0
    high = len(values) - 1
    target = k - 1
    while low < high:
        pivot = values[(low + high) // 2]
        left = low
        right = high
        while left <= right:
            while values[left] > pivot:
                left += 1
            while values[right] < pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left += 1
                right -= 1
        if right < target:
            low = left
        if target < left:
            high = right
    return np.float32(values[target])


@kernel
def sort_top_indices(scores: Array, entity_indices: Array, id_hashes: Array, k: int) -> Array:
    """Return the indices of the `k` largest `scores` ([n]), in descending order of score.

    `entity_indices` ([n]) index `id_hashes` (uint64), which break ties equally on all replicas.
    """
    threshold = _select_kth_largest(scores.copy(), k) if len(entity_indices) > k else -np.inf
    top_indices = np.flatnonzero(scores >= threshold)
    sort_keys = np.empty(len(top_indices))
    for key_index, index in enumerate(top_indices):
        id_hash = id_hashes[entity_indices[index]] >> np.uint64(32)
        sort_keys[key_index] = -scores[index] - id_hash * 1e-19
    return top_indices[np.argsort(sort_keys, kind="mergesort")][:k]
