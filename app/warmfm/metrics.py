"""Ranking metrics for `HybridModel`, with the LightFM library's arguments.

Each returns a float64 array with one value for each user with a positive in `test_interactions`,
or for every user if `preserve_rows`. A user's `train_interactions` are excluded from their
ranking. Interactions are sparse [users, items], and features sparse [users or items, features].
"""

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.model.heldout_ranks import compute_held_out_ranks
from warmfm.model.hybrid import HybridModel
from warmfm.model.input_validation import Matrix
from warmfm.model.options import check_integer

__all__ = ["auc_score", "ndcg_at_k", "precision_at_k", "recall_at_k", "reciprocal_rank"]


def precision_at_k(
    model: HybridModel,
    test_interactions: Matrix,
    train_interactions: Matrix = None,
    k: int = 10,
    user_features: Matrix = None,
    item_features: Matrix = None,
    preserve_rows: bool = False,
    num_threads: int = 1,
    check_intersections: bool = True,
) -> Array:
    """Return the fraction of the top `k` items that are test positives."""
    check_integer("k", k, 1)
    matrices = test_interactions, train_interactions, user_features, item_features
    test_ranks = compute_held_out_ranks(model, *matrices, num_threads, check_intersections)
    hit_counts = test_ranks.sum_by_user(test_ranks.ranks < k)
    return test_ranks.select_reported_users(hit_counts / k, preserve_rows)


def recall_at_k(
    model: HybridModel,
    test_interactions: Matrix,
    train_interactions: Matrix = None,
    k: int = 10,
    user_features: Matrix = None,
    item_features: Matrix = None,
    preserve_rows: bool = False,
    num_threads: int = 1,
    check_intersections: bool = True,
) -> Array:
    """Return the fraction of the test positives that are in the top `k`."""
    check_integer("k", k, 1)
    matrices = test_interactions, train_interactions, user_features, item_features
    test_ranks = compute_held_out_ranks(model, *matrices, num_threads, check_intersections)
    hit_counts = test_ranks.sum_by_user(test_ranks.ranks < k)
    recalls = hit_counts / np.maximum(test_ranks.positive_counts, 1)
    return test_ranks.select_reported_users(recalls, preserve_rows)


def ndcg_at_k(
    model: HybridModel,
    test_interactions: Matrix,
    train_interactions: Matrix = None,
    k: int = 10,
    user_features: Matrix = None,
    item_features: Matrix = None,
    preserve_rows: bool = False,
    num_threads: int = 1,
    check_intersections: bool = True,
) -> Array:
    """Return the sum of 1 / log2(1 + rank) over test positives in the top `k`, over its maximum."""
    check_integer("k", k, 1)
    matrices = test_interactions, train_interactions, user_features, item_features
    test_ranks = compute_held_out_ranks(model, *matrices, num_threads, check_intersections)
    dcg, ideal_dcg = (
        test_ranks.sum_by_user((ranks < k) / np.log2(ranks + 2))
        for ranks in (test_ranks.ranks, test_ranks.ideal_ranks)
    )
    return test_ranks.select_reported_users(dcg / np.maximum(ideal_dcg, 1), preserve_rows)


def auc_score(
    model: HybridModel,
    test_interactions: Matrix,
    train_interactions: Matrix = None,
    user_features: Matrix = None,
    item_features: Matrix = None,
    preserve_rows: bool = False,
    num_threads: int = 1,
    check_intersections: bool = True,
) -> Array:
    """Return the probability that a test positive outscores an item in neither matrix.

    It is 0.5 for a user without such a pair.
    """
    matrices = test_interactions, train_interactions, user_features, item_features
    test_ranks = compute_held_out_ranks(model, *matrices, num_threads, check_intersections)
    pair_counts = test_ranks.positive_counts * test_ranks.negative_counts
    max_inversions = test_ranks.negative_counts[test_ranks.user_indices]
    inversions = np.clip(test_ranks.ranks - test_ranks.ideal_ranks, 0, max_inversions)
    auc = 1 - test_ranks.sum_by_user(inversions) / np.maximum(pair_counts, 1)
    return test_ranks.select_reported_users(np.where(pair_counts > 0, auc, 0.5), preserve_rows)


def reciprocal_rank(
    model: HybridModel,
    test_interactions: Matrix,
    train_interactions: Matrix = None,
    user_features: Matrix = None,
    item_features: Matrix = None,
    preserve_rows: bool = False,
    num_threads: int = 1,
    check_intersections: bool = True,
) -> Array:
    """Return 1 / the rank of the highest-ranked test positive, where the top rank is 1."""
    matrices = test_interactions, train_interactions, user_features, item_features
    test_ranks = compute_held_out_ranks(model, *matrices, num_threads, check_intersections)
    is_user_best = test_ranks.ideal_ranks == 0
    reciprocal_ranks = test_ranks.sum_by_user(is_user_best / (test_ranks.ranks + 1))
    return test_ranks.select_reported_users(reciprocal_ranks, preserve_rows)
