"""Serves the requests that have a scenario: applies earlier impressions, and logs the new list."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import structlog
from sqlalchemy import Engine
from warmfm_kernels.frequency_cap import select_unclicked_items
from warmfm_kernels.jit import Array

from warmfm.dataset.arrays import NO_INDICES
from warmfm.dataset.dataset import Dataset
from warmfm.errors import Unavailable
from warmfm.recommender.pagination import PaginationCursor
from warmfm.recommender.pipeline import ItemAdjustments, Recommender
from warmfm.schemas.impressions import ShownList, create_recommendation_id
from warmfm.schemas.requests import FrequencyCap, RecommendationRequest
from warmfm.schemas.timestamps import SECONDS_PER_DAY
from warmfm.serving.impressions.buffer import ImpressionBuffer
from warmfm.serving.impressions.follower import ImpressionFollower
from warmfm.serving.impressions.penalties import PENALIZED_STRATEGIES

_POLL_INTERVAL_SECONDS = 0.4

log = structlog.get_logger()


class ImpressionTracker:
    def __init__(self, engine: Engine) -> None:
        self.buffer = ImpressionBuffer(engine)
        self._follower = ImpressionFollower(engine)

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        """On exit, write the buffered lists."""
        stop_event = asyncio.Event()
        flush_task = asyncio.create_task(self.buffer.flush_until_stopped(stop_event))
        follow_task = asyncio.create_task(self._follow_periodically())
        try:
            yield
        finally:
            follow_task.cancel()
            stop_event.set()
            await flush_task

    def recommend_items(
        self,
        recommender: Recommender,
        request: RecommendationRequest,
        scenario: str,
        experiment_id: int | None = None,
        variant: str | None = None,
        authorized_at: float | None = None,
    ) -> dict[str, Any]:
        """As `Recommender.recommend_items`, with a `recommendation_id`."""
        dataset = recommender.dataset
        adjustments = []
        if request.frequency_cap and request.user_id is not None:
            capped_items = self._find_capped_items(dataset, request.user_id, request.frequency_cap)
            if len(capped_items):
                adjustments.append(ItemAdjustments(capped_items))
        penalties = None
        if request.strategy in PENALIZED_STRATEGIES:
            penalties = self._follower.penalties.get(scenario)
        if penalties:
            adjustments.append(penalties.get_adjustments(dataset.items.ids))
        response = recommender.recommend_items(request, adjustments)
        if penalties and request.explain:
            penalties.explain_entries(response["items"])
        shown_at = time.time_ns() // 1_000 / 1e6  # in whole microseconds, as Postgres stores it
        shown_list = ShownList(
            create_recommendation_id(shown_at, request.user_id),
            shown_at,
            scenario,
            request.user_id,
            [entry["id"] for entry in response["items"]],
            PaginationCursor(dataset.items.ids, request.cursor).served_count + 1,
            experiment_id,
            variant,
            authorized_at,
        )
        self.buffer.add_list(shown_list, request.frequency_cap is not None)
        response["recommendation_id"] = shown_list.id
        return response

    async def follow_to_head(self) -> None:
        written_count = self.buffer.written_count
        try:
            await self._follower.follow_to_head()
        except Unavailable:  # the replicator logs outages
            return  # caps still need the lists that were written and not read back
        except Exception:
            log.exception("impressions not read")
        self.buffer.release_written_lists(written_count)

    async def _follow_periodically(self) -> NoReturn:
        while True:
            await self.follow_to_head()
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _find_capped_items(self, dataset: Dataset, user_id: str, cap: FrequencyCap) -> Array:
        """Return the indices of the items shown `cap.impressions` times since their last click."""
        days = min(cap.days, dataset.settings.impressions.retention_days)
        item_ids, first_times = self._follower.shown_items.find_frequent_items(
            user_id,
            cap.impressions,
            time.time() - days * SECONDS_PER_DAY,
            self.buffer.get_user_lists(user_id),
        )
        if not item_ids:
            return NO_INDICES
        # The dataset has a click at once, also across a merge, whereas the rollup lags.
        return select_unclicked_items(
            dataset.interactions.arrays,
            dataset.users.ids.find_index(user_id),
            dataset.items.ids.find_indices(item_ids),
            first_times,
        )
