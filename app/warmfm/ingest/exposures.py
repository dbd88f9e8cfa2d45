"""Buffers a worker's exposures, so that a recommendation never waits for Postgres."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from itertools import islice

import structlog
from sqlalchemy import Engine

from warmfm import limits
from warmfm.errors import Unavailable
from warmfm.storage import exposures
from warmfm.storage.connection import begin_transaction
from warmfm.storage.exposures import Exposure

FLUSH_INTERVAL_SECONDS = 0.1

_MAX_ROWS_PER_FLUSH = 5_000
_RETRY_SECONDS = 0.5
_SHUTDOWN_TIMEOUT_SECONDS = 2

log = structlog.get_logger()


class ExposureBuffer:
    """Holds each user's first exposure since the last flush. Use it on the event loop only."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._exposures: dict[tuple[int, str], Exposure] = {}
        self._dropped_count = 0
        self._is_open = True

    def record_exposure(
        self,
        experiment_id: int,
        user_id: str,
        variant_index: int,
        authorized_at: float | None = None,
    ) -> None:
        key = experiment_id, user_id
        if key in self._exposures:
            return
        if len(self._exposures) < limits.MAX_BUFFERED_EXPOSURES:
            self._exposures[key] = Exposure(
                experiment_id, user_id, variant_index, time.time(), authorized_at
            )
        else:
            self._dropped_count += 1

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        """Flush periodically inside the context, and on exit until the buffer is empty."""
        # A dedicated thread, so that slow calls in the shared pool cannot delay a flush.
        executor = ThreadPoolExecutor(1, "exposures")
        flush_task = asyncio.create_task(self._run_flush_loop(executor))
        try:
            yield
        finally:
            self._is_open = False
            with suppress(TimeoutError):
                await asyncio.wait_for(flush_task, _SHUTDOWN_TIMEOUT_SECONDS)
            executor.shutdown(wait=False)

    async def _run_flush_loop(self, executor: ThreadPoolExecutor) -> None:
        while self._is_open or self._exposures:
            await asyncio.sleep(FLUSH_INTERVAL_SECONDS)
            try:
                await self._flush_buffer(executor)
            except Exception as error:
                if not isinstance(error, Unavailable):  # the replicator logs an outage
                    log.exception("exposure flush failed")
                await asyncio.sleep(_RETRY_SECONDS)

    async def _flush_buffer(self, executor: ThreadPoolExecutor) -> None:
        """Rows leave the buffer only after their commit. Writing one twice has no effect."""
        while rows := list(islice(self._exposures.values(), _MAX_ROWS_PER_FLUSH)):
            await asyncio.wrap_future(executor.submit(write_exposures, self._engine, rows))
            for row in rows:
                del self._exposures[row.experiment_id, row.user_id]
            if self._dropped_count:
                log.warning("exposure buffer was full", dropped=self._dropped_count)
                self._dropped_count = 0
            if len(rows) < _MAX_ROWS_PER_FLUSH:
                return


def write_exposures(engine: Engine, rows: list[Exposure]) -> None:
    with begin_transaction(engine) as conn:
        user_ids = exposures.record_exposures(conn, rows)
    if user_ids:  # a second transaction, because the log's lock must be taken first
        with begin_transaction(engine) as conn:
            exposures.reconcile_overrides(conn, user_ids)
