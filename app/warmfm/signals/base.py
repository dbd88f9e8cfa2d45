"""The interface of a signal: evidence about how well candidates suit a query."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import scipy.sparse as sp
from warmfm_kernels.jit import Array

from warmfm.dataset.changes import DatasetChanges
from warmfm.features.model_view import ModelView
from warmfm.retrieval.embedding_cache import EmbeddingCache
from warmfm.retrieval.generators import CandidateProposal
from warmfm.retrieval.query import UserQuery

BASELINE_GROUP = "baseline"  # reported in explanations, but not accepted in a request's `signals`


class RankingInput(NamedTuple):
    """One column of the ranking model's input matrix.

    Attributes:
        name: stored with each ranking model, so it must never change.
        group: the public name under which explanations report it. A request's `signals` weights
            the input whose name equals its group.
        default_weight: used until there is enough training data, and as the prior of training.
    """

    name: str
    group: str
    default_weight: float = 0.0


class SignalTrainingData(NamedTuple):
    """What a signal can fit its artifacts to.

    Attributes:
        model_view: the dataset, and the new model's encoding of it.
        positives: float32 [users, items], the weight of each positive pair.
        item_content: float32 [items, item parameter rows], normalized TF-IDF.
        item_table: float32 [item parameter rows, components + 1], the trained embeddings.
    """

    model_view: ModelView
    positives: sp.csr_matrix
    item_content: sp.csr_matrix
    item_table: Array


class Signal(ABC):
    """One instance serves one model. An input must not depend on the other candidates."""

    inputs: ClassVar[tuple[RankingInput, ...]]

    def __init__(self, cache: EmbeddingCache, artifacts: Mapping[str, Array]) -> None:
        """`artifacts` lacks this signal's arrays if the model is unfitted or predates it."""
        self._cache = cache
        self._model_view = cache.model_view
        self._artifacts = artifacts

    @classmethod
    def fit_artifacts(cls, data: SignalTrainingData) -> dict[str, Array]:
        """Return arrays to store with a new model, under names that no other signal uses.

        Item indices differ between processes, so index such arrays by parameter row.
        """
        return {}

    def load_next_slice(self) -> bool:
        """Do about a millisecond of the construction, and return true until none is left.

        `apply_changes` can be called between slices, but no query is.
        """
        return False

    def apply_changes(self, changes: DatasetChanges) -> None:  # noqa: B027
        """Called before the first query, and after each change of the dataset or the model."""

    def propose_candidates(
        self, query: UserQuery, k: int, score_adjustments: Array
    ) -> CandidateProposal | None:
        """Return items for retrieval to select from, or None if this signal proposes none.

        `k` is the number of candidates from a full-size generator. Retrieval drops the query's
        excluded items, and those with -inf in `score_adjustments`, float32 [padded items].
        """
        return None

    def compute_history_terms(self, query: UserQuery, candidates: Array) -> dict[str, Array]:
        """Return float [n, history items] by group, for an explanation.

        A group's contribution is distributed among the history items in proportion to its terms.
        """
        return {}

    @abstractmethod
    def compute_inputs(self, query: UserQuery, candidates: Array, out: Array) -> None:
        """Fill `out`, float32 [n, len(inputs)], for the item indices `candidates`, int32 [n]."""
