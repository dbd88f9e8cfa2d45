"""How often a candidate follows or precedes the user's newest items in other users' sequences.

The counts have two parts. A retrain fits one and stores it with the model. The other covers the
events since then, and every process derives it from its own dataset.
"""

from collections.abc import Mapping

import numpy as np
from warmfm_kernels.event_sequence import EventSequence
from warmfm_kernels.interactions import EFFECTIVE_POSITIVE
from warmfm_kernels.item_graph import ItemGraph
from warmfm_kernels.jit import Array
from warmfm_kernels.transition_counts import (
    STEP_DECAY,
    WINDOW_ROW_WIDTH,
    RecentTransitions,
    count_transitions,
    update_recent_transitions,
)
from warmfm_kernels.transition_signal import (
    SOURCE_COUNT,
    FittedTransitions,
    accumulate_transitions,
    write_transition_inputs,
)

from warmfm.dataset.arrays import GrowableArray, concatenate_indices
from warmfm.dataset.changes import DatasetChanges
from warmfm.features.model_view import ModelView
from warmfm.retrieval.embedding_cache import EmbeddingCache
from warmfm.retrieval.generators import CandidateProposal
from warmfm.retrieval.query import UserQuery
from warmfm.signals.base import RankingInput, Signal, SignalTrainingData

MAX_EDGES_PER_ITEM = 128
_EVENTS_PER_SLICE = 2_000

# A model whose log had no order lacks these, and all inputs are then 0.
_GRAPH_ARTIFACTS = "transition_ranges", "transition_targets", "transition_weights"
_COUNTS_ARTIFACT = "transition_item_counts"
_POSITION_ARTIFACT = "transition_position"  # of the last event that the fit read

type _Sums = tuple[Array, Array, Array]  # the result of the kernel `accumulate_transitions`


class TransitionSignal(Signal):
    inputs = (
        RankingInput("transitions", "transitions", 0.3),
        RankingInput("backward_transitions", "transitions"),
        RankingInput("last_item_transitions", "transitions"),
        RankingInput("last_item_backward_transitions", "transitions"),
        RankingInput("session_transitions", "transitions"),
    )

    def __init__(self, cache: EmbeddingCache, artifacts: Mapping[str, Array]) -> None:
        super().__init__(cache, artifacts)
        self._index = None
        if _POSITION_ARTIFACT in artifacts:
            self._index = _TransitionIndex(self._model_view, artifacts)

    @classmethod
    def fit_artifacts(cls, data: SignalTrainingData) -> dict[str, Array]:
        model_view = data.model_view
        if not model_view.metadata.clock.is_ordered:
            return {}
        dataset = model_view.dataset
        all_events = dataset.interactions.events
        events = all_events[dataset.interactions.get_user_events(np.arange(len(dataset.users)))[0]]
        id_rows = model_view.item_encoder.id_rows.array
        events = events[
            (events["flags"] & EFFECTIVE_POSITIVE > 0)
            & (events["time"] > model_view.popularity.ordered_since)
            & (id_rows[events["item"]] >= 0)
        ]
        parameter_rows = id_rows[events["item"]]
        counted_indices = np.flatnonzero(events["weight"] > 0)
        counted_rows = parameter_rows[counted_indices]
        counts = np.bincount(counted_rows)
        graph = count_transitions(
            parameter_rows,
            np.ascontiguousarray(events["user"]),
            counted_indices[np.argsort(counted_rows, kind="stable")],
            np.append(0, counts.cumsum()),
            MAX_EDGES_PER_ITEM,
        )
        return dict(zip(_GRAPH_ARTIFACTS, graph, strict=True)) | {
            _COUNTS_ARTIFACT: counts.astype(np.int32),
            _POSITION_ARTIFACT: np.array(all_events["position"].max()),
        }

    def load_next_slice(self) -> bool:
        return bool(self._index and self._index.load_next_slice())

    def apply_changes(self, changes: DatasetChanges) -> None:
        if self._index:
            self._index.apply_changes(changes)

    def propose_candidates(
        self, query: UserQuery, k: int, score_adjustments: Array
    ) -> CandidateProposal | None:
        if not self._index:
            return None
        item_indices, _, scores = self._index.get_query_sums(query)
        return CandidateProposal(item_indices, scores, k // 2)

    def compute_inputs(self, query: UserQuery, candidates: Array, out: Array) -> None:
        if not self._index:
            out[:] = 0
            return
        item_indices, sums, _ = self._index.get_query_sums(query)
        item_scratch = self._model_view.dataset.interactions.arrays.item_scratch
        write_transition_inputs(item_indices, sums, candidates, item_scratch, out)

    def compute_history_terms(self, query: UserQuery, candidates: Array) -> dict[str, Array]:
        if not self._index:
            return {}
        terms = np.zeros((len(candidates), len(query.history.item_indices)))
        for age in range(min(SOURCE_COUNT, len(query.sequence.times))):
            source = EventSequence(*(column[[-1 - age]] for column in query.sequence))
            item_indices, _, scores = self._index.accumulate_transitions(source, 0)
            source_terms = (candidates[:, None] == item_indices) @ scores * STEP_DECAY**age
            terms += np.outer(source_terms, query.history.item_indices == source.item_indices)
        return {"transitions": terms}


class _TransitionIndex:
    """The fitted counts, and a row for each event since the fit."""

    def __init__(self, model_view: ModelView, artifacts: Mapping[str, Array]) -> None:
        self._model_view = model_view
        self._graph = ItemGraph(*(artifacts[name] for name in _GRAPH_ARTIFACTS))
        self._fitted_counts = artifacts[_COUNTS_ARTIFACT]
        interactions = model_view.dataset.interactions
        self._first_event = interactions.find_first_event_after(int(artifacts[_POSITION_ARTIFACT]))
        self._known_event_count = len(interactions.events)
        self._windows = GrowableArray(np.int32, WINDOW_ROW_WIDTH, fill_value=-1)
        self._windows.reserve(self._known_event_count - self._first_event)
        self._newest_rows = GrowableArray(np.int32, fill_value=-1)
        self._recent_counts = GrowableArray(np.int32)

    def load_next_slice(self) -> bool:
        """Add rows for events that were in the dataset at construction. Return whether any were."""
        first_row = len(self._windows)
        start = self._first_event + first_row
        stop = min(start + _EVENTS_PER_SLICE, self._known_event_count)
        if start < stop:
            self._windows.grow(stop - self._first_event)
            self._update_rows(np.arange(start, stop), DatasetChanges(), first_row)
        return start < stop

    def apply_changes(self, changes: DatasetChanges) -> None:
        events = self._model_view.dataset.interactions.events
        if self._first_event + len(self._windows) == self._known_event_count:
            self._windows.grow(len(events) - self._first_event)
        new_events = np.arange(self._known_event_count, len(events))
        self._known_event_count = len(events)
        reweighted_events = [deltas.event_indices for deltas in changes.weight_deltas]
        if len(new_events) or changes.revised_users:
            self._update_rows(np.concatenate([new_events, *reweighted_events]), changes, 0)

    def get_query_sums(self, query: UserQuery) -> _Sums:
        sums: _Sums | None = query.signal_cache.get(TransitionSignal)
        if sums is None:
            sums = self.accumulate_transitions(query.sequence, query.session_start)
            query.signal_cache[TransitionSignal] = sums
        return sums

    def accumulate_transitions(self, sequence: EventSequence, session_start: int) -> _Sums:
        encoder = self._model_view.item_encoder
        row_mappings = encoder.id_rows.array, encoder.row_entities.array
        return accumulate_transitions(
            FittedTransitions(self._graph, self._fitted_counts, *row_mappings),
            self._get_recent_transitions(),
            sequence,
            session_start,
            self._model_view.dataset.interactions.arrays.item_scratch,
        )

    def _update_rows(self, event_indices: Array, changes: DatasetChanges, first_row: int) -> None:
        """Update the rows around `event_indices`, and all rows of the revised users."""
        interactions = self._model_view.dataset.interactions
        events = interactions.events.take(event_indices)
        events = events[events["user"] >= 0]
        users = concatenate_indices([events["user"], *changes.revised_users])
        times = np.append(events["time"], np.full(len(users) - len(events), -np.inf))
        order = np.argsort(times)
        user_indices, first_indices = np.unique(users[order], return_index=True)
        update_recent_transitions(
            self._get_recent_transitions(),
            interactions.arrays,
            user_indices,
            times[order[first_indices]],
            concatenate_indices(changes.revised_events),
            first_row,
            self._model_view.popularity.ordered_since,
        )

    def _get_recent_transitions(self) -> RecentTransitions:
        """Loading another model can add items to the dataset, so the arrays are grown here."""
        item_count = len(self._model_view.dataset.items)
        return RecentTransitions(
            self._first_event,
            self._windows.array,
            self._newest_rows.grow(item_count),
            self._recent_counts.grow(item_count),
        )
