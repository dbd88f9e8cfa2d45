"""Counts of which items follow and precede an item in users' sequences.

A user's sequence holds their positive events that have an order. An event of it is counted if its
effective weight is above 0, which bounds what one user can add by repetition. A counted event
adds STEP_DECAY^(distance - 1) for each of the WINDOW_SIZE events after it and before it.
"""

from typing import Any, NamedTuple

import numpy as np

from warmfm_kernels.interactions import EFFECTIVE_POSITIVE, InteractionArrays
from warmfm_kernels.jit import Array, inline, kernel
from warmfm_kernels.quantized_search import BLOCK_SIZE
from warmfm_kernels.top_k import select_top_indices

WINDOW_SIZE = 7
STEP_DECAY = 0.7
COUNT_SMOOTHING = 5  # added to an item's count where it divides
STEP_WEIGHTS = (STEP_DECAY ** np.arange(WINDOW_SIZE)).astype(np.float32)
FORWARD, BACKWARD = 0, 1

# A row of `windows` is one cache line: the FORWARD items, the BACKWARD items, and these columns.
ITEM_COLUMN = 2 * WINDOW_SIZE
PREVIOUS_ROW_COLUMN = ITEM_COLUMN + 1
WINDOW_ROW_WIDTH = PREVIOUS_ROW_COLUMN + 1


class RecentTransitions(NamedTuple):
    """The events since a fit, each with the items around it. -1 means none throughout.

    It is a function of the current events alone, whatever changes led to them.

    Attributes:
        first_event: the event index of row 0.
        windows: int32 [events since the fit, WINDOW_ROW_WIDTH]. The rows of an item's counted
            events form a linked list in descending order. The other rows have no item.
        newest_rows: int32 [items], the head of each list.
        counts: int32 [items], the length of each list.
    """

    first_event: int
    windows: Array
    newest_rows: Array
    counts: Array


@kernel
def count_transitions(
    items: Array, users: Array, counted_indices: Array, indptr: Array, max_edges: int
) -> tuple[Array, Array, Array]:
    """Return the fields of an `ItemGraph` whose weights are the FORWARD and BACKWARD counts.

    Args:
        items, users: int32 [events], all users' sequences, concatenated.
        counted_indices: int64, the indices of the counted events among those, grouped by item.
        indptr: int64 [items + 1], each item's range in `counted_indices`.
        max_edges: an item keeps this many edges, those with the largest normalized counts.
    """
    item_counts = np.diff(indptr)
    capacity = np.minimum(2 * WINDOW_SIZE * item_counts, max_edges).sum()
    edge_ranges = np.zeros((len(item_counts), 2), np.int64)
    targets = np.empty(capacity, np.int32)
    weights = np.empty((capacity, 2), np.float32)
    sums = np.zeros((len(item_counts), 2), np.float32)
    reached_items = np.empty(len(item_counts) + 1, np.int32)
    edge_count = 0
    for item in range(len(item_counts)):
        reached_count = 0
        for index in counted_indices[indptr[item] : indptr[item + 1]]:
            for direction in range(2):
                for step in range(WINDOW_SIZE):
                    other = index + (step + 1) * (1 - 2 * direction)
                    if other < 0 or other >= len(users) or users[other] != users[index]:
                        break
                    target = items[other]
                    reached_items[reached_count] = target
                    reached_count += sums[target, FORWARD] + sums[target, BACKWARD] == 0
                    sums[target, direction] += STEP_WEIGHTS[step]
        strengths = np.full((reached_count // BLOCK_SIZE + 1) * BLOCK_SIZE, -np.inf, np.float32)
        for index, target in enumerate(reached_items[:reached_count]):
            total = 2 * sums[target, FORWARD] + sums[target, BACKWARD]
            strengths[index] = total / np.sqrt(item_counts[target] + COUNT_SMOOTHING)
        edge_ranges[item, 0] = edge_count
        for index in select_top_indices(strengths, np.zeros_like(strengths), max_edges):
            targets[edge_count] = reached_items[index]
            for direction in range(2):
                weights[edge_count, direction] = sums[reached_items[index], direction]
            edge_count += 1
        edge_ranges[item, 1] = edge_count
        for target in reached_items[:reached_count]:
            sums[target, FORWARD] = sums[target, BACKWARD] = 0
    return edge_ranges, targets[:edge_count].copy(), weights[:edge_count].copy()


@kernel
def update_recent_transitions(
    recent: RecentTransitions,
    interactions: InteractionArrays,
    user_indices: Array,
    change_times: Array,
    changed_events: Array,
    first_row: int,
    ordered_since: float,
) -> None:
    """Recompute the rows of `user_indices` and of `changed_events` from `first_row` on.

    Args:
        user_indices: distinct int32 [n].
        change_times: float64 [n]. None of a user's events before this time has changed.
        changed_events: int32 event indices, which must include the erased ones.
    """
    start = recent.first_event + first_row
    stop = recent.first_event + len(recent.windows)
    capacity = 0
    for user in user_indices:
        capacity += interactions.segments[user].length
    rows = np.empty(min(capacity, stop - start) + len(changed_events), np.int32)
    row_count = 0
    for event_index in changed_events:
        if start <= event_index < stop:
            rows[row_count] = event_index - recent.first_event
            row_count += 1
    for index, user in enumerate(user_indices):
        segment = interactions.segments[user]
        user_events = interactions.user_event_indices[segment.start :][: segment.length]
        unchanged_count = 0
        for offset in range(len(user_events) - 1, -1, -1):
            event_index = user_events[offset]
            event = interactions.events[event_index]
            if event.time < change_times[index] and event.flags & EFFECTIVE_POSITIVE:
                unchanged_count += 1
                if unchanged_count > WINDOW_SIZE:
                    break
            if not start <= event_index < stop:
                continue
            row = event_index - recent.first_event
            is_counted = _is_counted(event, ordered_since)
            if is_counted:
                window = recent.windows[row]
                _write_window(interactions.events, user_events, offset, ordered_since, window)
            if recent.windows[row, ITEM_COLUMN] != (event.item if is_counted else -1):
                rows[row_count] = row
                row_count += 1
    # In ascending order, a new row goes to the head of its list.
    for row in np.sort(rows[:row_count]):
        event = interactions.events[recent.first_event + row]
        _relink_row(recent, row, event.item if _is_counted(event, ordered_since) else -1)


@inline
def _is_counted(event: Any, ordered_since: float) -> bool:
    return bool(event.weight > 0 and event.time > ordered_since)


@inline
def _write_window(
    events: Array, user_events: Array, offset: int, ordered_since: float, window: Array
) -> None:
    """Write only what differs, since a write copies a page of a mapped snapshot."""
    for direction in range(2):
        other = offset
        for column in range(direction * WINDOW_SIZE, (direction + 1) * WINDOW_SIZE):
            item = -1
            while item < 0 and 0 <= other + 1 - 2 * direction < len(user_events):
                other += 1 - 2 * direction
                event = events[user_events[other]]
                if event.flags & EFFECTIVE_POSITIVE and event.time > ordered_since:
                    item = event.item
            if window[column] != item:
                window[column] = item


@inline
def _relink_row(recent: RecentTransitions, row: int, item: int) -> None:
    """Move `row` to the list of `item`, or to no list if that is -1."""
    windows = recent.windows
    old_item = windows[row, ITEM_COLUMN]
    if old_item == item:
        return
    if old_item >= 0:
        _replace_link(recent, old_item, row, windows[row, PREVIOUS_ROW_COLUMN])
        recent.counts[old_item] -= 1
    windows[row, ITEM_COLUMN] = item
    if item >= 0:
        windows[row, PREVIOUS_ROW_COLUMN] = _replace_link(recent, item, row, row)
        recent.counts[item] += 1


@inline
def _replace_link(recent: RecentTransitions, item: int, max_row: int, new_row: int) -> int:
    """Set the first link of `item`'s list that is at most `max_row`. Return its old value."""
    linking_row = -1
    linked_row: int = recent.newest_rows[item]
    while linked_row > max_row:
        linking_row = linked_row
        linked_row = recent.windows[linking_row, PREVIOUS_ROW_COLUMN]
    if linking_row < 0:
        recent.newest_rows[item] = new_row
    else:
        recent.windows[linking_row, PREVIOUS_ROW_COLUMN] = new_row
    return linked_row
