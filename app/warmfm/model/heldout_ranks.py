"""The rank of every held-out item, from which all of `warmfm.metrics` is computed."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy import sparse
from warmfm_kernels.csr_pattern import CsrPattern, build_csr_pattern
from warmfm_kernels.heldout_ranks import (
    ITEM_TILE_SIZE,
    USER_GROUP_SIZE,
    ScoringArrays,
    rank_test_items,
)
from warmfm_kernels.jit import Array
from warmfm_kernels.simd import allocate_aligned

from warmfm.model import input_validation
from warmfm.model.hybrid import Diverged, HybridModel
from warmfm.model.input_validation import Matrix
from warmfm.model.options import check_integer


class HeldOutRanks(NamedTuple):
    """Test entries, sorted by user and then by rank. Rank 0 is the best, and ties rank last.

    Attributes:
        ranks: int64 [entries], among all items.
        ideal_ranks: int64 [entries], among the user's test entries.
        user_indices: int64 [entries].
        positive_counts: int64 [users], the number of test entries.
        negative_counts: int64 [users], the number of items in neither matrix.
    """

    ranks: Array
    ideal_ranks: Array
    user_indices: Array
    positive_counts: Array
    negative_counts: Array

    def sum_by_user(self, values: Array) -> Array:
        """Sum `values`, [entries], by user. Returns float64 [users]."""
        return np.bincount(self.user_indices, values, len(self.positive_counts)).astype(np.float64)

    def select_reported_users(self, values: Array, preserve_rows: bool) -> Array:
        """Drop the `values` of users without test entries, unless `preserve_rows`."""
        return values if preserve_rows else values[self.positive_counts > 0]


def compute_held_out_ranks(
    model: HybridModel,
    test_interactions: Matrix,
    train_interactions: Matrix,
    user_features: Matrix,
    item_features: Matrix,
    num_threads: int,
    check_intersections: bool,
) -> HeldOutRanks:
    check_integer("num_threads", num_threads, 1, 1024)
    test, train = _build_boolean_matrices(test_interactions, train_interactions)
    intersection = test.multiply(train)
    if check_intersections and intersection.nnz:
        raise ValueError(
            f"test_interactions and train_interactions share {intersection.nnz} interactions, "
            "which would distort the result: fix the split, or pass check_intersections=False"
        )
    positive_counts = np.diff(test.indptr).astype(np.int64)
    scoring_arrays = _build_scoring_arrays(model, user_features, item_features, test.shape)
    ranks = _rank_in_parallel(
        scoring_arrays,
        np.flatnonzero(positive_counts),
        build_csr_pattern(test),
        build_csr_pattern(train),
        num_threads,
    )
    train_only_counts = np.diff(train.indptr) - np.diff(intersection.indptr)
    negative_counts = test.shape[1] - positive_counts - train_only_counts
    user_indices = np.repeat(np.arange(test.shape[0]), positive_counts)
    user_offsets = user_indices * test.shape[1]
    ideal_ranks = np.arange(len(user_indices)) - test.indptr[user_indices]
    return HeldOutRanks(
        np.sort(ranks + user_offsets) - user_offsets,
        ideal_ranks,
        user_indices,
        positive_counts,
        negative_counts,
    )


def _build_boolean_matrices(test: Matrix, train: Matrix) -> tuple[Matrix, Matrix]:
    """Return the test positives and all training entries, as boolean CSR without duplicates."""
    shape, rows, columns, values = input_validation.validate_coo("test_interactions", test)
    test_positives = sparse.csr_array((values > 0, (rows, columns)), shape)
    test_positives.eliminate_zeros()
    if train is None:
        return test_positives, sparse.csr_array(shape, dtype=bool)
    train_entries = input_validation.validate_coo("train_interactions", train)
    input_validation.check_shape("train_interactions", train_entries.shape, shape)
    coordinates = train_entries.rows, train_entries.columns
    train_values = np.ones(len(train_entries.values), bool)
    return test_positives, sparse.csr_array((train_values, coordinates), shape)


def _build_scoring_arrays(
    model: HybridModel, user_features: Matrix, item_features: Matrix, shape: tuple[int, int]
) -> ScoringArrays:
    if isinstance(model, HybridModel):  # the metrics also accept the LightFM library's models
        model.check_features(user_features, item_features)
    _, user_vectors = model.get_user_representations(user_features)
    biases, item_vectors = model.get_item_representations(item_features)
    if len(user_vectors) < shape[0] or len(item_vectors) < shape[1]:
        raise ValueError(
            f"test_interactions has the shape {shape}, but the model and the features "
            f"describe only {len(user_vectors)} users and {len(item_vectors)} items"
        )
    if not all(np.isfinite(array).all() for array in (user_vectors, biases, item_vectors)):
        raise Diverged("the model holds NaN or infinity: fit it again")
    item_tiles = _build_item_tiles(item_vectors[: shape[1]], biases[: shape[1]])
    return ScoringArrays(user_vectors, item_tiles)


def _build_item_tiles(vectors: Array, biases: Array) -> Array:
    item_count, components = vectors.shape
    tile_count = -(-len(vectors) // ITEM_TILE_SIZE)
    padded = np.full((tile_count * ITEM_TILE_SIZE, components + 1), np.nan, np.float32)
    padded[:item_count, :-1] = vectors
    padded[:item_count, -1] = biases
    tiles = allocate_aligned((tile_count, components + 1, ITEM_TILE_SIZE))
    tiles[:] = padded.reshape(tile_count, ITEM_TILE_SIZE, components + 1).transpose(0, 2, 1)
    return tiles


def _rank_in_parallel(
    scoring_arrays: ScoringArrays,
    user_indices: Array,
    test: CsrPattern,
    train: CsrPattern,
    thread_count: int,
) -> Array:
    ranks = np.empty(len(test.indices), np.int64)
    scratch_shape = USER_GROUP_SIZE + 1, len(scoring_arrays.item_tiles) * ITEM_TILE_SIZE

    def rank_partition(partition: Array) -> None:
        scratch = allocate_aligned(scratch_shape)
        rank_test_items(scoring_arrays, partition, test, train, scratch, ranks)

    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(rank_partition, np.array_split(user_indices, thread_count)))
    return ranks
