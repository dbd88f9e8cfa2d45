"""The hybrid model's score, and the closeness of a candidate to the history in its space."""

from warmfm_kernels.embedding_signal import write_embedding_inputs
from warmfm_kernels.jit import Array

from warmfm.retrieval.query import UserQuery
from warmfm.signals.base import RankingInput, Signal


class EmbeddingSignal(Signal):
    inputs = (
        RankingInput("model", "model"),
        RankingInput("normalized_dot_product", "model", 0.3),
        RankingInput("history_cosine", "model", 1.5),
        RankingInput("bias", "model"),
        RankingInput("embedding_norm", "model"),
        RankingInput("recent", "recent", 2.5),
    )

    def compute_inputs(self, query: UserQuery, candidates: Array, out: Array) -> None:
        item_vectors = self._cache.flat_index.vectors.array
        item_statistics = self._cache.item_statistics.array
        write_embedding_inputs(
            item_vectors, item_statistics, query.vectors, query.score_std, candidates, out
        )
