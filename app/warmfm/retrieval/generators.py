"""Candidate generators: the signals' proposals, item-kNN, and the embedding scan under 2 priors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from warmfm_kernels import popularity, retrieval
from warmfm_kernels.jit import Array

from warmfm.dataset.arrays import NO_INDICES
from warmfm.retrieval.embedding_cache import EmbeddingCache
from warmfm.retrieval.query import UserQuery

EXTRA_CANDIDATE_COUNT = 60  # per generator, beyond the requested number
_GENERATOR_COUNT = 3

_SIGNALS_BY_QUERY_VECTOR = ("model",), ("content", "vectors", "text"), ("recent",)
_STATISTIC_COLUMN_BY_SIGNAL = {
    "model": popularity.BIAS_COLUMN,
    "counts": popularity.POPULARITY_COLUMN,
    "trending": popularity.TRENDING_COLUMN + 1,
    "age": popularity.AGE_COLUMN,
}


class CandidateProposal(NamedTuple):
    """Items of which retrieval takes the `k` best that are eligible and not yet candidates.

    Attributes:
        item_indices: int32 [n], distinct. Their order breaks ties, so it must not depend on the
            indices themselves, which differ between processes.
        scores: float32 [n].
        k: the number of items to take.
    """

    item_indices: Array
    scores: Array
    k: int


def retrieve_candidates(
    cache: EmbeddingCache,
    query: UserQuery,
    k: int,
    score_adjustments: Array,
    signal_weights: Mapping[str, float] | None = None,
    proposals: Sequence[CandidateProposal] = (),
) -> Array:
    """Return distinct item indices (int32): those of `proposals`, and up to `k` per generator.

    `score_adjustments` is float32 [padded items], where -inf excludes an item. `signal_weights` is
    a request's `signals`, which retrieval then approximates.
    """
    retrieval_vector = query.retrieval_vector
    priors = cache.retrieval_priors
    if signal_weights:
        retrieval_vector, priors = _approximate_signal_weights(cache, query, signal_weights)
    index = cache.flat_index
    scores = index.scores.array
    retrieval.scan_eligible_items(
        index.codes.array,
        index.scales.array,
        retrieval_vector,
        score_adjustments,
        query.excluded_items,
        scores,
    )
    candidates = NO_INDICES
    for proposal in proposals:
        candidates = retrieval.add_proposed_candidates(candidates, scores, *proposal)
    # Proposals displace the weakest of these candidates, since each one costs time to score.
    k = max(k - len(candidates) // _GENERATOR_COUNT, k // 2 + 1)
    neighbor_items, neighbor_sums, _ = query.neighbor_scores
    return retrieval.add_generated_candidates(
        candidates, scores, priors, neighbor_items, neighbor_sums, k
    )


def _approximate_signal_weights(
    cache: EmbeddingCache, query: UserQuery, signal_weights: Mapping[str, float]
) -> tuple[Array, tuple[Array, ...]]:
    """Return a retrieval vector and priors.

    The scan cannot evaluate content or dense vectors, so the history vector takes their weights.
    """
    statistic_weights = np.zeros(popularity.ITEM_STATISTICS_WIDTH, np.float32)
    for name, column in _STATISTIC_COLUMN_BY_SIGNAL.items():
        statistic_weights[column] = signal_weights.get(name, 0)
    vector_weights = [
        sum(signal_weights.get(name, 0) for name in names) for names in _SIGNALS_BY_QUERY_VECTOR
    ]
    prior = cache.item_statistics.array @ statistic_weights
    prior += cache.retrieval_priors[0] * np.float32(1e-3)
    return np.array(vector_weights, np.float32) @ query.vectors, (prior, prior)
