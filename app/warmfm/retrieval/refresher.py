"""Spreads the refresh of derived arrays over slices that can run between requests."""

import time
from collections.abc import Callable

import numpy as np
from warmfm_kernels.jit import Array

_SLICE_SECONDS = 0.001
_MIN_SLICE_SIZE = 64
_MAX_SLICE_SIZE = 4_096


class IncrementalRefresher:
    """Passes successive slices of indices to a function, round robin.

    Attributes:
        has_completed_pass: whether it has refreshed every index at least once.
    """

    def __init__(self) -> None:
        self.index_count = 0
        self.has_completed_pass = False
        self._next_index = 0
        self._stale_count = 0
        self._slice_size = _MIN_SLICE_SIZE

    def mark_all_stale(self, index_count: int) -> None:
        """Mark [0, index_count) as stale. The refresh keeps its position, so no index starves."""
        self.index_count = index_count
        self._stale_count = index_count

    def refresh_next_slice(self, refresh: Callable[[Array], None]) -> bool:
        """Call `refresh` with int32 indices. Return whether any index is still stale."""
        if not self._stale_count:
            return False
        start_time = time.thread_time()
        self._refresh_indices(refresh, self._slice_size)
        # The cost of an index depends on its number of tokens.
        factor = 1.25 if time.thread_time() - start_time < _SLICE_SECONDS else 0.8
        self._slice_size = min(
            max(int(self._slice_size * factor), _MIN_SLICE_SIZE), _MAX_SLICE_SIZE
        )
        return self._stale_count > 0

    def refresh_in_bulk(self, refresh: Callable[[Array], None], max_count: int) -> None:
        """Refresh about `max_count` stale indices at most, in the largest slices."""
        for _ in range(0, max_count, _MAX_SLICE_SIZE):
            if not self._stale_count:
                return
            self._refresh_indices(refresh, _MAX_SLICE_SIZE)

    def _refresh_indices(self, refresh: Callable[[Array], None], count: int) -> None:
        stop = min(self._next_index + min(count, self._stale_count), self.index_count)
        refresh(np.arange(self._next_index, stop, dtype=np.int32))
        self._stale_count -= stop - self._next_index
        self._next_index = stop % self.index_count
        self.has_completed_pass |= stop == self.index_count
