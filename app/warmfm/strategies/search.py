"""The strategy `search`: relevance to a query, with ties broken by the personal score."""

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.search_scores import LEVEL_SCORE, select_above_ties

from warmfm.ranking.scored_items import ScoredItems
from warmfm.retrieval.generators import EXTRA_CANDIDATE_COUNT
from warmfm.schemas.requests import RecommendationRequest
from warmfm.schemas.tokens import PublicQuery
from warmfm.search.explanations import explain_matches
from warmfm.search.matching import match_query
from warmfm.strategies.base import Explanation, Ranker, Strategy, StrategyContext
from warmfm.strategies.personal import retrieve_personal_candidates

_MAX_EXTRA_TIES = 300  # with more tied items, retrieval costs less than scoring them all
_TIE_SCORE_MIDPOINT = 4  # the tie-breaking score that gets half of the largest possible term


class SearchStrategy(Strategy):
    """It has no state: the index belongs to the catalog."""

    def create_ranker(self, request: RecommendationRequest) -> Ranker:
        return SearchRanker(self._context, request)


class SearchRanker(Ranker):
    """score = relevance + boosts + a tie-breaking score, compressed to within half a level.

    That score is the ranking model's, minus the logarithm of the title's length. A request's
    `signals` replace it, with weight 1.
    """

    def __init__(self, context: StrategyContext, request: RecommendationRequest) -> None:
        dataset = context.cache.model_view.dataset
        public_fields = (request.fields or ()) if isinstance(request.query, PublicQuery) else None
        self._matches = match_query(
            dataset, request.query or "", len(context.cache.flat_index), public_fields
        )
        self._relevance = self._matches.levels * np.float32(LEVEL_SCORE)
        self.query = context.build_query_including_seen(request)
        self.basis = "search"
        self._context = context
        self._catalog = dataset.items
        self._signal_weights = request.signals
        self._ranking_model = context.select_ranking_model(request)

    def rank_top_k(self, k: int, score_adjustments: Array) -> ScoredItems:
        candidate_count = k + EXTRA_CANDIDATE_COUNT if self._signal_weights else k
        candidates = self._retrieve_candidates(candidate_count, score_adjustments)
        inputs = self._context.signals.compute_inputs(self.query, candidates)
        tie_scores = self._ranking_model.predict(inputs) + self._score_title_lengths(candidates)
        scores = self._relevance[candidates] + score_adjustments[candidates]
        scores += self._compute_tie_score_weights(tie_scores) * tie_scores
        return ScoredItems(candidates, scores, inputs).select_top_k(self._catalog, k)

    def explain_items(self, items: ScoredItems, score_adjustments: Array) -> list[Explanation]:
        item_indices, _, inputs = items
        length_scores = self._score_title_lengths(item_indices)
        tie_scores = self._ranking_model.predict(inputs) + length_scores
        weights = self._compute_tie_score_weights(tie_scores)
        model_contributions = self._ranking_model.compute_contributions(inputs)
        contributions = {name: weights * values for name, values in model_contributions.items()}
        contributions["boost"] = score_adjustments[item_indices]
        contributions["search"] = self._relevance[item_indices] + weights * length_scores
        reasons = self._context.explain_contributions(self.query, item_indices, contributions)
        matches = explain_matches(self._catalog.search_index, self._matches, item_indices)
        return [reason | {"matches": match} for reason, match in zip(reasons, matches, strict=True)]

    def _retrieve_candidates(self, k: int, score_adjustments: Array) -> Array:
        """Return the items above the k-th best relevance, and the likeliest of those at it."""
        above, tie_adjustments, tie_count = select_above_ties(self._relevance, score_adjustments, k)
        if not tie_count:
            return above
        missing_count = k - len(above)
        if tie_count <= missing_count + _MAX_EXTRA_TIES:
            ties = np.flatnonzero(tie_adjustments == 0).astype(np.int32)
        else:
            ties = retrieve_personal_candidates(
                self._context,
                self.query,
                missing_count + EXTRA_CANDIDATE_COUNT,
                tie_adjustments,
                self._signal_weights,
            )
        return np.concatenate([above, ties])

    def _score_title_lengths(self, item_indices: Array) -> Array:
        if self._signal_weights:
            return np.zeros(len(item_indices), np.float32)
        lengths = self._catalog.search_index.title_lengths.array[item_indices]
        return np.asarray(-np.log1p(lengths, dtype=np.float32))

    def _compute_tie_score_weights(self, tie_scores: Array) -> Array:
        if self._signal_weights:
            return np.ones_like(tie_scores)
        return np.asarray(np.float32(LEVEL_SCORE / 2) / (_TIE_SCORE_MIDPOINT + np.abs(tie_scores)))
