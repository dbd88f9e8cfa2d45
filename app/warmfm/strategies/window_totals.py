"""Exact per-item totals over the log's last days, which follow every change of the log."""

import math
from collections import OrderedDict

import numpy as np
from warmfm_kernels import window_totals
from warmfm_kernels.jit import Array
from warmfm_kernels.quantized_search import BLOCK_SIZE
from warmfm_kernels.window_totals import COLUMN_COUNT, TIME_BLOCK_SIZE, WindowArrays

from warmfm.dataset.arrays import GrowableArray, concatenate_indices
from warmfm.dataset.changes import DatasetChanges
from warmfm.dataset.dataset import Dataset
from warmfm.schemas.timestamps import SECONDS_PER_DAY

DEFAULT_WINDOW_DAYS = 7
MAX_CACHED_WINDOWS = 16
_START_STEP_SECONDS = 60  # a window starts on the minute, so that few requests have to move it
_EVENTS_PER_SLICE = 16_384


class _Window:
    """The totals of the events from `start_time` on."""

    def __init__(self, start_time: float = math.inf) -> None:
        self.start_time = start_time
        self._totals = GrowableArray(np.int64, COLUMN_COUNT)
        self._log_totals = [
            GrowableArray(np.float32, fill_value=-np.inf) for _ in range(COLUMN_COUNT)
        ]

    def get_arrays(self, item_count: int) -> WindowArrays:
        size = (item_count // BLOCK_SIZE + 1) * BLOCK_SIZE
        log_totals = tuple(column.grow(size) for column in self._log_totals)
        return WindowArrays(self._totals.grow(size), log_totals)


class WindowTotals:
    """Keeps the totals of the most recently requested windows.

    A window ends at the log's newest timestamp, not at the clock's time. So replicas agree on it,
    and an imported history has a last week.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._roles = GrowableArray(np.uint8)  # by event
        self._roles.grow(len(dataset.interactions.events))
        self._sorted_offsets = GrowableArray(np.uint16, TIME_BLOCK_SIZE)
        self._newest_block_times = GrowableArray(np.float64)  # of the non-erased events
        self._newest_time: float | None = None  # cached
        self._loaded_user_count = 0
        self._windows = OrderedDict[int, _Window]()  # by days, least recently used first

    def get_log_totals(self, window_days: int, column: int) -> Array:
        """Return float32 [padded items]: the log of each total, or -inf unless it is above 0."""
        window = self._windows.setdefault(window_days, _Window())
        self._windows.move_to_end(window_days)
        if len(self._windows) > MAX_CACHED_WINDOWS:
            self._windows.popitem(last=False)
        arrays = window.get_arrays(len(self._dataset.items))
        start_time = self._compute_start_time(window_days)
        if start_time != window.start_time:
            window_totals.add_time_range(
                arrays,
                self._dataset.interactions.events,
                self._roles.array,
                self._sorted_offsets.array,
                min(start_time, window.start_time),
                max(start_time, window.start_time),
                1 if start_time < window.start_time else -1,
            )
            window.start_time = start_time
        return arrays.log_totals[column]

    def load_next_slice(self) -> bool:
        """Sort the blocks, and then count the users' events into the default window."""
        if self._sort_next_block():
            return True
        if not self._windows:
            start_time = self._compute_start_time(DEFAULT_WINDOW_DAYS)
            self._windows[DEFAULT_WINDOW_DAYS] = _Window(start_time)
        start = self._loaded_user_count
        lengths = self._dataset.interactions.arrays.segments["length"]
        event_ends = lengths[start : start + _EVENTS_PER_SLICE].cumsum()
        user_count = min(int(np.searchsorted(event_ends, _EVENTS_PER_SLICE)) + 1, len(event_ends))
        self._update_users(np.arange(start, start + user_count, dtype=np.int32))
        self._loaded_user_count += user_count
        return user_count > 0

    def apply_changes(self, changes: DatasetChanges) -> None:
        events = self._dataset.interactions.events
        new_users = events["user"][len(self._roles) :]
        if not (len(new_users) or changes.revised_users):
            return
        self._newest_time = None
        roles = self._roles.grow(len(events))
        for event_indices, old_events in zip(
            changes.revised_events, changes.replaced_events, strict=True
        ):
            self._change_roles(
                old_events, roles[event_indices], np.zeros(len(old_events), np.uint8)
            )
            roles[event_indices] = 0
            is_retimed = old_events["time"] != events["time"][event_indices]
            self._update_blocks(event_indices, old_events["time"], is_retimed)
        if not self._windows:  # loading has yet to count any user
            return
        users = np.unique(concatenate_indices([new_users, *changes.revised_users]))
        self._update_users(users[users >= 0].astype(np.int32))
        while self._sort_next_block():
            pass

    def _compute_start_time(self, window_days: int) -> float:
        """Return inf, which is an empty window, if no event has a timestamp."""
        if self._newest_time is None:
            unsorted_time = self._find_newest_time(len(self._sorted_offsets))
            self._newest_time = float(self._newest_block_times.array.max(initial=unsorted_time))
        if self._newest_time == -math.inf:
            return math.inf
        end_time = self._newest_time // _START_STEP_SECONDS * _START_STEP_SECONDS
        return end_time - window_days * SECONDS_PER_DAY

    def _update_users(self, user_indices: Array) -> None:
        interactions = self._dataset.interactions
        event_indices, old_roles = window_totals.update_roles(
            interactions.arrays, user_indices, self._dataset.purchase_type, self._roles.array
        )
        events = interactions.events.take(event_indices)
        self._change_roles(events, old_roles, self._roles.array[event_indices])

    def _change_roles(self, events: Array, old_roles: Array, new_roles: Array) -> None:
        for window in self._windows.values():
            arrays = window.get_arrays(len(self._dataset.items))
            window_totals.change_roles(arrays, window.start_time, events, old_roles, new_roles)

    def _sort_next_block(self) -> bool:
        """Return false if every whole block was already sorted."""
        block = len(self._sorted_offsets)
        if (block + 1) * TIME_BLOCK_SIZE > len(self._roles):
            return False
        self._sorted_offsets.grow(block + 1)
        self._newest_block_times.grow(block + 1)
        self._sort_block(block)
        return True

    def _update_blocks(self, event_indices: Array, old_times: Array, is_retimed: Array) -> None:
        """Repair the sorted blocks after a revision of `event_indices`. All arguments are [n]."""
        is_sorted = event_indices < len(self._sorted_offsets) * TIME_BLOCK_SIZE
        blocks = event_indices[is_sorted] // TIME_BLOCK_SIZE
        was_newest = old_times[is_sorted] == self._newest_block_times.array[blocks]
        for block in np.unique(blocks[was_newest | is_retimed[is_sorted]]).tolist():
            self._sort_block(block)

    def _sort_block(self, block: int) -> None:
        times = self._get_block_events(block)["time"]
        self._sorted_offsets.array[block] = np.argsort(times, kind="stable")
        self._newest_block_times.array[block] = self._find_newest_time(block)

    def _find_newest_time(self, block: int) -> float:
        events = self._get_block_events(block)
        return float(events["time"].max(where=events["user"] >= 0, initial=-np.inf))

    def _get_block_events(self, block: int) -> Array:
        start = block * TIME_BLOCK_SIZE
        return self._dataset.interactions.events[start : start + TIME_BLOCK_SIZE]
