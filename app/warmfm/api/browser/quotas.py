"""How many interactions and impressions the browser tokens of one user may add."""

import math
import time

from fastapi import HTTPException

from warmfm import limits
from warmfm.api.browser.rate_limiter import RateLimiter
from warmfm.dataset.browser_events import list_browser_times
from warmfm.dataset.dataset import Dataset
from warmfm.schemas.timestamps import SECONDS_PER_DAY


class TokenQuotas:
    """Each method raises a 429 if the user's remaining quota is too small."""

    def __init__(self) -> None:
        self._event_limiter = RateLimiter(
            "interactions", limits.TOKEN_EVENTS_PER_SECOND, limits.TOKEN_EVENT_BURST
        )
        self._impression_limiter = RateLimiter(
            "items of lists", limits.TOKEN_IMPRESSIONS_PER_SECOND, limits.TOKEN_IMPRESSION_BURST
        )

    def consume_events(self, dataset: Dataset, user_id: str, event_count: int) -> None:
        _check_daily_quota(dataset, user_id, event_count)
        self._event_limiter.consume_quota(user_id, event_count)

    def consume_impressions(self, user_id: str, item_count: int) -> None:
        """Otherwise one user's lists could displace all others from the newest that are kept."""
        self._impression_limiter.consume_quota(user_id, item_count)


def _check_daily_quota(dataset: Dataset, user_id: str, event_count: int) -> None:
    """The count comes from the log, so all workers share it and it survives a restart."""
    if (user_index := dataset.users.ids.find_index(user_id)) < 0:
        return
    times = list_browser_times(dataset.interactions, user_index)
    excess_count = len(times) + event_count - limits.MAX_DAILY_TOKEN_EVENTS
    if excess_count <= 0:
        return
    if (wait_seconds := times[excess_count - 1] + SECONDS_PER_DAY - time.time()) > 0:
        raise HTTPException(
            429,
            f"a user's browser tokens may post {limits.MAX_DAILY_TOKEN_EVENTS} interactions in "
            "24 hours",
            {"Retry-After": str(math.ceil(wait_seconds))},
        )
