"""Candidate retrieval from the quantized scan, the signals' proposals and the item-kNN graph.

`scores` is float32 [padded items] throughout: the scan's result, with -inf for an item that is
excluded or is already a candidate. `candidates` is int32 [n].
"""

import numpy as np

from warmfm_kernels.jit import Array, kernel
from warmfm_kernels.quantized_search import BLOCK_SIZE, scan_quantized
from warmfm_kernels.top_k import select_top_indices


@kernel
def scan_eligible_items(
    codes: Array,
    scales: Array,
    retrieval_vector: Array,
    score_adjustments: Array,
    excluded_items: Array,
    scores: Array,
) -> None:
    """Overwrite `scores`.

    Args:
        codes, scales: the quantized item vectors, as `scan_quantized` takes them.
        retrieval_vector: float32 [components], or empty to retrieve by the priors alone.
        score_adjustments: float32 [padded items]; -inf excludes an item.
        excluded_items: int32 item indices.
    """
    scan_quantized(codes, scales, retrieval_vector, score_adjustments, scores)
    for item in excluded_items:
        scores[item] = -np.inf


@kernel
def add_proposed_candidates(
    candidates: Array, scores: Array, item_indices: Array, item_scores: Array, k: int
) -> Array:
    """Append the eligible `item_indices` (int32 [m]) with the `k` largest `item_scores` ([m])."""
    padded_length = (len(item_indices) // BLOCK_SIZE + 1) * BLOCK_SIZE
    eligible_scores = np.full(padded_length, -np.inf, np.float32)
    for index, item in enumerate(item_indices):
        eligible_scores[index] = item_scores[index] if scores[item] > -np.inf else -np.inf
    top_indices = select_top_indices(eligible_scores, np.zeros_like(eligible_scores), k)
    return _append_candidates(candidates, scores, item_indices[top_indices])


@kernel
def add_generated_candidates(
    candidates: Array,
    scores: Array,
    priors: tuple[Array, ...],
    neighbor_items: Array,
    neighbor_sums: Array,
    k: int,
) -> Array:
    """Append the top `k` items by item-kNN, and the top `k` by the scan under each prior.

    Args:
        priors: each float32 [padded items], added to `scores`.
        neighbor_items, neighbor_sums: from `accumulate_neighbor_scores`.
    """
    neighbor_scores = np.empty(len(neighbor_items), np.float32)
    for index in range(len(neighbor_items)):
        neighbor_scores[index] = neighbor_sums[index, 0] if neighbor_sums[index, 0] > 0 else -np.inf
    candidates = add_proposed_candidates(candidates, scores, neighbor_items, neighbor_scores, k)
    for prior in priors:
        candidates = _append_candidates(candidates, scores, select_top_indices(scores, prior, k))
    return candidates


@kernel
def _append_candidates(candidates: Array, scores: Array, item_indices: Array) -> Array:
    for item in item_indices:
        scores[item] = -np.inf
    return np.concatenate((candidates, item_indices))
