"""Keeps an in-memory copy of a small table up to date by polling Postgres."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

import structlog

from warmfm.errors import Unavailable

_REFRESH_TIMEOUT_SECONDS = 2.0


class RefreshLoop:
    """Calls `refresh` every `interval_seconds`, and on demand at most every `min_interval_seconds`.

    A failed refresh leaves the cached copy in use.
    """

    def __init__(
        self,
        name: str,
        refresh: Callable[[], Awaitable[None]],
        interval_seconds: float,
        min_interval_seconds: float,
    ) -> None:
        self._name = name
        self._refresh = refresh
        self._interval_seconds = interval_seconds
        self._min_interval_seconds = min_interval_seconds
        self._wake_event = asyncio.Event()
        self._next_refresh_event = asyncio.Event()
        self.is_loaded = False

    async def wait_for_refresh(self) -> None:
        """Return when a refresh that starts after this call has ended, or after a timeout."""
        self._wake_event.set()
        await wait_for_event(self._next_refresh_event, _REFRESH_TIMEOUT_SECONDS)

    async def run_forever(self) -> NoReturn:
        while True:
            refresh_event = self._next_refresh_event
            self._next_refresh_event = asyncio.Event()
            self._wake_event.clear()
            try:
                await self._refresh()
                self.is_loaded = True
            except Unavailable:
                pass
            except Exception:  # if this task ended, the copy would stay stale
                structlog.get_logger().exception(f"{self._name} refresh failed")
            refresh_event.set()
            await asyncio.sleep(self._min_interval_seconds)
            await wait_for_event(self._wake_event, self._interval_seconds)


async def wait_for_event(event: asyncio.Event, timeout_seconds: float) -> bool:
    """Return whether `event` is set, after at most `timeout_seconds`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            await event.wait()
    return event.is_set()
