"""Total and time-decayed interaction counts per item."""

import math

import numpy as np
from warmfm_kernels import event_weights, popularity
from warmfm_kernels.jit import Array

from warmfm.dataset.arrays import GrowableArray, concatenate_indices
from warmfm.dataset.changes import DatasetChanges
from warmfm.dataset.dataset import Dataset
from warmfm.features.activity_clock import ActivityClock

_EVENTS_PER_SLICE = 8_192


class PopularityCounters:
    """Each item's total and exponentially decayed interaction weight, on one model's clock.

    It starts empty and counts the log in slices, between which it follows the dataset's changes.

    Attributes:
        is_exact: whether a new instance would reach the same values. An erasure is subtracted at
            once, but its effect on the clock and on first interaction times needs a recount.
    """

    def __init__(self, dataset: Dataset, clock: ActivityClock) -> None:
        self._dataset = dataset
        self._clock = clock
        self._times = GrowableArray(np.float64)
        self._ticks = GrowableArray(np.float64)
        self._times.extend(clock.times)
        self._ticks.extend(clock.ticks)
        self._counters = GrowableArray(np.float64, popularity.COUNTER_WIDTH)
        self.first_interaction_times = GrowableArray(np.float64, fill_value=np.inf)
        self.warm_item_count = 0
        # The events that advanced the clock since the fit, one for each knot past `clock.times`.
        self._knot_events = GrowableArray(np.int64)
        self._counted_event_count = 0
        self._has_caught_up = False
        self.is_exact = True
        self.sync_size()

    @property
    def totals(self) -> Array:
        """The total effective weight of each item's interactions, float64 [items]."""
        return self._counters.array[:, popularity.TOTAL_COLUMN]

    @property
    def current_tick(self) -> float:
        return float(self._ticks.array[-1])

    @property
    def newest_time(self) -> float:
        """The Unix time of the interaction that last advanced the clock."""
        return float(self._times.array[-1])

    @property
    def ordered_since(self) -> float:
        """The Unix time up to which timestamps are treated as unordered."""
        return self._clock.times[0]

    def sync_size(self) -> None:
        self._counters.grow(len(self._dataset.items))
        self.first_interaction_times.grow(len(self._dataset.items))

    def count_next_slice(self) -> bool:
        """Count a slice of the log. Return whether more remain."""
        self.sync_size()
        start = self._counted_event_count
        events = self._dataset.interactions.events[start : start + _EVENTS_PER_SLICE]
        self._counted_event_count += len(events)
        self._has_caught_up = self._counted_event_count == len(self._dataset.interactions.events)
        if len(events):
            offsets = np.flatnonzero(events["user"] >= 0)
            item_indices = events["item"][offsets]
            times = events["time"][offsets]
            np.minimum.at(self.first_interaction_times.array, item_indices, times)
            self._advance_clock(start + offsets, item_indices, times)
            self._add_weights(item_indices, times, events["weight"][offsets])
        return not self._has_caught_up

    def count_totals_only(self) -> None:
        """Sum the whole log at once, without the decayed counts, which training does not read."""
        self.sync_size()
        events = self._dataset.interactions.events
        event_weights.sum_weights_by_item(events, self.totals)
        self.skip_events(len(events))
        self._has_caught_up = True

    def apply_changes(self, changes: DatasetChanges) -> None:
        self.sync_size()
        events = self._dataset.interactions.events
        for event_indices, deltas in changes.weight_deltas:
            is_counted = event_indices < self._counted_event_count
            if is_counted.any():
                counted = events[event_indices[is_counted]]
                self._add_weights(counted["item"].copy(), counted["time"], deltas[is_counted])
        if changes.retimed_events and self._needs_recount(
            concatenate_indices(changes.retimed_events)
        ):
            self.is_exact = False
        if self._has_caught_up:
            while self.count_next_slice():
                pass

    def export_counters(self, item_indices: Array) -> Array:
        """Return the counters and first interaction times of `item_indices`, float64 [n, width]."""
        first_times = self.first_interaction_times.array[item_indices]
        return np.column_stack([self._counters.array[item_indices], first_times])

    def import_counters(self, item_indices: Array, counters: Array) -> None:
        """Adopt the result of `export_counters`, before anything is counted."""
        self.sync_size()
        self._counters.array[item_indices] = counters[:, :-1]
        self.first_interaction_times.array[item_indices] = counters[:, -1]
        totals = counters[:, popularity.TOTAL_COLUMN]
        self.warm_item_count += int(np.count_nonzero(totals > popularity.MAX_COLD_TOTAL))

    def skip_events(self, event_count: int) -> None:
        """Take the current counters as an estimate of the first `event_count` events."""
        self._counted_event_count = event_count
        self.is_exact = False

    def count_events_since(self, times: Array) -> Array:
        """Estimate the number of events after each of `times` (Unix seconds, float64 [n])."""
        interactions = self._dataset.interactions
        knots = np.searchsorted(self._times.array[len(self._clock.times) :], times, side="right")
        event_indices = np.full(len(times), len(interactions.events))
        has_knot = knots < len(self._knot_events)
        event_indices[has_knot] = self._knot_events.array[knots[has_knot]]
        fitted_ticks = np.interp(times, self._clock.times, self._clock.ticks)
        fitted_fractions = np.where(times <= self._clock.times[-1], 1 - fitted_ticks, 0)
        later_counts = interactions.count_events_from(event_indices)
        return np.asarray(later_counts + fitted_fractions * (len(interactions) - later_counts))

    def convert_to_ticks(self, times: Array) -> Array:
        """Convert Unix times to ticks. A time at or before `ordered_since` becomes -inf."""
        ticks = np.interp(times, self._times.array, self._ticks.array)
        return np.where(times > self.ordered_since, ticks, -np.inf)

    def compute_log_idle_time(self, last_event_time: float) -> float:
        """Return the ticks since `last_event_time`, on the logarithmic scale of an item's age."""
        if last_event_time <= self.ordered_since:
            return 0.0
        last_tick = float(np.interp(last_event_time, self._times.array, self._ticks.array))
        idle_ticks = min(self.current_tick - last_tick, popularity.MAX_AGE_TICKS)
        return math.log((idle_ticks + popularity.MIN_AGE_TICKS) / popularity.MAX_AGE_TICKS)

    def get_first_seen_times(self, item_indices: Array) -> Array:
        """Return each item's `published_at`, or else the time of its first write or interaction."""
        metadata = self._dataset.items.metadata
        first_interaction_times = self.first_interaction_times.array[item_indices]
        earliest_times = np.minimum(metadata["created_at"][item_indices], first_interaction_times)
        published_times = metadata["published_at"][item_indices]
        return np.where(published_times > -np.inf, published_times, earliest_times)

    def write_item_statistics(
        self, item_indices: Array, exposures: Array, item_statistics: Array
    ) -> None:
        """Write the popularity, trending, age and cold log prior of `item_indices`, int32 [n].

        `exposures` is float64 [n], and `item_statistics` float32 [items, ITEM_STATISTICS_WIDTH].
        """
        # A first catalog load has a recent write time, but was available for the whole log.
        exposure_ticks = self.current_tick - exposures / max(len(self._dataset.interactions), 1)
        first_seen_ticks = self.convert_to_ticks(self.get_first_seen_times(item_indices))
        is_undated = self._dataset.items.metadata["published_at"][item_indices] == -np.inf
        np.minimum(first_seen_ticks, exposure_ticks, out=first_seen_ticks, where=is_undated)
        popularity.write_item_statistics(
            self._counters.array, item_indices, first_seen_ticks, self.current_tick, item_statistics
        )
        cold_log_priors = -np.log1p(exposures / max(self.warm_item_count, 1))
        item_statistics[item_indices, popularity.COLD_LOG_PRIOR] = cold_log_priors

    def _needs_recount(self, event_indices: Array) -> bool:
        """Return whether a change to the time or existence of these events needs a recount."""
        event_indices = event_indices[event_indices < self._counted_event_count]
        events = self._dataset.interactions.events[event_indices]
        return bool(
            np.any(events["user"] >= 0)
            or np.any(events["time"] > self._clock.times[-1])
            or np.any(events["time"] == self.first_interaction_times.array[events["item"]])
        )

    def _advance_clock(self, event_indices: Array, item_indices: Array, times: Array) -> None:
        """Advance the clock by each interaction that is later than all those before it."""
        running_max_times = np.maximum.accumulate(np.append(self._times.array[-1], times))
        is_newest = times > running_max_times[:-1]
        if is_newest.any():
            all_items = self._dataset.interactions.events["item"]
            last_item = all_items[self._knot_events.array[-1]] if self._knot_events else -1
            knot_items = np.append(last_item, item_indices[is_newest])
            knot_times = np.append(running_max_times[0], times[is_newest])
            tick_increments = self._clock.compute_tick_increments(knot_times, knot_items)
            self._ticks.extend(np.append(self.current_tick, tick_increments).cumsum()[1:])
            self._times.extend(times[is_newest])
            self._knot_events.extend(event_indices[is_newest])

    def _add_weights(self, item_indices: Array, times: Array, weights: Array) -> None:
        ticks = self.convert_to_ticks(times)
        self.warm_item_count += popularity.update_counters(
            self._counters.array, item_indices, ticks, weights
        )
