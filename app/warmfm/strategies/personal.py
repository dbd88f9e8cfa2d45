"""The strategy `personal`: retrieval, signals and the ranking model, for one user."""

from collections.abc import Mapping

from warmfm_kernels.jit import Array

from warmfm.ranking.model import RankingModel, build_linear_model
from warmfm.ranking.scored_items import ScoredItems
from warmfm.retrieval.generators import EXTRA_CANDIDATE_COUNT, retrieve_candidates
from warmfm.retrieval.query import UserQuery
from warmfm.schemas.requests import RecommendationRequest
from warmfm.strategies.base import Explanation, Ranker, Strategy, StrategyContext
from warmfm.strategies.similar_items import (
    SIMILARITY_WEIGHTS,
    find_items_with_rare_tokens,
    merge_candidates,
)

# With `item_ids`: the weights beside the ranking model's score for those items alone.
_SIMILARITY_WEIGHT = 2.5
_USER_SCORE_WEIGHT = 0.2
_EXTRA_RESCORED_CANDIDATES = 20


class PersonalStrategy(Strategy):
    def create_ranker(self, request: RecommendationRequest) -> Ranker:
        query = self._context.query_builder.build_request_query(request)
        item_indices = self._context.find_context_items(request)
        if len(item_indices):
            return _ContextRanker(self._context, request, query, item_indices)
        return PersonalRanker(self._context, request, query)


class PersonalRanker(Ranker):
    def __init__(
        self, context: StrategyContext, request: RecommendationRequest, query: UserQuery
    ) -> None:
        self.query = query
        self.basis = query.basis
        self._context = context
        self._signal_weights = request.signals
        self._ranking_model = context.select_ranking_model(request)

    def restrict_items(self, score_adjustments: Array) -> Array:
        return score_adjustments  # retrieval skips the excluded items, which saves a copy

    def rank_top_k(self, k: int, score_adjustments: Array) -> ScoredItems:
        context = self._context
        candidates = retrieve_personal_candidates(
            context, self.query, k + EXTRA_CANDIDATE_COUNT, score_adjustments, self._signal_weights
        )
        inputs = context.signals.compute_inputs(self.query, candidates)
        scores = self._ranking_model.predict(inputs) + score_adjustments[candidates]
        catalog = context.cache.model_view.dataset.items
        return ScoredItems(candidates, scores, inputs).select_top_k(catalog, k)

    def explain_items(self, items: ScoredItems, score_adjustments: Array) -> list[Explanation]:
        contributions = self._ranking_model.compute_contributions(items.inputs)
        contributions["boost"] = score_adjustments[items.item_indices]
        return self._context.explain_contributions(self.query, items.item_indices, contributions)


class _ContextRanker(Ranker):
    """Ranks for the context items alone, and reorders the best results by the user's score.

    As part of a long history, the context items would have almost no effect.
    """

    def __init__(
        self,
        context: StrategyContext,
        request: RecommendationRequest,
        user_query: UserQuery,
        item_indices: Array,
    ) -> None:
        self.query = context.build_context_query(request, item_indices)
        self.basis = "personal"
        self._context = context
        self._catalog = context.cache.model_view.dataset.items
        self._user_query = user_query
        self._signal_weights = request.signals
        self._ranking_model = context.select_ranking_model(request)
        # The ranking model alone would answer a short basket partly with what is trending.
        self._context_models = [self._ranking_model]
        if not request.signals:
            self._context_models.append(_build_similarity_model())

    def rank_top_k(self, k: int, score_adjustments: Array) -> ScoredItems:
        items = self._rank_for_context(k + _EXTRA_RESCORED_CANDIDATES, score_adjustments)
        if self._user_query.basis != "trending":
            inputs = self._context.signals.compute_inputs(self._user_query, items.item_indices)
            user_scores = _USER_SCORE_WEIGHT * self._ranking_model.predict(inputs)
            items = items._replace(scores=items.scores + user_scores)
        return items.select_top_k(self._catalog, k)

    def explain_items(self, items: ScoredItems, score_adjustments: Array) -> list[Explanation]:
        contributions = {"boost": score_adjustments[items.item_indices]}
        for model in self._context_models:
            for name, values in model.compute_contributions(items.inputs).items():
                contributions[name] = contributions.get(name, 0) + values
        if self._user_query.basis != "trending":
            contributions["user"] = items.scores - sum(contributions.values())
        return self._context.explain_contributions(self.query, items.item_indices, contributions)

    def _rank_for_context(self, k: int, score_adjustments: Array) -> ScoredItems:
        context = self._context
        candidates = merge_candidates(
            score_adjustments,
            retrieve_personal_candidates(
                context,
                self.query,
                k + EXTRA_CANDIDATE_COUNT,
                score_adjustments,
                self._signal_weights,
            ),
            find_items_with_rare_tokens(self._catalog, self.query.history.item_indices, 0),
        )
        inputs = context.signals.compute_inputs(self.query, candidates)
        scores = score_adjustments[candidates]
        for model in self._context_models:
            scores += model.predict(inputs)
        return ScoredItems(candidates, scores, inputs).select_top_k(self._catalog, k)


def _build_similarity_model() -> RankingModel:
    weights = {name: _SIMILARITY_WEIGHT * weight for name, weight in SIMILARITY_WEIGHTS.items()}
    return build_linear_model(weights)


def retrieve_personal_candidates(
    context: StrategyContext,
    query: UserQuery,
    k: int,
    score_adjustments: Array,
    signal_weights: Mapping[str, float] | None = None,
) -> Array:
    """As `retrieve_candidates`, with the proposals of the context's signals."""
    proposals = context.signals.propose_candidates(query, k, score_adjustments)
    return retrieve_candidates(
        context.cache, query, k, score_adjustments, signal_weights, proposals
    )
