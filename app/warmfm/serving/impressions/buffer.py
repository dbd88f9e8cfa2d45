"""Buffers a worker's lists, and writes them in batches. A request never waits for a write."""

import asyncio
from collections import deque
from collections.abc import Sequence

import structlog
from prometheus_client import Counter, Gauge
from sqlalchemy import Engine

from warmfm import limits
from warmfm.errors import Unavailable
from warmfm.schemas.impressions import ShownList
from warmfm.serving.refresh_loop import wait_for_event
from warmfm.storage import impressions
from warmfm.storage.connection import begin_transaction

_FLUSH_INTERVAL_SECONDS = 0.4
# Encoding a batch holds the GIL, and writing it holds the lock that other workers need.
_MAX_BATCH_LISTS = 2_000
_MAX_BATCH_IMPRESSIONS = 40_000

_DROPPED_LISTS = Counter(
    "warmfm_impression_lists_dropped", "Served lists that were not logged: the buffer was full"
)
_BUFFERED_LISTS = Gauge(
    "warmfm_impression_lists_buffered", "Served lists not yet stored", multiprocess_mode="livesum"
)

log = structlog.get_logger()


class ImpressionBuffer:
    """Use it on the event loop only."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._unwritten_lists: deque[ShownList] = deque()
        self._impression_count = 0
        self._has_capped_request = False
        # These hold a list until the follower has read it back, so that a cap counts it at once.
        self._written_lists: deque[ShownList] = deque()
        self._lists_by_user: dict[str, list[ShownList]] = {}

    @property
    def written_count(self) -> int:
        """The number of stored lists that `get_user_lists` still returns."""
        return len(self._written_lists)

    def add_list(self, shown_list: ShownList, is_capped: bool = False) -> None:
        """`is_capped` is whether its request had a `frequency_cap`."""
        self._has_capped_request |= is_capped
        impression_count = self._impression_count + len(shown_list.item_ids)
        if (
            len(self._unwritten_lists) + len(self._written_lists) >= limits.MAX_BUFFERED_LISTS
            or impression_count > limits.MAX_BUFFERED_IMPRESSIONS
        ):
            _DROPPED_LISTS.inc()
            return
        self._impression_count = impression_count
        self._unwritten_lists.append(shown_list)
        if shown_list.user_id is not None:
            self._lists_by_user.setdefault(shown_list.user_id, []).append(shown_list)

    def get_user_lists(self, user_id: str) -> Sequence[ShownList]:
        """Return the user's lists that have not been released, oldest first."""
        return self._lists_by_user.get(user_id, ())

    def release_written_lists(self, count: int) -> None:
        """Forget the `count` oldest of the stored lists."""
        counts_by_user: dict[str, int] = {}
        for _ in range(count):
            shown_list = self._written_lists.popleft()
            self._impression_count -= len(shown_list.item_ids)
            if shown_list.user_id is not None:
                counts_by_user[shown_list.user_id] = counts_by_user.get(shown_list.user_id, 0) + 1
        for user_id, list_count in counts_by_user.items():
            if remaining_lists := self._lists_by_user.pop(user_id)[list_count:]:
                self._lists_by_user[user_id] = remaining_lists

    async def flush_until_stopped(self, stop_event: asyncio.Event) -> None:
        """The last flush follows `stop_event`."""
        is_stopped = False
        while not is_stopped:
            is_stopped = await wait_for_event(stop_event, _FLUSH_INTERVAL_SECONDS)
            try:
                await self.flush_lists()
            except Unavailable:  # the replicator logs outages
                pass
            except Exception:
                log.exception("impressions not written")
            _BUFFERED_LISTS.set(len(self._unwritten_lists))
        if self._unwritten_lists:
            log.warning("impressions lost", lists=len(self._unwritten_lists))

    async def flush_lists(self) -> None:
        """Write the lists that are buffered now. After an error, the unwritten ones remain."""
        remaining_count = len(self._unwritten_lists)
        while remaining_count > 0:
            batch = self._select_batch()
            is_capped = self._has_capped_request
            await asyncio.to_thread(self._write_batch, batch, is_capped)
            if is_capped:
                self._has_capped_request = False
            self._written_lists.extend(self._unwritten_lists.popleft() for _ in batch)
            remaining_count -= len(batch)

    def _select_batch(self) -> list[ShownList]:
        batch = []
        impression_count = 0
        for shown_list in self._unwritten_lists:
            batch.append(shown_list)
            impression_count += len(shown_list.item_ids)
            if len(batch) == _MAX_BATCH_LISTS or impression_count >= _MAX_BATCH_IMPRESSIONS:
                break
        return batch

    def _write_batch(self, batch: list[ShownList], is_capped: bool) -> None:
        with begin_transaction(self._engine) as conn:
            impressions.write_lists(conn, batch)
            if is_capped:
                impressions.record_frequency_cap_use(conn)
