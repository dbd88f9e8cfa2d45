"""Cuts users' event sequences into the windows on which the sequence encoder trains."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from warmfm_kernels.interactions import EFFECTIVE_POSITIVE
from warmfm_kernels.jit import Array
from warmfm_kernels.sequence_encoder import CONTEXT_LENGTH
from warmfm_kernels.sequence_training import IS_TARGET, STARTS_STEP, STARTS_WINDOW

from warmfm.dataset.arrays import deduplicate_in_order
from warmfm.features.model_view import ModelView

# The queries of a window share its context, which is cheaper, and makes a batch less diverse.
_QUERIES_PER_WINDOW = 8
_MAX_EVENTS_PER_USER = 1_000  # the newest, so that no single user dominates the training data
_MAX_BATCH_EVENTS = 16_384  # approximate


class WindowBatch(NamedTuple):
    """The concatenated events of some windows.

    Attributes:
        item_indices: int32 [events].
        flags: uint8 [events], as in `BatchEvents`.
        target_distances: int64 [events], the number of events up to the window's first target.
    """

    item_indices: Array
    flags: Array
    target_distances: Array


class SequenceWindows:
    """Windows of up to CONTEXT_LENGTH events of context, followed by steps of targets.

    A step is a user's events with one timestamp. It is a target if it is not the user's first and
    holds one of `target_events`, which are event indices. Events from the index `stop` on are
    ignored.

    Attributes:
        item_indices: int32, the items of all events of the users who have a target event.
        query_count: the number of steps that are targets.
    """

    def __init__(self, model_view: ModelView, target_events: Array, stop: int) -> None:
        events = model_view.dataset.interactions.events
        event_indices = _gather_sequences(model_view, target_events, stop)
        self.item_indices = events["item"][event_indices]
        times = events["time"][event_indices]
        times[times <= model_view.popularity.ordered_since] = -np.inf
        starts_user = np.diff(events["user"][event_indices], prepend=-1) != 0
        self._starts_step = starts_user | (times != np.roll(times, 1))
        step_starts = np.flatnonzero(self._starts_step)
        is_target_event = np.isin(event_indices, target_events)
        is_target = np.logical_or.reduceat(is_target_event, step_starts) & ~starts_user[step_starts]
        steps = np.flatnonzero(is_target)
        self.query_count = len(steps)
        run_offsets = _count_since_start(np.diff(steps, prepend=-2) > 1)
        first_queries = np.flatnonzero(run_offsets % _QUERIES_PER_WINDOW == 0)
        self._query_counts = np.diff(first_queries, append=len(steps))
        first_steps = steps[first_queries]
        self._target_starts = step_starts[first_steps]
        context_lengths = _count_since_start(starts_user)[self._target_starts]
        self._starts = self._target_starts - np.minimum(context_lengths, CONTEXT_LENGTH)
        self._stops = np.append(step_starts, len(times))[first_steps + self._query_counts]

    def generate_batches(self, query_count: int, rng: np.random.Generator) -> Iterator[WindowBatch]:
        """Yield every window once, shuffled, in batches of about `query_count` queries."""
        order = rng.permutation(len(self._starts))
        batch_numbers = np.ceil(np.cumsum(self._compute_batch_shares(query_count)[order]))
        for windows in np.split(order, np.flatnonzero(np.diff(batch_numbers)) + 1):
            if len(windows):
                yield self._concatenate_windows(windows)

    def count_batches(self, query_count: int) -> int:
        return int(np.ceil(self._compute_batch_shares(query_count).sum()))

    def _compute_batch_shares(self, query_count: int) -> Array:
        """Return the fraction of a batch that each window takes, by its queries or its events."""
        event_shares = (self._stops - self._starts) / _MAX_BATCH_EVENTS
        return np.asarray(np.maximum(self._query_counts / query_count, event_shares))

    def _concatenate_windows(self, windows: Array) -> WindowBatch:
        lengths = self._stops[windows] - self._starts[windows]
        offsets = np.cumsum(lengths) - lengths
        indices = np.arange(lengths.sum()) + np.repeat(self._starts[windows] - offsets, lengths)
        target_distances = np.repeat(self._target_starts[windows], lengths) - indices
        flags = self._starts_step[indices] * STARTS_STEP | (target_distances <= 0) * IS_TARGET
        flags[offsets] = STARTS_WINDOW | STARTS_STEP
        return WindowBatch(self.item_indices[indices], flags.astype(np.uint8), target_distances)


def _gather_sequences(model_view: ModelView, target_events: Array, stop: int) -> Array:
    """Return the indices of the newest positive events of the targets' users, by user and time."""
    interactions = model_view.dataset.interactions
    events = interactions.events
    users = deduplicate_in_order(events["user"][target_events])
    event_indices, _ = interactions.get_user_events(users)
    is_positive = events["flags"][event_indices] & EFFECTIVE_POSITIVE > 0
    event_indices = event_indices[is_positive & (event_indices < stop)]
    ends_user = np.diff(events["user"][event_indices], append=-1) != 0
    return np.asarray(
        event_indices[_count_since_start(ends_user[::-1])[::-1] < _MAX_EVENTS_PER_USER]
    )


def _count_since_start(is_start: Array) -> Array:
    """Return each element's distance from the last true one at or before it."""
    indices = np.arange(len(is_start))
    return np.asarray(indices - np.maximum.accumulate(indices * is_start))
