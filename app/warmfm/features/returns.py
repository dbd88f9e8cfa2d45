"""Finds the interaction types with which users often return to an item, for `hides: "auto"`."""

import numpy as np
from warmfm_kernels.interactions import EFFECTIVE_POSITIVE

from warmfm.dataset.dataset import Dataset

# A later day is measured by the gap, as the time zone is unknown and a visit can span midnight.
_MIN_RETURN_SECONDS = 12 * 3_600
_MIN_RETURN_FRACTION = 0.05  # of the pairs of a user and an item
_MIN_RETURNING_USERS = 10


def find_return_types(dataset: Dataset, ordered_since: float) -> list[str]:
    """Return the names of those types. Events at or before `ordered_since` are ignored.

    A pair of a user and an item is a return if it has two events of the type on different days.
    """
    events = dataset.interactions.events
    is_counted = (events["flags"] & EFFECTIVE_POSITIVE > 0) & (events["time"] > ordered_since)
    names = []
    for name, type_index in dataset.interaction_types.indices.items():
        typed_events = events[is_counted & (events["type"] == type_index)]
        pairs = typed_events["user"].astype(np.int64) << 32 | typed_events["item"]
        order = np.argsort(pairs)
        pairs, starts = np.unique(pairs[order], return_index=True)
        times = typed_events["time"][order]
        spans = np.maximum.reduceat(times, starts) - np.minimum.reduceat(times, starts)
        is_return = spans >= _MIN_RETURN_SECONDS
        user_count = len(np.unique(pairs[is_return] >> 32))
        if user_count >= _MIN_RETURNING_USERS and is_return.mean() >= _MIN_RETURN_FRACTION:
            names.append(name)
    return sorted(names)
