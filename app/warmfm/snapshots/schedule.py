"""When to build a snapshot. It imports no Numba, since it runs in the supervisor."""

from typing import NamedTuple

from warmfm.snapshots.header import SnapshotHeader
from warmfm.snapshots.paths import ERASURE_TIMEOUT_SECONDS, MIN_LOG_POSITIONS
from warmfm.storage.models import ModelVersion

# Each write makes a few shared pages private in every worker, until the next snapshot.
_LARGE_CHANGE_POSITIONS = 10_000
_COOLDOWN_FACTOR = 9  # multiplies the last build's duration, so building takes a tenth of the time
_STARTUP_DELAY_SECONDS = 10  # a starting worker builds a missing file at normal priority
_MIN_RETRY_SECONDS = 30
_MAX_RETRY_SECONDS = 600


class _BuildDelay(NamedTuple):
    """A build starts once writes have paused for `idle_seconds`, or after `max_seconds`."""

    idle_seconds: float
    max_seconds: float
    min_interval_seconds: float  # since the end of the last build


_LARGE_CHANGE_DELAY = _BuildDelay(idle_seconds=4, max_seconds=60, min_interval_seconds=0)
_SMALL_CHANGE_DELAY = _BuildDelay(idle_seconds=15, max_seconds=600, min_interval_seconds=120)


class DatabaseState(NamedTuple):
    head_position: int
    model: ModelVersion | None
    settings_hash: str


class BuildSchedule:
    """All times are in seconds of one monotonic clock."""

    def __init__(self, now: float) -> None:
        self._database_state: DatabaseState | None = None
        self._header: SnapshotHeader | None = None
        self._last_change_time = now
        self._delay: _BuildDelay | None = None
        self._due_since = now
        self._build_end_time = -float("inf")
        self._build_seconds = 0.0
        self._retry_seconds = 0.0
        self._earliest_build_time = now + _STARTUP_DELAY_SECONDS

    def should_build(
        self, now: float, state: DatabaseState, header: SnapshotHeader | None, has_deletion: bool
    ) -> bool:
        """`has_deletion` means that the file holds data that was since erased or purged."""
        if state != self._database_state:
            self._database_state = state
            self._last_change_time = now
        delay = _select_delay(state, header, has_deletion)
        if delay != self._delay or header != self._header:
            self._delay = delay
            self._header = header
            self._due_since = now
        if delay is None or now < self._earliest_build_time:
            return False
        cooldown_seconds = max(_COOLDOWN_FACTOR * self._build_seconds, delay.min_interval_seconds)
        if has_deletion:  # or the file would be deleted, and the next build would take longer still
            cooldown_seconds = min(cooldown_seconds, ERASURE_TIMEOUT_SECONDS / 2)
        return now >= self._build_end_time + cooldown_seconds and (
            now - self._last_change_time >= delay.idle_seconds
            or now - self._due_since >= delay.max_seconds
        )

    def record_build(self, end_time: float, build_seconds: float) -> None:
        """Record a build by any process. Of two records of one build, the later one counts."""
        if end_time > self._build_end_time:
            self._build_end_time = end_time
            self._build_seconds = build_seconds

    def record_result(self, now: float, is_success: bool) -> None:
        """Back off exponentially after a failure, which also limits the log to a line for each."""
        backoff_seconds = min(max(2 * self._retry_seconds, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
        self._retry_seconds = 0 if is_success else backoff_seconds
        self._earliest_build_time = now + self._retry_seconds


def _select_delay(
    state: DatabaseState, header: SnapshotHeader | None, has_deletion: bool
) -> _BuildDelay | None:
    """Return None if no build is needed."""
    if state.head_position < MIN_LOG_POSITIONS:
        return None
    if header is None or has_deletion:
        return _LARGE_CHANGE_DELAY
    lag = state.head_position - header.cursor.position
    if state.model and header.model and state.model.id == header.model.id:
        lag = max(lag, state.model.cursor - header.model.cursor)
    elif state.model != header.model:
        return _LARGE_CHANGE_DELAY
    if lag >= _LARGE_CHANGE_POSITIONS or state.settings_hash != header.settings_hash:
        return _LARGE_CHANGE_DELAY
    is_exact = state.head_position == header.compacted_position and state.model == header.model
    return None if is_exact else _SMALL_CHANGE_DELAY
