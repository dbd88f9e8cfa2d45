"""Keeps long computations from delaying the API requests that share the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.serving.replica_state import ReplicaState

_THROTTLE_THRESHOLD_SECONDS = 0.1
_COOLDOWN_FACTOR = 50  # multiplies the duration of a slow computation


async def iterate_chunks(count: int, chunk_size: int) -> AsyncIterator[Array]:
    """Yield the indices below `count` as int32 chunks, yielding to the event loop after each.

    The replica's state can change between chunks, so keep no views of its arrays.
    """
    for start in range(0, count, chunk_size):
        yield np.arange(start, min(start + chunk_size, count), dtype=np.int32)
        await asyncio.sleep(0)


class _CacheEntry[T](NamedTuple):
    value: T
    version: object
    expires_at: float


class ThrottledCache[T]:
    """Recomputes a value when the replica state changes. A slow computation has a cooldown."""

    def __init__(self, compute: Callable[[ReplicaState], Awaitable[T]]) -> None:
        self._compute = compute
        self._lock = asyncio.Lock()
        self._entries: WeakKeyDictionary[ReplicaState, _CacheEntry[T]] = WeakKeyDictionary()

    async def get_value(self, replica_state: ReplicaState) -> T:
        async with self._lock:
            entry = self._entries.get(replica_state)
            version = (replica_state.cursor, replica_state.model)
            start_time = time.monotonic()
            if entry and (entry.version == version or start_time < entry.expires_at):
                return entry.value
            value = await self._compute(replica_state)
            elapsed_seconds = time.monotonic() - start_time
            cooldown_seconds = (
                _COOLDOWN_FACTOR * elapsed_seconds
                if elapsed_seconds > _THROTTLE_THRESHOLD_SECONDS
                else 0
            )
            self._entries[replica_state] = _CacheEntry(
                value, version, start_time + cooldown_seconds
            )
            return value
