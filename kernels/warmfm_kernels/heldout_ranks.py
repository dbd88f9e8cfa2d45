"""The rank of each user's held-out items among all items."""

from typing import NamedTuple

import numpy as np

from warmfm_kernels.csr_pattern import CsrPattern
from warmfm_kernels.jit import Array, inline, kernel
from warmfm_kernels.simd import LANES, count_set_bits, load, load_blocks, store

_TILE_BLOCKS = (0, 0)
ITEM_TILE_SIZE = LANES * len(_TILE_BLOCKS)  # items scored together
USER_GROUP_SIZE = 16  # users who share one pass over the items


class ScoringArrays(NamedTuple):
    """User and item representations, laid out for SIMD scoring.

    Attributes:
        user_vectors: float32 [users, components].
        item_tiles: float32 [tiles, components + 1, ITEM_TILE_SIZE], the items' vectors and then
            their biases, padded with NaN.
    """

    user_vectors: Array
    item_tiles: Array


@kernel(allocates=False)
def rank_test_items(
    arrays: ScoringArrays,
    user_indices: Array,
    test: CsrPattern,
    train: CsrPattern,
    scratch: Array,
    ranks: Array,
) -> None:
    """For each test entry of `user_indices`, count the other items that score at least as high.

    A user's training items are not counted. `ranks` is the output, int64 [test entries]. `scratch`
    is float32 [USER_GROUP_SIZE + 1, tiles * ITEM_TILE_SIZE].
    """
    test_scores = scratch[USER_GROUP_SIZE]
    for group_start in range(0, len(user_indices), USER_GROUP_SIZE):
        user_group = user_indices[group_start : group_start + USER_GROUP_SIZE]
        _score_user_group(arrays, user_group, scratch)
        for index, user in enumerate(user_group):
            scores = scratch[index]
            start = test.indptr[user]
            test_items = test.indices[start : test.indptr[user + 1]]
            for entry, item in enumerate(test_items):
                test_scores[entry] = scores[item]
            for item in train.indices[train.indptr[user] : train.indptr[user + 1]]:
                scores[item] = np.nan
            for entry, item in enumerate(test_items):
                self_count = scores[item] >= test_scores[entry]
                ranks[start + entry] = _count_at_least(scores, test_scores[entry]) - self_count


@inline
def _score_user_group(arrays: ScoringArrays, user_group: Array, scores: Array) -> None:
    """Score all items for four users at a time, so that each item load feeds four dot products."""
    components = arrays.user_vectors.shape[1]
    last_index = len(user_group) - 1
    for tile_index, tile in enumerate(arrays.item_tiles):
        for index in range(0, len(user_group), 4):
            q0 = arrays.user_vectors[user_group[index]]
            q1 = arrays.user_vectors[user_group[min(index + 1, last_index)]]
            q2 = arrays.user_vectors[user_group[min(index + 2, last_index)]]
            q3 = arrays.user_vectors[user_group[min(index + 3, last_index)]]
            s0 = s1 = s2 = s3 = load_blocks(tile, (components, 0), _TILE_BLOCKS)
            for component in range(components):
                p = load_blocks(tile, (component, 0), _TILE_BLOCKS)
                s0 = s0 + p * q0[component]
                s1 = s1 + p * q1[component]
                s2 = s2 + p * q2[component]
                s3 = s3 + p * q3[component]
            store(scores, (index, tile_index * ITEM_TILE_SIZE), s0)
            store(scores, (index + 1, tile_index * ITEM_TILE_SIZE), s1)
            store(scores, (index + 2, tile_index * ITEM_TILE_SIZE), s2)
            store(scores, (index + 3, tile_index * ITEM_TILE_SIZE), s3)


@inline
def _count_at_least(scores: Array, threshold: float) -> int:
    count = 0
    for start in range(0, len(scores), LANES):
        count += count_set_bits(load(scores, start) >= threshold)
    return count
