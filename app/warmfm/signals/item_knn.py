"""The weights of the item-kNN graph's edges from the history to a candidate."""

from warmfm_kernels.item_graph import write_item_knn_inputs
from warmfm_kernels.jit import Array

from warmfm.retrieval.query import UserQuery
from warmfm.signals.base import RankingInput, Signal


class ItemKnnSignal(Signal):
    inputs = (
        RankingInput("neighbours", "neighbours", 0.5),
        RankingInput("relative_neighbor_score", "neighbours"),
        RankingInput("cooccurrence", "neighbours"),
        RankingInput("recent_neighbor_score", "recent", 0.3),
    )

    def compute_inputs(self, query: UserQuery, candidates: Array, out: Array) -> None:
        item_scratch = self._model_view.dataset.interactions.arrays.item_scratch
        write_item_knn_inputs(*query.neighbor_scores, candidates, item_scratch, out)
