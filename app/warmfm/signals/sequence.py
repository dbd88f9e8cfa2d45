"""The sequence encoder's score for a candidate as the user's next item."""

from warmfm_kernels.jit import Array

from warmfm.retrieval.generators import CandidateProposal
from warmfm.retrieval.query import UserQuery
from warmfm.signals.base import RankingInput, Signal


class SequenceSignal(Signal):
    """Every input is 0 for a model without an encoder."""

    inputs = (
        RankingInput("sequence", "sequence", 0.3),
        RankingInput("sequence_bias", "sequence"),
        RankingInput("has_sequence_score", "sequence"),
    )

    def propose_candidates(
        self, query: UserQuery, k: int, score_adjustments: Array
    ) -> CandidateProposal | None:
        index = self._cache.sequence_index
        if not len(index) or not len(vector := self._get_query_vector(query)):
            return None
        top_items = index.find_top_items(vector, score_adjustments, query.excluded_items, k)
        return CandidateProposal(*top_items, k)

    def compute_inputs(self, query: UserQuery, candidates: Array, out: Array) -> None:
        if len(index := self._cache.sequence_index):
            index.write_inputs(self._get_query_vector(query), candidates, out)
        else:
            out[:] = 0

    def compute_history_terms(self, query: UserQuery, candidates: Array) -> dict[str, Array]:
        """Approximate the network by the dot products with the history, weighted by recency."""
        if not len(index := self._cache.sequence_index):
            return {}
        history_vectors = index.get_item_vectors(query.history.item_indices)
        dot_products = index.get_item_vectors(candidates) @ history_vectors.T
        return {"sequence": dot_products * query.history.recency}

    def _get_query_vector(self, query: UserQuery) -> Array:
        vector: Array | None = query.signal_cache.get(SequenceSignal)
        if vector is None:
            vector = query.signal_cache[SequenceSignal] = (
                self._cache.sequence_index.encode_sequence(query.sequence)
            )
        return vector
