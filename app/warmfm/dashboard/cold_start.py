"""Compares cold items' fraction of list slots with their fraction of recent interactions.

A cold item has no interaction of a type with a non-zero weight. Stored-only types, such as
impressions, do not count, because the lists themselves cause them.
"""

import asyncio
from typing import NamedTuple

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.dashboard.throttling import iterate_chunks
from warmfm.dataset.dataset import Dataset
from warmfm.recommender.pipeline import Recommender
from warmfm.schemas.requests import RecommendationRequest

MAX_SAMPLED_USERS = 200
_LIST_LENGTH = 10
_RECENT_FRACTION = 0.1
_MAX_CUTOFF_SAMPLE_SIZE = 10_000
_EVENT_CHUNK_SIZE = 32_768
# The margin prevents a warning for a few slots when the interaction fraction is near 0.
_WARNING_FACTOR = 2
_WARNING_MARGIN = 0.05


class ColdStartReport(NamedTuple):
    user_count: int
    slot_count: int
    cold_slot_count: int
    interaction_count: int
    cold_interaction_count: int  # recent interactions that were their item's first

    @property
    def slot_fraction(self) -> float:
        return self.cold_slot_count / max(self.slot_count, 1)

    @property
    def interaction_fraction(self) -> float:
        return self.cold_interaction_count / max(self.interaction_count, 1)

    @property
    def is_excessive(self) -> bool:
        return self.slot_fraction > _WARNING_FACTOR * self.interaction_fraction + _WARNING_MARGIN


class _RecentActivity(NamedTuple):
    interaction_count: int
    cold_interaction_count: int
    user_indices: Array  # int64 [n]: the users with a recent interaction
    is_cold: Array  # bool [items]


async def measure_cold_start(recommender: Recommender) -> ColdStartReport:
    """Rank default lists for a sample of recent users, yielding to the event loop after each."""
    dataset = recommender.dataset
    activity = await _scan_recent_activity(dataset)
    sample_size = min(len(activity.user_indices), MAX_SAMPLED_USERS)
    user_indices = np.random.default_rng(0).choice(
        activity.user_indices, sample_size, replace=False
    )
    item_ids: list[str] = []
    for user_index in user_indices:
        user_id = dataset.users.ids.names[user_index]
        request = RecommendationRequest.model_construct(user_id=user_id, n=_LIST_LENGTH)
        item_ids += [entry["id"] for entry in recommender.recommend_items(request)["items"]]
        await asyncio.sleep(0)
    item_indices = dataset.items.ids.find_known_indices(item_ids)
    return ColdStartReport(
        user_count=sample_size,
        slot_count=len(item_indices),
        cold_slot_count=int(activity.is_cold.take(item_indices, mode="clip").sum()),
        interaction_count=activity.interaction_count,
        cold_interaction_count=activity.cold_interaction_count,
    )


async def _scan_recent_activity(dataset: Dataset) -> _RecentActivity:
    cutoff_time, cutoff_index = _estimate_cutoff(dataset.interactions.events)
    # The extra last entry stands for items that are created while this check runs.
    has_earlier = np.zeros(len(dataset.items) + 1, bool)
    has_recent = np.zeros_like(has_earlier)
    is_recent_user = np.zeros(len(dataset.users), bool)
    interaction_count = 0
    async for indices in iterate_chunks(len(dataset.interactions.events), _EVENT_CHUNK_SIZE):
        events = dataset.interactions.events[indices[0] : indices[-1] + 1]
        times = events["time"]
        is_counted = events["flags"] != 0  # 0 for erased events and stored-only types
        is_after_cutoff = np.where(
            times == cutoff_time, indices >= cutoff_index, times > cutoff_time
        )
        is_recent = is_counted & is_after_cutoff
        has_earlier[events["item"][is_counted & ~is_after_cutoff]] = True
        has_recent[events["item"][is_recent]] = True
        is_recent_user[events["user"][is_recent]] = True
        interaction_count += int(is_recent.sum())
    return _RecentActivity(
        interaction_count,
        int((has_recent & ~has_earlier).sum()),
        np.flatnonzero(is_recent_user),
        ~(has_earlier | has_recent),
    )


def _estimate_cutoff(events: Array) -> tuple[float, int]:
    """Return the time and log index at which the newest `_RECENT_FRACTION` of `events` starts.

    The index breaks ties, so a log without timestamps is cut by order of arrival.
    """
    indices = np.arange(0, len(events), len(events) // _MAX_CUTOFF_SAMPLE_SIZE + 1)
    indices = indices[events["flags"][indices] != 0]
    if not len(indices):
        return -np.inf, 0
    order = np.argsort(events["time"][indices], kind="stable")
    index = indices[order[int(len(order) * (1 - _RECENT_FRACTION))]]
    return float(events["time"][index]), int(index)
