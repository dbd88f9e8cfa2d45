"""Finds the events that browser tokens posted, whose influence on other users is limited."""

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.dataset.interactions import InteractionStore
from warmfm.schemas.event_log import BROWSER_ORDER_KEY
from warmfm.schemas.timestamps import SECONDS_PER_DAY


def get_browser_mask(interactions: InteractionStore, event_indices: Array) -> Array:
    """Return whether a browser token posted each of `event_indices`, bool [n]."""
    return np.asarray(interactions.events["order_key"][event_indices] == BROWSER_ORDER_KEY)


def list_browser_times(interactions: InteractionStore, user_index: int) -> Array:
    """Return the Unix times of a user's browser events, float64 [n], ascending."""
    event_indices, _ = interactions.get_user_events(np.array([user_index]))
    event_indices = event_indices[get_browser_mask(interactions, event_indices)]
    return np.asarray(interactions.events["time"][event_indices])


def limit_daily_browser_events(
    interactions: InteractionStore, event_indices: Array, max_count: int
) -> Array:
    """Return `event_indices` without the browser events that are over their user's daily limit.

    An event is over it if `max_count` weighted browser events precede it within 24 hours.
    """
    events = interactions.events
    is_browser_event = get_browser_mask(interactions, event_indices)
    if not is_browser_event.any():
        return event_indices
    user_indices = np.unique(events["user"][event_indices[is_browser_event]])
    history, _ = interactions.get_user_events(user_indices[user_indices >= 0])
    history = history[get_browser_mask(interactions, history) & (events["weight"][history] > 0)]
    users, times = events["user"][history], events["time"][history]
    is_excess = (users[max_count:] == users[:-max_count]) & (
        times[max_count:] < times[:-max_count] + SECONDS_PER_DAY
    )
    return np.asarray(event_indices[~np.isin(event_indices, history[max_count:][is_excess])])
