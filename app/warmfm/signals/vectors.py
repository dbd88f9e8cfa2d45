"""How close a candidate's dense vectors are to the history's, and the score that they predict."""

import numpy as np
from warmfm_kernels.embedding_signal import USER_VECTOR
from warmfm_kernels.jit import Array
from warmfm_kernels.sketches import add_sketch_inputs

from warmfm.dataset.sketches import decode_sketches, has_sketch
from warmfm.features.vector_regression import fit_vector_regression
from warmfm.retrieval.query import UserQuery
from warmfm.schemas.vectors import TEXT_VECTOR_PREFIX
from warmfm.signals.base import RankingInput, Signal, SignalTrainingData

_INPUTS_PER_GROUP = 3


class VectorSignal(Signal):
    """The inputs of the group `vectors` are sums over the names of the items' own vectors."""

    inputs = (
        RankingInput("vectors", "vectors", 2.0),
        RankingInput("recent_vector_cosine", "vectors", 1.0),
        RankingInput("vector_prediction", "vectors"),
        RankingInput("text", "text", 0.5),
        RankingInput("recent_text_cosine", "text"),
        RankingInput("text_prediction", "text"),
    )

    @classmethod
    def fit_artifacts(cls, data: SignalTrainingData) -> dict[str, Array]:
        return fit_vector_regression(data.model_view, data.item_table, data.positives.getnnz(0))

    def compute_history_terms(self, query: UserQuery, candidates: Array) -> dict[str, Array]:
        terms: dict[str, Array] = {}
        items = np.concatenate([candidates, query.history.item_indices])
        for name, sketches in self._model_view.dataset.items.iterate_sketches():
            vectors = decode_sketches(sketches, items)
            vectors[has_sketch(sketches, items)] -= self._cache.vector_regression.get_map(name).mean
            group = "text" if name.startswith(TEXT_VECTOR_PREFIX) else "vectors"
            products = vectors[: len(candidates)] @ vectors[len(candidates) :].T
            terms[group] = terms.get(group, 0) + products
        return terms

    def compute_inputs(self, query: UserQuery, candidates: Array, out: Array) -> None:
        out[:] = 0
        for name, sketches in self._model_view.dataset.items.iterate_sketches():
            start = _INPUTS_PER_GROUP * name.startswith(TEXT_VECTOR_PREFIX)
            add_sketch_inputs(
                sketches,
                *self._cache.vector_regression.get_map(name),
                query.vectors[USER_VECTOR],
                query.history,
                candidates,
                out[:, start : start + _INPUTS_PER_GROUP],
            )
