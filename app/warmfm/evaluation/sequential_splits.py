"""Splits that hold out what each user did next: one item, or one order.

A test event has weight 1, since the effective weight of a frequent repeat is 0.
"""

import numpy as np
from warmfm_kernels.interactions import EFFECTIVE_POSITIVE
from warmfm_kernels.jit import Array

from warmfm.dataset.dataset import Dataset
from warmfm.training import splits
from warmfm.training.splits import TrainTestSplit

# The log in memory has no order ids, and the lines of one order can differ in their timestamps.
_MAX_ORDER_SECONDS = 600


def split_by_last_item(dataset: Dataset) -> TrainTestSplit:
    """Hold out the last positive of each user who has several (leave-one-out).

    The user's later events, such as dislikes, are in neither part.
    """
    events = dataset.interactions.events
    event_indices, _ = dataset.interactions.get_user_events(np.arange(len(dataset.users)))
    users = events["user"][event_indices]
    positive_ranks = np.flatnonzero(events["flags"][event_indices] & EFFECTIVE_POSITIVE)
    _, first_indices, counts = np.unique(
        users[positive_ranks], return_index=True, return_counts=True
    )
    test_ranks = positive_ranks[(first_indices + counts - 1)[counts > 1]]
    stop_ranks = np.full(len(dataset.users), len(event_indices))
    stop_ranks[users[test_ranks]] = test_ranks
    train_indices = np.sort(event_indices[np.arange(len(users)) < stop_ranks[users]])
    test_events = events[event_indices[test_ranks]]
    test_events["weight"] = 1
    cold_item_mask = np.zeros(len(dataset.items), bool)
    return TrainTestSplit(events[train_indices], test_events, cold_item_mask, is_time_ordered=False)


def split_by_next_order(dataset: Dataset) -> TrainTestSplit:
    """Split by time, and keep the first held-out order of each user who has an earlier one."""
    split = splits.split_by_time(dataset, splits.TIME_HOLDOUT_FRACTION)
    earlier_lines = select_order_lines(dataset, split.train_events)
    lines = select_order_lines(dataset, split.test_events)
    lines = lines[np.isin(lines["user"], earlier_lines["user"])]
    order_times = np.full(len(dataset.users), np.inf)
    np.minimum.at(order_times, lines["user"], lines["time"])
    test_events = lines[lines["time"] <= order_times[lines["user"]] + _MAX_ORDER_SECONDS]
    test_events["weight"] = 1
    return split._replace(test_events=test_events)


def select_order_lines(dataset: Dataset, events: Array) -> Array:
    """Return the purchases among `events`, or their positives if `dataset` has no purchase."""
    positives = events[events["flags"] & EFFECTIVE_POSITIVE > 0]
    purchase_type = dataset.purchase_type
    if (dataset.interactions.events["type"] == purchase_type).any():
        return np.asarray(positives[positives["type"] == purchase_type])
    return np.asarray(positives)
