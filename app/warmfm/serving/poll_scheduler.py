"""Schedules a replica's log reads: immediately if a request waits, rarely during a bulk load."""

import asyncio
import time

from warmfm.serving.refresh_loop import wait_for_event

_POLL_INTERVAL_SECONDS = 0.04
_BULK_LOAD_GAP_SECONDS = 0.25  # large writes closer together than this are one bulk load
_IDLE_AFTER_SECONDS = 1.0
_MAX_DEFERRAL_SECONDS = 1.0


class PollScheduler:
    def __init__(self) -> None:
        self.wake_event = asyncio.Event()
        self._bulk_load_deadline = 0.0
        self._idle_start_time = 0.0

    @property
    def is_idle(self) -> bool:
        """Whether no read request arrived recently, so that large batches delay no client."""
        return time.monotonic() > self._idle_start_time

    @property
    def should_defer(self) -> bool:
        """Whether a bulk load is running with no readers, so that replication can wait."""
        return self.is_idle and time.monotonic() < self._bulk_load_deadline

    def record_read(self) -> None:
        self._idle_start_time = time.monotonic() + _IDLE_AFTER_SECONDS

    def record_large_write(self) -> None:
        self._bulk_load_deadline = time.monotonic() + _BULK_LOAD_GAP_SECONDS

    async def wait_for_next_poll(self) -> None:
        deadline = time.monotonic() + _MAX_DEFERRAL_SECONDS
        while True:
            is_woken = await wait_for_event(self.wake_event, _POLL_INTERVAL_SECONDS)
            if is_woken or not self.should_defer or time.monotonic() > deadline:
                return
