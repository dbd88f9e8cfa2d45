"""A user's newest positive events in order, with their repeats, times and type weights."""

from typing import NamedTuple

import numpy as np

from warmfm_kernels.interactions import EFFECTIVE_POSITIVE, InteractionArrays
from warmfm_kernels.jit import Array, kernel

# Signals divide by a type's weight, which can be 0 while a change of the settings is being applied.
MIN_TYPE_WEIGHT = 1e-3


class EventSequence(NamedTuple):
    """Positive events, oldest first. An item occurs once for each event on it.

    Attributes:
        item_indices: int32 [n].
        type_weights: float32 [n], the weight of each event's type; 1 for a request's `history`.
        times: float64 [n], non-decreasing Unix seconds. The lines of one order have equal times.
            -inf where the timestamps give no order, and inf for a request's `history`.
    """

    item_indices: Array
    type_weights: Array
    times: Array


@kernel
def read_event_sequence(
    interactions: InteractionArrays,
    user: int,
    session_items: Array,
    ordered_since: float,
    max_length: int,
) -> tuple[Array, Array, Array]:
    """Return the fields of the `EventSequence` of a user's `max_length` newest positive events.

    Args:
        user: a user index, or -1 for no stored events.
        session_items: int32 [n], oldest first, treated as newer than the stored events.
        ordered_since: an event at or before this time gets the time -inf.
    """
    start = interactions.segments[user].start if user >= 0 else 0
    length = interactions.segments[user].length if user >= 0 else 0
    capacity = min(max_length, length + len(session_items))
    item_indices = np.empty(capacity, np.int32)
    type_weights = np.empty(capacity, np.float32)
    times = np.empty(capacity, np.float64)
    first = capacity
    for item in session_items[::-1][:capacity]:
        first -= 1
        item_indices[first] = item
        type_weights[first] = 1
        times[first] = np.inf
    for offset in range(start + length - 1, start - 1, -1):
        if not first:
            break
        event = interactions.events[interactions.user_event_indices[offset]]
        if event.flags & EFFECTIVE_POSITIVE:
            first -= 1
            item_indices[first] = event.item
            type_weights[first] = max(interactions.type_weights[event.type], MIN_TYPE_WEIGHT)
            times[first] = event.time if event.time > ordered_since else -np.inf
    return item_indices[first:], type_weights[first:], times[first:]
