"""Ranks a set of items by a strategy's own score, to which the personal score can be added."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.ranking.scored_items import ScoredItems
from warmfm.retrieval.generators import EXTRA_CANDIDATE_COUNT
from warmfm.retrieval.query import UserQuery
from warmfm.schemas.requests import RecommendationRequest
from warmfm.schemas.responses import Basis
from warmfm.strategies.base import Explanation, Ranker, StrategyContext


class Relevance(NamedTuple):
    """The only items that a list can hold.

    Attributes:
        basis: also names the score's contribution in an explanation.
        item_indices: int32 [n], distinct.
        scores: float32 [n], finite and on the scale of log odds, since boosts are added to them.
    """

    basis: Basis
    item_indices: Array
    scores: Array


class TwoStageRanker(Ranker):
    """score = relevance + `user_score_weight` * the ranking model's score + boosts.

    A request's `signals` replace the middle term, with weight 1. Without that term, no signal is
    computed. With it, only the most relevant `k + EXTRA_CANDIDATE_COUNT` items are scored.
    """

    def __init__(
        self,
        context: StrategyContext,
        request: RecommendationRequest,
        query: UserQuery,
        basis: Basis,
        user_score_weight: float = 0,
    ) -> None:
        self.query = query
        self.basis = basis
        self._context = context
        self._catalog = context.cache.model_view.dataset.items
        self._ranking_model = context.select_ranking_model(request)
        self._user_score_weight = 1 if request.signals else user_score_weight

    def rank_top_k(self, k: int, score_adjustments: Array) -> ScoredItems:
        if not self._user_score_weight:
            return self._select_relevant(k, score_adjustments)
        candidates, scores, _ = self._select_relevant(k + EXTRA_CANDIDATE_COUNT, score_adjustments)
        inputs = self._context.signals.compute_inputs(self.query, candidates)
        scores += np.float32(self._user_score_weight) * self._ranking_model.predict(inputs)
        return ScoredItems(candidates, scores, inputs).select_top_k(self._catalog, k)

    def explain_items(self, items: ScoredItems, score_adjustments: Array) -> list[Explanation]:
        contributions: dict[str, Array] = {}
        if self._user_score_weight:
            model_contributions = self._ranking_model.compute_contributions(items.inputs)
            contributions = {
                name: self._user_score_weight * values
                for name, values in model_contributions.items()
            }
        contributions["boost"] = score_adjustments[items.item_indices]
        relevance = items.scores - sum(contributions.values())
        for name, values in self._name_relevance(items.item_indices, relevance).items():
            contributions[name] = contributions.get(name, 0) + values
        return self._context.explain_contributions(self.query, items.item_indices, contributions)

    @abstractmethod
    def _select_relevant(self, k: int, score_adjustments: Array) -> ScoredItems:
        """Return the top `k` eligible items by relevance plus boosts, best first."""

    def _name_relevance(self, item_indices: Array, relevance: Array) -> dict[str, Array]:
        """Return `relevance`, float [n], by the names under which explanations report it."""
        return {self.basis: relevance}


class RelevanceRanker(TwoStageRanker):
    """Ranks a set of items that is known in full."""

    def __init__(
        self,
        context: StrategyContext,
        request: RecommendationRequest,
        query: UserQuery,
        relevance: Relevance,
        user_score_weight: float = 0,
    ) -> None:
        super().__init__(context, request, query, relevance.basis, user_score_weight)
        self._relevance = relevance

    def _select_relevant(self, k: int, score_adjustments: Array) -> ScoredItems:
        _, item_indices, scores = self._relevance
        scores = scores + score_adjustments[item_indices]
        is_eligible = scores > -np.inf
        items = create_unranked_items(item_indices[is_eligible], scores[is_eligible])
        return items.select_top_k(self._catalog, k)


def create_unranked_items(item_indices: Array, scores: Array) -> ScoredItems:
    """Return items whose scores do not come from ranking inputs."""
    return ScoredItems(item_indices, scores, np.empty((len(scores), 0), np.float32))
