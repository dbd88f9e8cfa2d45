"""The sessions of an `EventSequence`."""

import numpy as np

from warmfm_kernels.jit import Array, kernel

MAX_SESSION_GAP_SECONDS = 1_800.0  # a longer gap between a user's events starts a new session


@kernel(allocates=False)
def find_last_session(times: Array, newest_log_time: float) -> tuple[int, float]:
    """Return the index in `times` (float64 [n]) at which the last session starts, and the time now.

    That time is the newest in the log or in `times`, so that replicas agree on it. A request's
    `history` counts as happening then. Unordered events belong to no session.
    """
    now = newest_log_time
    for index in range(len(times) - 1, -1, -1):
        if times[index] < np.inf:
            now = max(now, times[index])
            break
    start = len(times)
    while start and times[start - 1] > -np.inf:
        if start < len(times):
            gap = min(times[start], now) - min(times[start - 1], now)
            if gap > MAX_SESSION_GAP_SECONDS:
                break
        start -= 1
    return start, now
