"""An API process's access to its replica, with read-your-writes consistency.

Every access to the `ReplicaState` runs on the event loop, so it needs no locks.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from sqlalchemy import Engine

from warmfm.dataset.dataset import Dataset
from warmfm.errors import InvalidInput, Unavailable
from warmfm.search.text_models import text_model_cache
from warmfm.serving.replica_state import ReplicaState
from warmfm.serving.replicator import Replicator
from warmfm.serving.warmup import COMPILATION_HINT
from warmfm.snapshots.store import SnapshotStore

CATCH_UP_TIMEOUT_SECONDS = 5.0
_TICK_SECONDS = 0.1
_MAX_SMALL_WRITE_ROWS = 100
_EMPTY_SIZES = {"users": 0, "items": 0, "interactions": 0}
# how long a loading thread may hold the GIL while a request waits
_GIL_SWITCH_INTERVAL_SECONDS = 0.0002


class Replica:
    def __init__(self, engine: Engine, store: SnapshotStore) -> None:
        self._replicator = Replicator(engine, store)
        self._pending_position = 0  # of an acknowledged write that the next read must wait for

    @property
    def is_ready(self) -> bool:
        return self._replicator.state is not None

    @asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
        tasks = [
            asyncio.create_task(self._replicator.run_forever()),
            asyncio.create_task(self._notify_periodically()),
            asyncio.create_task(text_model_cache.load_in_background(self._get_dataset)),
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    def get_status(self) -> dict[str, Any]:
        replica_state = self._replicator.state
        model = replica_state.model if replica_state else None
        head_position = replica_state.head_position if replica_state else 0
        sizes = replica_state.dataset.sizes if replica_state else _EMPTY_SIZES
        return sizes | {
            "replication": self._replicator.status,
            "log_position": max(self._pending_position, head_position),
            "trained_position": model.cursor if model else 0,
            "model": model.id if model else 0,
            "provisional": not (model and model.id),
            "hides": replica_state.recommender.get_hiding_by_type() if replica_state else {},
            "live_hit_rate": self._replicator.hit_rate.get_summary(),
        }

    async def register_write(self, position: int, row_count: int) -> None:
        """Provide read-your-writes consistency for the write at `position`.

        The write waits for replication here, so that reads do not. Only a large write to a process
        without recent reads returns immediately, and the next read waits instead.
        """
        replicator = self._replicator
        replicator.record_commit()
        if row_count > _MAX_SMALL_WRITE_ROWS and replicator.poll_scheduler.is_idle:
            replicator.poll_scheduler.record_large_write()
        elif await self._wait_for_position(position):
            return
        self._pending_position = max(self._pending_position, position)

    async def get_state(self, after: int | None = None) -> ReplicaState:
        """Return the state once it has reached position `after`. Use it before the next `await`."""
        replicator = self._replicator
        if not replicator.state:
            raise Unavailable(f"The service is still loading. {COMPILATION_HINT}")
        replicator.poll_scheduler.record_read()
        if self._pending_position:
            await self._wait_for_pending_write()
        if after:
            next_poll_number = replicator.started_poll_count + 1
            if not await self._wait_for_position(after):
                if self._is_past_log_end(after, next_poll_number):
                    raise InvalidInput(
                        f"after: the log ends at position {replicator.state.head_position}"
                    )
                raise Unavailable(f"This replica has not yet reached position {after}.")
        return replicator.state

    def _get_dataset(self) -> Dataset | None:
        return self._replicator.state.dataset if self._replicator.state else None

    async def _wait_for_pending_write(self) -> None:
        """A replica that cannot follow the log goes on serving what it has."""
        position = self._pending_position
        next_poll_number = self._replicator.started_poll_count + 1
        is_reached = await self._wait_for_position(position)
        if is_reached or self._is_past_log_end(position, next_poll_number):
            if self._pending_position == position:
                self._pending_position = 0
        elif self._replicator.status == "following":
            raise Unavailable(f"This replica is still applying the write at position {position}.")

    async def _wait_for_position(self, position: int) -> bool:
        """Return True at `position`, or False on a timeout or once it proves unreachable."""
        if self._has_reached(position):
            return True
        replicator = self._replicator
        replicator.poll_scheduler.wake_event.set()
        start_time = time.monotonic()
        next_poll_number = replicator.started_poll_count + 1
        while not self._has_reached(position):
            # During a long rebuild, only the requests near its start wait.
            wait_start_time = min(start_time, replicator.invalid_since or start_time)
            if (
                not replicator.state
                or not replicator.expects_connection
                or time.monotonic() - wait_start_time > CATCH_UP_TIMEOUT_SECONDS
                or self._is_past_log_end(position, next_poll_number)
            ):
                return False
            await replicator.progress_event.wait()
        return True

    def _has_reached(self, position: int) -> bool:
        """An invalid state never qualifies: its positions may predate a restore of the log."""
        replica_state = self._replicator.state
        return (
            replica_state is not None
            and not self._replicator.invalid_since
            and replica_state.cursor.position >= position
        )

    def _is_past_log_end(self, position: int, min_poll_number: int) -> bool:
        """Return whether poll `min_poll_number` or a later one saw the head below `position`."""
        replica_state = self._replicator.state
        return (
            replica_state is not None
            and self._replicator.completed_poll_count >= min_poll_number
            and replica_state.head_position < position
        )

    async def _notify_periodically(self) -> None:
        """One timer serves all waiters, because a timer for each costs more than its write."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._replicator.notify_waiters()
