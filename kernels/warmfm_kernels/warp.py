"""One epoch of WARP, or of k-OS WARP, over a thread's shuffled examples."""

from typing import Any

import numpy as np

from warmfm_kernels.adagrad import (
    compute_representation,
    load_representation,
    prefetch_entity,
    store_representation,
)
from warmfm_kernels.jit import Array, inline, kernel
from warmfm_kernels.losses import (
    PREFETCH_DISTANCE,
    SharedTrainingState,
    ThreadWorkspace,
    apply_pairwise_update,
    peek_example,
    peek_negative,
    prefetch_example,
)
from warmfm_kernels.rng import sample_integer
from warmfm_kernels.simd import (
    LANES,
    Vector,
    count_set_bits,
    disable_unrolling,
    load,
    prefetch,
    reduce_sum,
)
from warmfm_kernels.training_examples import contains_pair, read_example

KOS_GROUP_SIZE = 8


@kernel(allocates=False)
def run_warp_epoch(shared: SharedTrainingState, workspace: ThreadWorkspace, seed: int) -> None:
    """loss = rank weight * (margin + negative score - positive score), for the first violator."""
    _prefill_ring_buffer(shared, workspace)
    for index in range(len(workspace.examples)):
        prefetch_example(shared, workspace, index + PREFETCH_DISTANCE)
        user, item, weight = read_example(workspace.examples, index)
        _apply_warp_update(shared, workspace, index, user, item, weight)


@kernel(allocates=False)
def run_warp_kos_epoch(shared: SharedTrainingState, workspace: ThreadWorkspace, seed: int) -> None:
    """Run WARP on the k-th best of n positives of each example's user, sampled with replacement.

    The samples are ranked by `shared.cached_item_representations`, since summing the features of n
    items would cost more than the rest of a step. Each stage runs for KOS_GROUP_SIZE examples,
    which hides the latency of the prefetches for the next stage.
    """
    _prefill_ring_buffer(shared, workspace)
    for group_start in range(0, len(workspace.examples), KOS_GROUP_SIZE):
        group = range(group_start, min(group_start + KOS_GROUP_SIZE, len(workspace.examples)))
        for index in group:
            _sample_positives(shared, workspace, index, seed)
        for index in group:
            prefetch_entity(shared.users, peek_example(workspace, index + KOS_GROUP_SIZE)[0])
            _score_positive_samples(shared, workspace, index)
        for index in group:
            _select_kth_positive(shared, workspace, index)
        for index in group:
            positive_index = workspace.positive_samples[index % KOS_GROUP_SIZE, 0, 0]
            user, item, weight = read_example(shared.positives.entries, positive_index)
            _apply_warp_update(shared, workspace, index, user, item, weight)


@inline
def _apply_warp_update(
    shared: SharedTrainingState,
    workspace: ThreadWorkspace,
    index: int,
    user: int,
    item: int,
    weight: Any,
) -> None:
    """Add the example's negative sample to the ring buffer, and update on the first violator."""
    newest_sample = index + len(shared.rank_weights) - 1
    ring_buffer = workspace.negative_ring_buffer
    ring_mask = len(ring_buffer) - 1
    prefetch_entity(shared.items, peek_negative(workspace, newest_sample + PREFETCH_DISTANCE))
    newest_negative = _compute_and_cache_item(shared, peek_negative(workspace, newest_sample))
    store_representation(ring_buffer, newest_sample & ring_mask, newest_negative)
    q, _ = compute_representation(shared.users, user)
    p, bias = _compute_and_cache_item(shared, item)
    threshold = reduce_sum(q * p) + bias - shared.margin
    for sample_index in range(newest_sample, index - 1, -1):
        ring_index = sample_index & ring_mask
        n, negative_bias = load_representation(ring_buffer, ring_index, shared.items.blocks)
        if reduce_sum(q * n) + negative_bias > threshold:
            negative = peek_negative(workspace, sample_index)
            if contains_pair(shared.known_positives, user, negative):
                continue
            step_size = weight * shared.rank_weights[np.uint64(newest_sample - sample_index)]
            updated = apply_pairwise_update(shared, user, item, negative, q, n - p, step_size)
            store_representation(ring_buffer, ring_index, updated)
            break


@inline
def _prefill_ring_buffer(shared: SharedTrainingState, workspace: ThreadWorkspace) -> None:
    for sample_index in range(len(shared.rank_weights) - 1):
        representation = _compute_and_cache_item(shared, peek_negative(workspace, sample_index))
        store_representation(workspace.negative_ring_buffer, sample_index, representation)


@inline
def _compute_and_cache_item(shared: SharedTrainingState, item: int) -> tuple[Vector, Any]:
    representation = compute_representation(shared.items, item)
    if len(shared.cached_item_representations) and len(shared.items.indptr):
        store_representation(shared.cached_item_representations, item, representation)
    return representation


@inline
def _get_positive_range(
    shared: SharedTrainingState, workspace: ThreadWorkspace, index: int
) -> tuple[Any, Any, Any]:
    """Return the start and count of the positives of the example's user, and how many to sample."""
    user = read_example(workspace.examples, index)[0]
    start = shared.positives.indptr[np.uint32(user)]
    positive_count = shared.positives.indptr[np.uint32(user + 1)] - start
    return start, positive_count, min(shared.n, positive_count)


@inline
def _sample_positives(
    shared: SharedTrainingState, workspace: ThreadWorkspace, index: int, seed: int
) -> None:
    start, positive_count, sample_count = _get_positive_range(shared, workspace, index)
    samples = workspace.positive_samples[index % KOS_GROUP_SIZE]
    for slot in range(sample_count):
        disable_unrolling()
        offset = sample_integer(positive_count, seed, index * shared.n + slot)
        positive_index = start + np.int64(offset)
        item = read_example(shared.positives.entries, positive_index)[1]
        samples[slot, 0] = positive_index
        samples[slot, 1] = item
        for cache_line in range(len(shared.items.blocks) + 1):
            prefetch(shared.cached_item_representations, (item, cache_line * LANES))


@inline
def _score_positive_samples(
    shared: SharedTrainingState, workspace: ThreadWorkspace, index: int
) -> None:
    q, _ = compute_representation(shared.users, read_example(workspace.examples, index)[0])
    for slot in range(_get_positive_range(shared, workspace, index)[2]):
        disable_unrolling()
        item = workspace.positive_samples[index % KOS_GROUP_SIZE, slot, 1]
        p, bias = load_representation(shared.cached_item_representations, item, shared.items.blocks)
        workspace.positive_scores[index % KOS_GROUP_SIZE, slot] = reduce_sum(q * p) + bias


@inline
def _select_kth_positive(
    shared: SharedTrainingState, workspace: ThreadWorkspace, index: int
) -> None:
    """Move to slot 0 the lowest sample that fewer than k others exceed, without branching."""
    samples = workspace.positive_samples[index % KOS_GROUP_SIZE]
    scores = workspace.positive_scores[index % KOS_GROUP_SIZE]
    sample_count = _get_positive_range(shared, workspace, index)[2]
    best_key = 0
    for slot in range(sample_count):
        disable_unrolling()
        greater_count = _count_greater(scores, 0, sample_count, scores[slot])
        for start in range(LANES, sample_count, LANES):
            greater_count += _count_greater(scores, start, sample_count, scores[slot])
        best_key = max(best_key, ((greater_count << 32) + slot) * (greater_count < shared.k))
    samples[0, 0] = samples[np.uint32(best_key), 0]
    prefetch_entity(shared.items, samples[np.uint32(best_key), 1])


@inline
def _count_greater(scores: Array, start: int, end: int, threshold: float) -> Any:
    """Count the scores above `threshold` in [start, end), reading at most LANES of them."""
    return count_set_bits((load(scores, start) > threshold) & ((1 << min(end - start, LANES)) - 1))
