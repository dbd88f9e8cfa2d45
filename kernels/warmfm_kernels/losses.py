"""State shared by all losses, and one epoch of the logistic or BPR loss on one thread.

In every loss, score(u, i) = q_u . p_i + b_u + b_i. Threads update the same tables concurrently,
without locks (Hogwild).

In the pairwise losses each example adds one new negative sample, tries it first, and then tries
those of the preceding examples. Its negatives are as random as if all were new, but only one of
them misses the cache.
"""

from typing import Any, NamedTuple

import numpy as np

from warmfm_kernels.adagrad import (
    EntityParameters,
    compute_representation,
    prefetch_entity,
    update_entity,
)
from warmfm_kernels.jit import Array, inline, kernel
from warmfm_kernels.simd import Vector, reduce_sum
from warmfm_kernels.training_examples import (
    TrainingExamples,
    UserItemHashSet,
    contains_pair,
    read_example,
)

PREFETCH_DISTANCE = 4  # examples between prefetching a parameter row and using it


class SharedTrainingState(NamedTuple):
    """The parameters and training data that all threads share.

    Attributes:
        users: the users' parameters and features.
        items: the items' parameters and features.
        known_positives: pairs that are never used as negatives.
        negatives_per_positive: for the logistic loss.
        rank_weights: float32 [max_sampled], WARP's step size if sample i is the first violator.
        margin: WARP's hinge margin.
        positives: the unshuffled examples, from which k-OS samples.
        cached_item_representations: for k-OS, float32 [items, at least width + LANES], each item's
            vector and bias as last computed.
        k: k-OS trains on the k-th best of its sampled positives.
        n: the number of positives that k-OS samples.
        logit_corrections: for softmax, float32 [items], -log(sampling probability).
        shared_penalty: for softmax, the fraction of alpha on each feature after an entity's first.
    """

    users: EntityParameters
    items: EntityParameters
    known_positives: UserItemHashSet
    negatives_per_positive: int
    rank_weights: Array
    margin: np.float32
    positives: TrainingExamples
    cached_item_representations: Array
    k: int
    n: int
    logit_corrections: Array = np.empty(0, np.float32)
    shared_penalty: np.float32 = np.float32(1)


class ThreadWorkspace(NamedTuple):
    """One thread's partition of the examples, and its scratch buffers.

    Attributes:
        examples: int32 [examples, 3], laid out as `TrainingExamples.entries`.
        negative_samples: int32 [samples], random item indices.
        negative_ring_buffer: for WARP, float32 [a power of two, width + LANES], the vectors and
            biases of the latest negative samples.
        positive_samples: for k-OS, int32 [KOS_GROUP_SIZE, n, 2], each sample's index in
            `SharedTrainingState.positives` and its item.
        positive_scores: for k-OS, float32 [KOS_GROUP_SIZE, n + LANES].
    """

    examples: Array
    negative_samples: Array
    negative_ring_buffer: Array
    positive_samples: Array
    positive_scores: Array


@kernel(allocates=False)
def run_logistic_epoch(shared: SharedTrainingState, workspace: ThreadWorkspace, seed: int) -> None:
    """loss = -log sigmoid(score) for a positive, and -log sigmoid(-score) for a negative."""
    for index in range(len(workspace.examples)):
        prefetch_example(shared, workspace, index + PREFETCH_DISTANCE)
        user, item, weight = read_example(workspace.examples, index)
        _apply_logistic_update(shared, user, item, weight)
        first_sample = index * shared.negatives_per_positive
        for sample_index in range(first_sample, first_sample + shared.negatives_per_positive):
            upcoming_negative = peek_negative(workspace, sample_index + PREFETCH_DISTANCE)
            prefetch_entity(shared.items, upcoming_negative)
            negative = peek_negative(workspace, sample_index)
            if weight > 0 and not contains_pair(shared.known_positives, user, negative):
                _apply_logistic_update(shared, user, negative, -weight)


@inline
def _apply_logistic_update(shared: SharedTrainingState, user: int, item: int, weight: Any) -> None:
    """Take one gradient step on a pair. A negative `weight` marks a negative example."""
    q, user_bias = compute_representation(shared.users, user)
    p, item_bias = compute_representation(shared.items, item)
    score_gradient = abs(weight) * _sigmoid(reduce_sum(q * p) + user_bias + item_bias)
    score_gradient -= max(weight, np.float32(0))
    update_entity(shared.users, user, score_gradient * p, score_gradient)
    update_entity(shared.items, item, score_gradient * q, score_gradient)


@kernel(allocates=False)
def run_bpr_epoch(shared: SharedTrainingState, workspace: ThreadWorkspace, seed: int) -> None:
    """loss = -log sigmoid(positive score - negative score), for the first sampled true negative."""
    max_sampled = len(shared.rank_weights)
    for index in range(len(workspace.examples)):
        prefetch_example(shared, workspace, index + PREFETCH_DISTANCE)
        newest_sample = index + max_sampled - 1
        prefetch_entity(shared.items, peek_negative(workspace, newest_sample + PREFETCH_DISTANCE))
        user, item, weight = read_example(workspace.examples, index)
        for sample_index in range(newest_sample, index - 1, -1):
            negative = peek_negative(workspace, sample_index)
            if not contains_pair(shared.known_positives, user, negative):
                q, _ = compute_representation(shared.users, user)
                p, bias = compute_representation(shared.items, item)
                n, negative_bias = compute_representation(shared.items, negative)
                step_size = weight * _sigmoid(reduce_sum(q * (n - p)) + negative_bias - bias)
                apply_pairwise_update(shared, user, item, negative, q, n - p, step_size)
                break


@inline
def apply_pairwise_update(
    shared: SharedTrainingState,
    user: int,
    item: int,
    negative: int,
    q: Vector,
    difference: Vector,
    step_size: Any,
) -> tuple[Vector, Any]:
    """Descend the gradient of step_size * (score of `negative` - score of `item`).

    `q` is the user's vector and `difference` the negative's vector minus the item's. The user's
    bias cancels. Returns the negative's updated vector and bias.
    """
    update_entity(shared.users, user, step_size * difference, 0)
    update_entity(shared.items, item, -step_size * q, -step_size)
    return update_entity(shared.items, negative, step_size * q, step_size)


@inline
def prefetch_example(shared: SharedTrainingState, workspace: ThreadWorkspace, index: int) -> None:
    user, item, _ = peek_example(workspace, index)
    prefetch_entity(shared.users, user)
    prefetch_entity(shared.items, item)


@inline
def peek_example(workspace: ThreadWorkspace, index: int) -> tuple[Any, Any, Any]:
    """Return the (user, item, weight) at `index`, which is clamped to the last example."""
    return read_example(workspace.examples, min(index, len(workspace.examples) - 1))


@inline
def peek_negative(workspace: ThreadWorkspace, index: int) -> Any:
    """Return the negative sample at `index`, which is clamped to the last sample."""
    return workspace.negative_samples[np.uint64(min(index, len(workspace.negative_samples) - 1))]


@inline
def _sigmoid(x: Any) -> Any:
    """Approximate the sigmoid to within 1e-5, by exp(y) = exp(y / 16) ** 16 and five Taylor terms.

    A call to `exp` would spill every vector register.
    """
    one = np.float32(1)
    y = np.float32(1 / 16) * min(abs(x), np.float32(20))
    power = one + y + y * y * (np.float32(1 / 2) + y * (np.float32(1 / 6) + y * np.float32(1 / 24)))
    for _ in range(4):
        power *= power
    return (power if x > 0 else one) / (one + power)
