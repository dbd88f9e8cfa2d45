"""The strategy `bought_together`: what else goes into an order with the request's `item_ids`."""

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.top_k import select_top_indices

from warmfm.dataset.arrays import NO_INDICES, deduplicate_in_order
from warmfm.features.model_view import ModelView
from warmfm.ranking.model import RankingModel
from warmfm.ranking.scored_items import ScoredItems, concatenate_scored_items
from warmfm.retrieval.constraints import exclude_items
from warmfm.retrieval.generators import EXTRA_CANDIDATE_COUNT
from warmfm.schemas.requests import RecommendationRequest
from warmfm.schemas.responses import Basis
from warmfm.strategies.base import Explanation, Ranker, Strategy, StrategyContext
from warmfm.strategies.co_purchases import MIN_SHARE, CoPurchases
from warmfm.strategies.order_model import fit_order_model, load_order_model, predict_order_scores
from warmfm.strategies.relevance import TwoStageRanker, create_unranked_items
from warmfm.strategies.similar import SimilarStrategy

MAX_BASKET_ITEMS = 32  # whose orders are read
_PERSONAL_WEIGHT = 0.01  # of the personal score, which only breaks ties
_SUBSTITUTE_COUNT = 3
_SUBSTITUTE_CANDIDATE_COUNT = 20
_MIN_SIMILARITY = 0.2
_MIN_RELATIVE_SIMILARITY = 0.7  # to that of the closest substitute
_PADDING_SCORE = np.float32(np.log(MIN_SHARE) - 2)
_PADDING_PRIOR_WEIGHT = np.float32(0.05)
_MAX_REASONS = 3


class BoughtTogetherStrategy(Strategy):
    def __init__(self, context: StrategyContext) -> None:
        super().__init__(context)
        self._order_model = load_order_model(context.artifacts)
        self._similar = SimilarStrategy(context)

    @classmethod
    def fit_artifacts(cls, model_view: ModelView) -> dict[str, Array]:
        return fit_order_model(model_view)

    def create_ranker(self, request: RecommendationRequest) -> Ranker:
        """A basket without any order borrows the orders of the items that are most like it.

        If those have none either, as on a site without purchases, they are the list.
        """
        item_indices = deduplicate_in_order(self._context.find_context_items(request))
        basket = item_indices[self._is_purchased(item_indices)][:MAX_BASKET_ITEMS]
        basis: Basis = "bought_together"
        if len(item_indices) and not len(basket):
            similar_items = self._find_similar_items(item_indices[:MAX_BASKET_ITEMS])
            basket, basis = self._select_substitutes(similar_items), "similar"
            if len(similar_items.scores) and not len(basket):
                return self._similar.create_ranker(request)
        return _BoughtTogetherRanker(self._context, request, self._order_model, basket, basis)

    def _is_purchased(self, item_indices: Array) -> Array:
        segments = self._dataset.purchases.get_arrays(len(self._dataset.items)).segments
        return np.asarray(segments["length"][item_indices] > 0)

    def _find_similar_items(self, item_indices: Array) -> ScoredItems:
        """Return other available items whose similarity is at least _MIN_SIMILARITY."""
        query = self._context.query_builder.build_query(-1, item_indices)
        score_adjustments = exclude_items(self._context.cache.availability_mask, item_indices)
        search = self._similar.search
        candidates = search.retrieve_candidates(
            query, _SUBSTITUTE_CANDIDATE_COUNT, score_adjustments
        )
        scores = search.score_candidates(query, candidates).scores
        is_similar = scores >= _MIN_SIMILARITY
        return create_unranked_items(candidates[is_similar], scores[is_similar])

    def _select_substitutes(self, similar_items: ScoredItems) -> Array:
        item_indices, scores, _ = similar_items
        is_purchased = self._is_purchased(item_indices)
        items = create_unranked_items(item_indices[is_purchased], scores[is_purchased])
        items = items.select_top_k(self._dataset.items, _SUBSTITUTE_COUNT)
        min_score = _MIN_RELATIVE_SIMILARITY * items.scores.max(initial=0)
        return np.asarray(items.item_indices[items.scores >= min_score])


class _BoughtTogetherRanker(TwoStageRanker):
    """`basis` is "trending" until an item with evidence has been ranked."""

    def __init__(
        self,
        context: StrategyContext,
        request: RecommendationRequest,
        order_model: RankingModel,
        basket: Array,
        evidence_basis: Basis,
    ) -> None:
        # Having looked at a complement, or bought it before, is no reason to hide it.
        query = context.build_query_including_seen(request)
        personal_weight = 0 if query.basis == "trending" else _PERSONAL_WEIGHT
        super().__init__(context, request, query, "trending", personal_weight)
        # With a personal score, the base class already asks for the extra candidates.
        self._extra_count = 0 if personal_weight or request.signals else EXTRA_CANDIDATE_COUNT
        self._order_model = order_model
        self._has_boosts = bool(request.boost)  # which can lift an item without evidence
        self._basket = basket
        self._evidence_basis = evidence_basis
        self._evidence = CoPurchases(context.cache.model_view, basket) if len(basket) else None

    def explain_items(self, items: ScoredItems, score_adjustments: Array) -> list[Explanation]:
        """`items` of an explanation are the basket's, each with its part of the shared orders."""
        explanations = super().explain_items(items, score_adjustments)
        weights = np.zeros((len(explanations), len(self._basket)))
        for column, item_index in enumerate(self._basket):
            weights[:, column] = self._find_shared_weights(item_index, items.item_indices)
        basket_ids = self._catalog.ids.get_names(self._basket)
        for explanation, row in zip(explanations, weights.round(5), strict=True):
            explanation["items"] = [
                {"id": basket_ids[column], "score": float(row[column])}
                for column in np.argsort(-row, kind="stable")[:_MAX_REASONS]
                if row[column] > 0
            ]
        return explanations

    def _find_shared_weights(self, basket_item: int, item_indices: Array) -> Array:
        evidence = CoPurchases(self._context.cache.model_view, np.array([basket_item], np.int32))
        _, rows, columns = np.intersect1d(
            evidence.item_indices, item_indices, assume_unique=True, return_indices=True
        )
        weights = np.zeros(len(item_indices))
        weights[columns] = evidence.shared_weights[rows]
        return weights

    def _select_relevant(self, k: int, score_adjustments: Array) -> ScoredItems:
        items = create_unranked_items(NO_INDICES, np.empty(0, np.float32))
        if evidence := self._evidence:
            rows = evidence.select_rows(k + self._extra_count, score_adjustments)
            if evidence.shared_weights[rows].any():
                self.basis = self._evidence_basis
            elif len(rows) and self.basis == "trending":
                self.basis = "similar"  # the items have buyers or complements in common
            inputs = evidence.compute_inputs(rows, self._context.cache.feature_scratch.array)
            candidates = evidence.item_indices[rows]
            scores = predict_order_scores(self._order_model, inputs) + score_adjustments[candidates]
            items = create_unranked_items(candidates, scores)
        if len(items.scores) < k or self._has_boosts:
            padding = self._select_padding(k, exclude_items(score_adjustments, items.item_indices))
            items = concatenate_scored_items([items, padding])
        return items.select_top_k(self._catalog, k)

    def _select_padding(self, k: int, score_adjustments: Array) -> ScoredItems:
        established_priors, _ = self._context.cache.retrieval_priors
        priors = _PADDING_PRIOR_WEIGHT * established_priors
        candidates = select_top_indices(priors, score_adjustments, k)
        scores = _PADDING_SCORE + priors[candidates] + score_adjustments[candidates]
        return create_unranked_items(candidates, scores)

    def _name_relevance(self, item_indices: Array, relevance: Array) -> dict[str, Array]:
        evidence_items = self._evidence.item_indices if self._evidence else NO_INDICES
        has_evidence = np.isin(item_indices, evidence_items)
        return {"bought_together": relevance * has_evidence, "baseline": relevance * ~has_evidence}
