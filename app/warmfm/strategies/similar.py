"""The strategy `similar`: substitutes for the request's `item_ids`."""

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.dataset.catalog import ItemCatalog
from warmfm.dataset.sketches import decode_sketches
from warmfm.errors import InvalidInput
from warmfm.ranking.scored_items import ScoredItems
from warmfm.retrieval.variants import get_variant_columns
from warmfm.schemas.requests import RecommendationRequest
from warmfm.strategies.base import Explanation, Ranker, Strategy, StrategyContext
from warmfm.strategies.personal import PersonalStrategy
from warmfm.strategies.relevance import TwoStageRanker, create_unranked_items
from warmfm.strategies.similar_items import SimilarItemSearch, find_nearest_sketches

_EXTRA_VECTOR_CANDIDATES = 256  # compensates for the error of a Hamming distance


class SimilarStrategy(Strategy):
    def __init__(self, context: StrategyContext) -> None:
        super().__init__(context)
        self.search = SimilarItemSearch(context)

    def create_ranker(self, request: RecommendationRequest, *, exact: bool = False) -> Ranker:
        """`exact` bypasses the approximate index."""
        # A scenario still answers once its vector has gone.
        if request.vector and not request.scenario:
            check_vector_name(self._dataset.items, request.vector)
        item_indices = self._context.find_context_items(request)
        if not len(item_indices):
            return PersonalStrategy(self._context).create_ranker(request)
        if request.vector:
            return _VectorRanker(self._context, request, item_indices)
        return _SimilarRanker(self._context, self.search, request, item_indices, exact)


def check_vector_name(catalog: ItemCatalog, vector_name: str) -> None:
    """A text vector is refused, because its name changes with the text model's weights."""
    if vector_name not in catalog.own_vector_names:
        raise InvalidInput(
            f"vector: no item has a vector named {vector_name!r}; "
            f"the items have {', '.join(catalog.own_vector_names) or 'none'}"
        )


class _SimilarRanker(Ranker):
    """The history of its query is the context items, so `signals` measure closeness to them."""

    def __init__(
        self,
        context: StrategyContext,
        search: SimilarItemSearch,
        request: RecommendationRequest,
        item_indices: Array,
        exact: bool,
    ) -> None:
        self.query = context.build_context_query(request, item_indices)
        self.basis = "similar"
        self._context = context
        self._search = search
        self._signal_model = context.select_ranking_model(request) if request.signals else None
        self._is_exact = exact or bool(request.boost)  # the IVF index cannot apply boosts
        self._is_filtered = bool(
            request.filter is not None
            or request.exclude
            or request.distinct
            or request.cursor
            or len(self.query.excluded_items)
            or get_variant_columns(context.cache.model_view.dataset.items)
        )

    def rank_top_k(self, k: int, score_adjustments: Array) -> ScoredItems:
        candidates = self._search.retrieve_candidates(
            self.query, k, score_adjustments, exact=self._is_exact, is_filtered=self._is_filtered
        )
        if self._signal_model:
            inputs = self._context.signals.compute_inputs(self.query, candidates)
            scores = self._signal_model.predict(inputs)
        else:
            _, scores, inputs = self._search.score_candidates(self.query, candidates)
        items = ScoredItems(candidates, scores + score_adjustments[candidates], inputs)
        return items.select_top_k(self._context.cache.model_view.dataset.items, k)

    def explain_items(self, items: ScoredItems, score_adjustments: Array) -> list[Explanation]:
        ranking_model = self._signal_model or self._search.ranking_model
        contributions = ranking_model.compute_contributions(items.inputs)
        contributions["boost"] = score_adjustments[items.item_indices]
        contributions["similar"] = items.scores - sum(contributions.values())
        return self._context.explain_contributions(self.query, items.item_indices, contributions)


class _VectorRanker(TwoStageRanker):
    """Scores by the cosine to the mean of the context items' vectors of one name."""

    def __init__(
        self, context: StrategyContext, request: RecommendationRequest, item_indices: Array
    ) -> None:
        query = context.build_context_query(request, item_indices)
        super().__init__(context, request, query, "similar")
        self._sketches = dict(self._catalog.iterate_sketches()).get(request.vector or "")

    def _select_relevant(self, k: int, score_adjustments: Array) -> ScoredItems:
        if self._sketches is None:
            return create_unranked_items(np.empty(0, np.int32), np.empty(0, np.float32))
        vector = decode_sketches(self._sketches, self.query.history.item_indices).sum(axis=0)
        candidates = find_nearest_sketches(
            self._catalog, self._sketches, vector, k + _EXTRA_VECTOR_CANDIDATES, score_adjustments
        )
        cosines = decode_sketches(self._sketches, candidates) @ vector
        scores = cosines / (np.linalg.norm(vector) + 1e-9) + score_adjustments[candidates]
        return create_unranked_items(candidates, scores).select_top_k(self._catalog, k)
