"""Training examples as the loss kernels read them, and a hash set of (user, item) pairs."""

from typing import Any, NamedTuple

import numpy as np

from warmfm_kernels.jit import Array, inline, kernel
from warmfm_kernels.simd import count_trailing_zeros, load

EMPTY_SLOT = -1
_MAX_MEAN_BUCKET_LOAD = 10  # of LANES slots, so that few buckets overflow


class TrainingExamples(NamedTuple):
    """Weighted (user, item) examples, grouped by user.

    Attributes:
        indptr: int64 [users + 1].
        entries: int32 [examples, 3]: user, item and the bits of a float32 weight, which is negative
            for a negative example. With one array, shuffling costs one cache miss per example.
    """

    indptr: Array
    entries: Array


class UserItemHashSet(NamedTuple):
    """A hash set of items for each user. A bucket is one cache line, searched in one comparison.

    Attributes:
        indptr: int64 [users + 1], each user's range of buckets.
        buckets: int32 [buckets, LANES], item indices or EMPTY_SLOT.
    """

    indptr: Array
    buckets: Array


@inline
def read_example(examples: Array, index: int) -> tuple[Any, Any, Any]:
    """Return the (user, item, weight) at `index` of `examples`, int32 [examples, 3]."""
    row = np.uint64(index)
    return examples[row, 0], examples[row, 1], np.int32(examples[row, 2]).view(np.float32)


@kernel(allocates=False)
def group_examples_by_user(
    user_indices: Array, item_indices: Array, weight_bits: Array, examples: TrainingExamples
) -> None:
    """Fill `examples`, whose indptr must be zero, by a counting sort of three int32 [n] arrays."""
    indptr, entries = examples
    for user in user_indices:
        indptr[np.uint32(user)] += 1
    for user in range(1, len(indptr)):
        indptr[user] += indptr[user - 1]
    for entry in range(len(user_indices) - 1, -1, -1):
        user = np.uint32(user_indices[entry])
        indptr[user] -= 1
        row = np.uint64(indptr[user])
        entries[row, 0] = user
        entries[row, 1] = item_indices[entry]
        entries[row, 2] = weight_bits[entry]


def compute_bucket_counts(pair_counts: Array) -> Array:
    """Return each user's number of buckets. At least one slot stays empty, which ends a probe."""
    return np.asarray(pair_counts // _MAX_MEAN_BUCKET_LOAD + 1)


@kernel(allocates=False)
def insert_pairs(hash_set: UserItemHashSet, user_indices: Array, item_indices: Array) -> None:
    for entry in range(len(user_indices)):
        bucket, lane_mask = _find_bucket(hash_set, user_indices[entry], item_indices[entry])
        hash_set.buckets[bucket, np.uint64(count_trailing_zeros(lane_mask))] = item_indices[entry]


@inline
def contains_pair(hash_set: UserItemHashSet, user: int, item: int) -> bool:
    bucket, _ = _find_bucket(hash_set, user, item)
    return bool(load(hash_set.buckets, (bucket, 0)) == item)


@inline
def _find_bucket(hash_set: UserItemHashSet, user: int, item: int) -> tuple[Any, Any]:
    """Return the first probed bucket with `item` or an empty slot, and those lanes as bits."""
    start = np.uint64(hash_set.indptr[np.uint32(user)])
    end = np.uint64(hash_set.indptr[np.uint32(user + 1)])
    item_hash = np.uint64(np.uint32(item * 0x9E3779B1))
    bucket = start + ((item_hash * (end - start)) >> np.uint64(32))
    while True:
        slots = load(hash_set.buckets, (bucket, 0))
        lane_mask = (slots == item) | (slots == EMPTY_SLOT)
        if lane_mask:
            return bucket, lane_mask
        bucket = start if bucket + np.uint64(1) == end else bucket + np.uint64(1)
