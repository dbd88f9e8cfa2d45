"""The in-memory purchases, with an index by item."""

import numpy as np
from warmfm_kernels.interactions import EXPIRED, SEGMENT_DTYPE
from warmfm_kernels.jit import Array
from warmfm_kernels.purchases import PURCHASE_DTYPE, PurchaseArrays, insert_entries, remove_entries

from warmfm.dataset.arrays import GrowableArray


class PurchaseIndex:
    """Its order depends only on the events, and not on the batches in which they arrived.

    Attributes:
        newest_time: that of the newest purchase, or -inf without a dated one.
        purchase_count: the number of indexed purchases.
    """

    def __init__(self) -> None:
        self._entries = GrowableArray(PURCHASE_DTYPE)
        self._segments = GrowableArray(SEGMENT_DTYPE)
        self.newest_time = -np.inf
        self.purchase_count = 0

    def get_arrays(self, item_count: int) -> PurchaseArrays:
        """Return views with a segment for each of `item_count` items."""
        return PurchaseArrays(self._entries.array, self._segments.grow(item_count))

    def add_events(self, events: Array, event_indices: Array | int, purchase_type: int) -> None:
        """Index the purchases among `events`, EVENT_DTYPE [n].

        `event_indices` is int [n], or the first of n consecutive indices.
        """
        rows = np.flatnonzero(events["type"] == purchase_type)
        rows = rows[(events["user"][rows] >= 0) & (events["flags"][rows] & EXPIRED == 0)]
        if not len(rows):
            return
        indices = rows + event_indices if isinstance(event_indices, int) else event_indices[rows]
        items, indptr, entries = _group_by_item(events, rows, indices)
        segments = self._segments.grow(int(items[-1]) + 1)
        old_lengths = segments["length"][items]
        added_counts = np.diff(indptr)
        is_full = old_lengths + added_counts > segments["capacity"][items]
        capacities = (2 * old_lengths + added_counts)[is_full]
        starts = segments["start"][items]
        starts[is_full] = len(self._entries) + capacities.cumsum() - capacities
        segments["capacity"][items[is_full]] = capacities
        self._entries.grow(len(self._entries) + int(capacities.sum()))
        insert_entries(self.get_arrays(0), items, starts, indptr, entries)
        self.purchase_count += len(entries)
        self.newest_time = max(self.newest_time, float(entries["time"].max()))

    def remove_events(self, events: Array, event_indices: Array) -> None:
        """Remove those of `events` (EVENT_DTYPE [n], as they were added) that are indexed."""
        rows = np.flatnonzero(events["item"] < len(self._segments))
        if not len(rows):
            return
        items, indptr, entries = _group_by_item(events, rows, event_indices[rows])
        lengths = self._segments.array["length"]
        self.purchase_count -= int(lengths[items].sum())
        remove_entries(self.get_arrays(0), items, indptr, entries)
        self.purchase_count += int(lengths[items].sum())
        if (entries["time"] == self.newest_time).any():
            segments = self._segments.array[lengths > 0]
            last_times = self._entries.array["time"][segments["start"] + segments["length"] - 1]
            self.newest_time = float(last_times.max(initial=-np.inf))


def _group_by_item(events: Array, rows: Array, event_indices: Array) -> tuple[Array, Array, Array]:
    """Return the distinct items of `events[rows]`, an indptr, and the sorted PURCHASE_DTYPE."""
    items = events["item"][rows]
    order = np.lexsort((event_indices, events["time"][rows], items))
    entries = np.empty(len(rows), PURCHASE_DTYPE)
    entries["time"] = events["time"][rows[order]]
    entries["user"] = events["user"][rows[order]]
    entries["event"] = event_indices[order]
    distinct_items, counts = np.unique(items, return_counts=True)
    return distinct_items, np.append(0, counts.cumsum()), entries
