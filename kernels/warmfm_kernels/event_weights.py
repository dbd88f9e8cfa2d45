"""Maintains the per-user index of interactions, and their effective weights.

An existing event is written only if it changes, so that the pages of a snapshot stay shared.
"""

import numpy as np

from warmfm_kernels.interactions import (
    DISLIKED,
    EFFECTIVE_POSITIVE,
    EXPLICIT_DISLIKE,
    EXPLICIT_FEEDBACK,
    LOW_RATING,
    OWN_FLAGS,
    POSITIVE_TYPE,
    InteractionArrays,
)
from warmfm_kernels.jit import Array, inline, kernel

MAX_WEIGHTED_REPEATS = 3


@kernel
def index_events(
    interactions: InteractionArrays, event_indices: Array, relocated_users: Array, new_starts: Array
) -> None:
    """Append `event_indices` (int32 [n]) to their users' segments.

    The segments of `relocated_users`, which lack capacity, are first copied to `new_starts`.
    """
    user_event_indices = interactions.user_event_indices
    for user, start in zip(relocated_users, new_starts):  # noqa: B905
        segment = interactions.segments[user]
        for offset in range(segment.length):
            user_event_indices[start + offset] = user_event_indices[segment.start + offset]
        segment.start = start
    for event_index in event_indices:
        segment = interactions.segments[interactions.events[event_index].user]
        user_event_indices[segment.start + segment.length] = event_index
        segment.length += 1


@kernel
def unindex_events(interactions: InteractionArrays, user_indices: Array) -> None:
    """Remove from the segments of `user_indices` the events whose user is -1."""
    user_event_indices = interactions.user_event_indices
    for user in user_indices:
        segment = interactions.segments[user]
        stop = segment.start
        for offset in range(segment.start, segment.start + segment.length):
            if interactions.events[user_event_indices[offset]].user >= 0:
                user_event_indices[stop] = user_event_indices[offset]
                stop += 1
        segment.length = stop - segment.start


@kernel
def recompute_weights(
    interactions: InteractionArrays, user_indices: Array, unchanged_lengths: Array
) -> tuple[Array, Array]:
    """Sort the segments of `user_indices` and recompute their events' effective weights.

    The first positive event on an item gets its type's weight, and one of a heavier type gets the
    difference. Repeats get 1/2, 1/4 and 1/8 of their type's weight and then nothing, so that no
    user can promote an item by repetition.

    `unchanged_lengths` (int32 [n]) is the length of each segment's prefix that is already sorted
    and weighted. Only the items of the events after it are recomputed.

    Returns:
        The indices of the events whose weight changed (int32 [n]) and the deltas (float32 [n]).
    """
    event_count = 0
    for user in user_indices:
        event_count += interactions.segments[user].length
    changed_events = np.empty(event_count, np.int32)
    weight_deltas = np.empty(event_count, np.float32)
    changed_count = 0
    for index, user in enumerate(user_indices):
        segment = interactions.segments[user]
        stop = segment.start + segment.length
        user_events = interactions.user_event_indices[segment.start : stop]
        added_events = user_events[unchanged_lengths[index] :]
        _sort_by_time(interactions.events, added_events)
        if unchanged_lengths[index]:
            added_events = added_events.copy()
            _merge_by_time(interactions.events, user_events, added_events)
            user_events = _select_events_on_items(interactions, user_events, added_events)
        _apply_explicit_feedback(interactions, user_events)
        for event_index in user_events:
            event = interactions.events[event_index]
            weight = 0.0
            if event.flags & EFFECTIVE_POSITIVE:
                weight = _compute_effective_weight(interactions, event.item, event.type)
            if np.float32(weight) != event.weight:
                changed_events[changed_count] = event_index
                weight_deltas[changed_count] = weight - event.weight
                event.weight = weight
                changed_count += 1
        _clear_item_scratch(interactions, user_events)
    return changed_events[:changed_count], weight_deltas[:changed_count]


@kernel(allocates=False)
def sum_weights_by_item(events: Array, totals: Array) -> None:
    """Add each event's effective weight to `totals`, float64 [items]."""
    for event_index in range(len(events)):
        totals[events[event_index].item] += events[event_index].weight


@inline
def _is_earlier(events: Array, event_index: int, other_index: int) -> bool:
    """Events are ordered by time and then by log position."""
    time = events[event_index].time
    other_time = events[other_index].time
    return bool(time < other_time or (time == other_time and event_index < other_index))


@inline
def _clear_item_scratch(interactions: InteractionArrays, user_events: Array) -> None:
    for event_index in user_events:
        interactions.item_scratch[interactions.events[event_index].item, 0] = 0
        interactions.item_scratch[interactions.events[event_index].item, 1] = 0


@kernel
def _sort_by_time(events: Array, user_events: Array) -> None:
    """Sort the event indices `user_events` in place."""
    for offset in range(1, len(user_events)):
        if _is_earlier(events, user_events[offset], user_events[offset - 1]):
            by_position: Array = np.sort(user_events)
            times = np.array([events[event_index].time for event_index in by_position])
            for target, source in enumerate(np.argsort(times, kind="mergesort")):
                user_events[target] = by_position[source]
            return


@inline
def _merge_by_time(events: Array, user_events: Array, added_events: Array) -> None:
    """Merge `added_events`, a copy of the sorted end of `user_events`, into its sorted start."""
    stop = len(user_events) - len(added_events)
    for added_index in range(len(added_events) - 1, -1, -1):
        low = 0
        high = stop
        while low < high:
            middle = (low + high) // 2
            if _is_earlier(events, user_events[middle], added_events[added_index]):
                low = middle + 1
            else:
                high = middle
        for offset in range(stop - 1, low - 1, -1):
            user_events[offset + added_index + 1] = user_events[offset]
        user_events[low + added_index] = added_events[added_index]
        stop = low


@kernel
def _select_events_on_items(
    interactions: InteractionArrays, user_events: Array, added_events: Array
) -> Array:
    """Return those of `user_events` whose item is that of one of `added_events`."""
    for event_index in added_events:
        interactions.item_scratch[interactions.events[event_index].item, 0] = 1
    selected_events = np.empty(len(user_events), np.int32)
    count = 0
    for event_index in user_events:
        selected_events[count] = event_index
        count += interactions.item_scratch[interactions.events[event_index].item, 0]
    _clear_item_scratch(interactions, added_events)
    return selected_events[:count]


@inline
def _apply_explicit_feedback(interactions: InteractionArrays, user_events: Array) -> None:
    """Flag one user's events EFFECTIVE_POSITIVE or DISLIKED by the feedback on their items."""
    for event_index in user_events:
        event = interactions.events[event_index]
        feedback = event.flags & EXPLICIT_FEEDBACK
        previous_feedback = interactions.item_scratch[event.item, 0]
        if feedback and not (feedback == LOW_RATING and previous_feedback == EXPLICIT_DISLIKE):
            interactions.item_scratch[event.item, 0] = feedback
    for event_index in user_events:
        event = interactions.events[event_index]
        feedback = interactions.item_scratch[event.item, 0]
        flags = event.flags & OWN_FLAGS
        if feedback == EXPLICIT_DISLIKE:
            flags |= DISLIKED
        elif feedback != LOW_RATING and flags & POSITIVE_TYPE:
            flags |= EFFECTIVE_POSITIVE
        if flags != event.flags:
            event.flags = flags
    _clear_item_scratch(interactions, user_events)


@inline
def _compute_effective_weight(interactions: InteractionArrays, item: int, type_index: int) -> float:
    """Return the effective weight of a user's next positive event on `item`.

    `item_scratch[item]` holds the heaviest type so far plus one, and the number of repeats.
    """
    heaviest_type = interactions.item_scratch[item, 0] - 1
    max_weight = interactions.type_weights[heaviest_type] if heaviest_type >= 0 else 0.0
    weight: float = interactions.type_weights[type_index]
    if weight > max_weight:
        interactions.item_scratch[item, 0] = type_index + 1
        return weight - max_weight
    interactions.item_scratch[item, 1] += 1
    repeat_count: int = interactions.item_scratch[item, 1]
    return weight / (1 << repeat_count) if repeat_count <= MAX_WEIGHTED_REPEATS else 0.0
