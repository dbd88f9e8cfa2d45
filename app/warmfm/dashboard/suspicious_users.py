"""Distinguishes probable crawlers and shared ids from very active customers."""

import asyncio

import numpy as np
from warmfm_kernels.interactions import EXPLICIT_FEEDBACK
from warmfm_kernels.jit import Array

from warmfm.dataset.dataset import Dataset

_SHARED_ID_LOG_FRACTION = 0.2
_MIN_EXPLICIT_WEIGHT = 3  # the default of `like`; views and clicks weigh less
_MAX_AUTOMATED_INTERVAL_SECONDS = 60
_MAX_SAMPLE_SIZE = 20_000


async def select_suspicious_users(dataset: Dataset, user_indices: Array) -> Array:
    """Return those of `user_indices`, int32 [n], that do not behave like one customer."""
    events = dataset.interactions.events
    sample = events[:: len(events) // _MAX_SAMPLE_SIZE + 1]
    log_has_explicit_feedback = _has_explicit_feedback(dataset, sample)
    suspicious_users = []
    for user_index in user_indices.tolist():
        if _is_suspicious(dataset, user_index, log_has_explicit_feedback):
            suspicious_users.append(user_index)
        await asyncio.sleep(0)
    return np.array(suspicious_users, np.int32)


def _is_suspicious(dataset: Dataset, user_index: int, log_has_explicit_feedback: bool) -> bool:
    interactions = dataset.interactions
    event_count = interactions.arrays.segments["length"][user_index]
    if event_count >= _SHARED_ID_LOG_FRACTION * len(interactions):
        return True
    event_indices, _ = interactions.get_user_events(np.array([user_index]))
    events = interactions.events[event_indices[-_MAX_SAMPLE_SIZE:]]
    if _has_explicit_feedback(dataset, events):
        return False
    # Orders imported without a type are views, so in such a log only the rate is evidence.
    return log_has_explicit_feedback or _has_automated_rate(events["time"])


def _has_explicit_feedback(dataset: Dataset, events: Array) -> bool:
    has_high_weight = dataset.interaction_types.weights[events["type"]] >= _MIN_EXPLICIT_WEIGHT
    return bool(has_high_weight.any() or (events["flags"] & EXPLICIT_FEEDBACK).any())


def _has_automated_rate(times: Array) -> bool:
    """`times` is float64 [n]. Equal times count once, because an order's lines share one."""
    intervals = np.diff(np.unique(times[np.isfinite(times)]))
    return len(intervals) > 0 and bool(np.median(intervals) < _MAX_AUTOMATED_INTERVAL_SECONDS)
