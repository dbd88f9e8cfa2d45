"""Multithreaded stochastic gradient descent: runs a loss kernel for a number of epochs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from warmfm_kernels import adagrad, losses, softmax, training_examples, warp
from warmfm_kernels.adagrad import EntityParameters
from warmfm_kernels.jit import Array
from warmfm_kernels.losses import SharedTrainingState, ThreadWorkspace
from warmfm_kernels.rng import sample_negatives, shuffle_examples
from warmfm_kernels.simd import LANES, allocate_aligned
from warmfm_kernels.training_examples import TrainingExamples, UserItemHashSet

from warmfm.model.input_validation import CooEntries
from warmfm.model.options import HybridModelOptions

_KERNEL_BY_LOSS = {
    "logistic": losses.run_logistic_epoch,
    "bpr": losses.run_bpr_epoch,
    "warp": warp.run_warp_epoch,
    "warp-kos": warp.run_warp_kos_epoch,
    "softmax": softmax.run_softmax_epoch,
}
_MAX_RANK_WEIGHT = 10
# As in LightFM, these losses never sample an item that the user has any entry for as a negative.
_EXCLUDE_ALL_ENTRIES = ("bpr", "warp-kos")


class SgdRunner:
    """The training data of one `fit_partial` call, prepared once for all of its epochs."""

    def __init__(
        self,
        options: HybridModelOptions,
        entity_parameters: tuple[EntityParameters, EntityParameters],
        interactions: CooEntries,
        weights: Array | None,
        known_positives: CooEntries | None,
        negative_item_mask: Array | None,
        sampling_weights: Array | None,
    ) -> None:
        """`weights` is float32 [entries of `interactions`]. The last three arguments are `shield`,
        `drawable` and `stands_for` of `HybridModel.fit_partial`.
        """
        item_count = interactions.shape[1]
        is_kos = options.loss == "warp-kos"
        self.options = options
        self.examples = _build_examples(interactions, weights, options.loss == "logistic")
        self.steps = self.examples.entries
        if is_kos:
            self.steps = _add_negative_entry_steps(self.examples, interactions)
        self.negative_pool = self._build_negative_pool(interactions, negative_item_mask)
        kos_positives = self.examples.entries if is_kos else self.examples.entries[:0]
        cached_item_count = item_count if len(kos_positives) else 0
        users, items = entity_parameters
        self.shared_state = SharedTrainingState(
            users,
            items,
            known_positives=self._build_excluded_pairs(interactions, known_positives),
            positives=TrainingExamples(self.examples.indptr, kos_positives.copy()),
            cached_item_representations=_build_item_cache(items, cached_item_count),
            negatives_per_positive=int(options.negatives) if len(self.negative_pool) else 0,
            rank_weights=_compute_rank_weights(item_count, options.max_sampled),
            margin=np.float32(options.margin),
            k=int(options.k),
            n=int(options.n),
            logit_corrections=self._compute_logit_corrections(item_count, sampling_weights),
            shared_penalty=np.float32(options.shared_penalty),
        )

    def run_epochs(
        self, epochs: int, thread_count: int, rng: np.random.Generator, verbose: bool
    ) -> None:
        """Train. Threads are partitioned by user, so mainly item rows move between CPU caches."""
        examples = self.steps
        if not len(examples) or not (len(self.negative_pool) or self.options.loss == "logistic"):
            return
        partitions = np.array_split(examples, min(thread_count, len(examples)))
        first_workspace, *other_workspaces = map(self._allocate_workspace, partitions)
        with ThreadPoolExecutor(thread_count) as executor:
            for epoch in range(epochs):
                if verbose:
                    print(f"Epoch {epoch}")
                futures = [
                    executor.submit(self._run_thread_epoch, workspace, _generate_seeds(rng))
                    for workspace in other_workspaces
                ]
                self._run_thread_epoch(first_workspace, _generate_seeds(rng))
                for future in futures:
                    future.result()

    def _run_thread_epoch(self, workspace: ThreadWorkspace, seeds: list[int]) -> None:
        shuffle_examples(workspace.examples, seeds[0])
        sample_negatives(self.negative_pool, seeds[1], workspace.negative_samples)
        _KERNEL_BY_LOSS[self.options.loss](self.shared_state, workspace, seeds[2])

    def _allocate_workspace(self, examples: Array) -> ThreadWorkspace:
        max_sampled = len(self.shared_state.rank_weights)
        n = self.shared_state.n
        if self.options.loss == "logistic":
            sample_count = len(examples) * self.shared_state.negatives_per_positive
        elif self.options.loss == "softmax":
            sample_count = softmax.count_negative_samples(len(examples), max_sampled)
        else:
            sample_count = len(examples) + max_sampled - 1
        ring_length = 2 ** (max_sampled - 1).bit_length()
        representation_width = LANES * (len(self.shared_state.items.blocks) + 1)
        return ThreadWorkspace(
            examples,
            negative_samples=np.empty(sample_count, np.int32),
            negative_ring_buffer=allocate_aligned((ring_length, representation_width)),
            positive_scores=allocate_aligned((warp.KOS_GROUP_SIZE, n + LANES)),
            positive_samples=allocate_aligned((warp.KOS_GROUP_SIZE, n, 2), np.int32),
        )

    def _build_excluded_pairs(
        self, interactions: CooEntries, known_positives: CooEntries | None
    ) -> UserItemHashSet:
        """Return the (user, item) pairs that are never used as negatives."""
        if self.options.loss == "logistic" and not self.options.negatives:
            return _build_hash_set([], 0)
        if self.options.loss not in _EXCLUDE_ALL_ENTRIES:
            interactions = _select_entries(interactions, interactions.values > 0)
        matrices = [interactions, known_positives] if known_positives else [interactions]
        return _build_hash_set(matrices, interactions.shape[0])

    def _build_negative_pool(
        self, interactions: CooEntries, negative_item_mask: Array | None
    ) -> Array:
        """Return the int32 item indices that negatives are sampled from.

        BPR repeats each item by its popularity, and softmax by the square root of that.
        """
        item_count = interactions.shape[1]
        pool = np.arange(item_count, dtype="i4")
        if self.options.loss == "bpr":
            negative_items = interactions.columns[interactions.values <= 0]
            pool = np.concatenate([self.examples.entries[:, 1], negative_items])
        if self.options.loss == "softmax":
            positive_counts = np.bincount(self.examples.entries[:, 1], minlength=item_count)
            pool = np.repeat(pool, np.sqrt(positive_counts + 1).astype(np.intp))
        return pool if negative_item_mask is None else pool[negative_item_mask[pool]]

    def _compute_logit_corrections(self, item_count: int, sampling_weights: Array | None) -> Array:
        """Return log(sampling weight / sampling probability) by item. Empty except for softmax."""
        if self.options.loss != "softmax":
            return np.empty(0, np.float32)
        pool_counts = np.bincount(self.negative_pool, minlength=item_count)
        inverse_probabilities = (len(self.negative_pool) or 1) / np.maximum(pool_counts, 1)
        if sampling_weights is not None:
            inverse_probabilities *= sampling_weights
        return np.asarray(np.log(inverse_probabilities), np.float32)


def _generate_seeds(rng: np.random.Generator) -> list[int]:
    return [int(bits) >> 1 for bits in rng.bit_generator.random_raw(3)]


def _select_entries(matrix: CooEntries, mask: Array) -> CooEntries:
    if mask.all():
        return matrix
    return CooEntries(matrix.shape, matrix.rows[mask], matrix.columns[mask], matrix.values[mask])


def _build_examples(
    interactions: CooEntries, weights: Array | None, with_negatives: bool
) -> TrainingExamples:
    magnitudes = np.float32(1) if weights is None else weights
    signed_weights = np.where(interactions.values > 0, magnitudes, -magnitudes)
    mask = signed_weights != 0 if with_negatives else signed_weights > 0
    selected = _select_entries(interactions._replace(values=signed_weights), mask)
    indptr = np.zeros(interactions.shape[0] + 1, np.int64)
    examples = TrainingExamples(indptr, np.empty((len(selected.values), 3), np.int32))
    weight_bits = selected.values.view(np.int32)
    training_examples.group_examples_by_user(selected.rows, selected.columns, weight_bits, examples)
    return examples


def _add_negative_entry_steps(examples: TrainingExamples, interactions: CooEntries) -> Array:
    """Return the examples plus one row per negative entry of a user with a positive, by user.

    As in LightFM, a k-OS epoch takes one step per stored entry. The kernel trains on an item that
    it samples from the user's positives, so an added row only has to name the user.
    """
    users = interactions.rows[interactions.values <= 0]
    users = users[np.diff(examples.indptr)[users] > 0]
    if not len(users):
        return examples.entries
    steps = np.concatenate([examples.entries, examples.entries[examples.indptr[users]]])
    return steps[np.argsort(steps[:, 0], kind="stable")]


def _build_hash_set(matrices: list[CooEntries], user_count: int) -> UserItemHashSet:
    pair_counts = np.zeros(user_count, np.int64)
    for matrix in matrices:
        pair_counts += np.bincount(matrix.rows, minlength=user_count)
    indptr = np.concatenate([[0], np.cumsum(training_examples.compute_bucket_counts(pair_counts))])
    hash_set = UserItemHashSet(indptr, allocate_aligned((indptr[-1], LANES), np.int32))
    hash_set.buckets.fill(training_examples.EMPTY_SLOT)
    for matrix in matrices:
        training_examples.insert_pairs(hash_set, matrix.rows, matrix.columns)
    return hash_set


def _build_item_cache(item_parameters: EntityParameters, item_count: int) -> Array:
    """Return the first `item_count` representations. With identity features, a table view."""
    if not len(item_parameters.indptr):
        return item_parameters.table[:item_count]
    representations = allocate_aligned((item_count, LANES * (len(item_parameters.blocks) + 1)))
    adagrad.compute_representations(item_parameters, representations)
    return representations


def _compute_rank_weights(item_count: int, max_sampled: int) -> Array:
    """Return WARP's log(rank), estimated from the number of samples up to the first violator."""
    ranks = np.maximum(1, (item_count - 1) / np.arange(1, max_sampled + 1))
    return np.minimum(np.log(ranks), _MAX_RANK_WEIGHT).astype(np.float32)
