"""Prequential evaluation: held-out interactions become queries before the model trains on them."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.dataset.changes import DatasetChanges
from warmfm.features.exposure import compute_exposures
from warmfm.features.model_view import ModelView
from warmfm.recommender.pipeline import Recommender
from warmfm.training.incremental import IncrementalLearner
from warmfm.training.splits import TrainTestSplit
from warmfm.training.training_data import build_positive_matrix_from_events

MAX_REPLAY_STEPS = 200
_MIN_EVENTS_PER_STEP = 10
# For each step. A larger catalog is refreshed over several steps, as it is under live traffic.
MAX_REFRESHED_ITEMS = 131_072


class EvaluationQuery(NamedTuple):
    """A user, and the items that should be recommended to them.

    Attributes:
        user: the user index.
        relevant_items: int32 indices of the user's held-out positives.
        availability_mask: float32 [padded items], 0 for an item available at the time, else -inf.
        relevance: float [relevant items], from 0 to 1, or None if all are 1.
    """

    user: int
    relevant_items: Array
    availability_mask: Array
    relevance: Array | None = None


def generate_queries(
    recommender: Recommender,
    model_view: ModelView,
    learner: IncrementalLearner | None,
    split: TrainTestSplit,
    target_count: int,
    progress: Callable[[float], None],
    item_mask: Array | None = None,
    skipped_user_mask: Array | None = None,
) -> Iterator[EvaluationQuery]:
    """Yield about `target_count` queries from the split's test events.

    `model_view` is the one that `recommender` was built on.

    With a `learner`, the events are replayed in time order: each step is queried, and then added to
    the dataset and trained on. `item_mask` (bool [items]) restricts the items, and
    `skipped_user_mask` (bool [users]) marks users who get no query.
    """
    dataset = recommender.dataset
    rng = np.random.default_rng(0)
    steps = split_into_steps(split.test_events) if learner else [split.test_events]
    query_events = steps
    if skipped_user_mask is not None:
        query_events = [events[~skipped_user_mask[events["user"]]] for events in steps]
    possible_query_count = sum(len(np.unique(events["user"])) for events in query_events)
    sampling_rate = target_count / max(possible_query_count, 1)
    for step_index, (step_events, events) in enumerate(zip(steps, query_events, strict=True)):
        availability_mask = build_availability_mask(recommender, model_view, split, step_events)
        if item_mask is not None:
            availability_mask[np.flatnonzero(~item_mask)] = -np.inf
        is_relevant = (events["weight"] > 0) & (availability_mask[events["item"]] == 0)
        positives = build_positive_matrix_from_events(dataset, events[is_relevant])
        user_indices = np.flatnonzero(np.diff(positives.indptr))
        user_indices = user_indices[rng.random(len(user_indices)) < sampling_rate]
        for completed_count, user in enumerate(user_indices.tolist()):
            progress((step_index + completed_count / len(user_indices)) / len(steps))
            relevant_items = positives.indices[positives.indptr[user] : positives.indptr[user + 1]]
            yield EvaluationQuery(user, relevant_items, availability_mask)
        if learner:
            ReplayStep(recommender, learner, split, step_events).finish(seed=step_index)


class ReplayStep:
    """Adds `step_events` (EVENT_DTYPE [n], in time order) to the dataset, and trains on them."""

    def __init__(
        self,
        recommender: Recommender,
        learner: IncrementalLearner,
        split: TrainTestSplit,
        step_events: Array,
    ) -> None:
        self._recommender = recommender
        self._learner = learner
        self._pending_events = step_events[~split.cold_item_mask[step_events["item"]]]
        self._first_event = len(recommender.dataset.interactions.events)
        self._changes = DatasetChanges()

    def append_events_before(self, time: float) -> None:
        """Add the earlier events to users' histories. Counts and embeddings follow in `finish`."""
        count = np.searchsorted(self._pending_events["time"], time)
        if count:
            changes = self._recommender.dataset.append_events(self._pending_events[:count])
            self._changes.extend(changes)
            self._pending_events = self._pending_events[count:]

    def finish(self, seed: int) -> None:
        self.append_events_before(np.inf)
        model_updates = self._learner.generate_update(self._first_event, seed)
        self._recommender.apply_changes(self._changes, model_updates)
        self._recommender.refresh_items(MAX_REFRESHED_ITEMS)


def split_into_steps(test_events: Array) -> list[Array]:
    """Split by time. Equal timestamps stay together, so that a basket cannot predict itself."""
    step_count = int(np.clip(len(test_events) // _MIN_EVENTS_PER_STEP, 1, MAX_REPLAY_STEPS))
    boundary_times = test_events["time"][np.arange(1, step_count) * len(test_events) // step_count]
    steps = np.split(test_events, np.unique(np.searchsorted(test_events["time"], boundary_times)))
    return [step_events for step_events in steps if len(step_events)]


def build_availability_mask(
    recommender: Recommender, model_view: ModelView, split: TrainTestSplit, step_events: Array
) -> Array:
    """Return the `availability_mask` of an `EvaluationQuery` at the start of `step_events`."""
    availability_mask = np.full_like(recommender.availability_mask, -np.inf)
    availability_mask[np.flatnonzero(_find_available_items(model_view, split, step_events))] = 0
    return availability_mask


def _find_available_items(
    model_view: ModelView, split: TrainTestSplit, step_events: Array
) -> Array:
    """Return bool [items]. An item known only from held-out events would leak their labels."""
    catalog = model_view.dataset.items
    popularity = model_view.popularity
    if not split.is_time_ordered:
        has_interactions = popularity.first_interaction_times.array < np.inf
        is_known = has_interactions | catalog.metadata["is_written"]
        return np.asarray(is_known & catalog.get_availability_mask(slice(None), time.time()))
    step_time = float(step_events["time"][0])
    is_known = popularity.get_first_seen_times(np.arange(len(catalog))) < step_time
    # Without these, every cold item in the ranking model's examples would later get an interaction.
    unused_items = np.flatnonzero(catalog.metadata["interaction_count"] == 0)
    is_known[unused_items] |= compute_exposures(model_view, unused_items) > 0
    return np.asarray(is_known & catalog.get_availability_mask(slice(None), step_time))
