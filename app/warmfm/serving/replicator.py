"""The tasks that keep an API process's `ReplicaState` current.

Threads only read the database, and prepare a newer snapshot while the current state serves.
"""

import asyncio
import gc
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import structlog
from sqlalchemy import Engine

from warmfm.errors import Unavailable
from warmfm.processes import release_free_memory, run_in_daemon_thread
from warmfm.schemas.responses import ReplicationStatus
from warmfm.serving.online_metrics import HitRateMonitor
from warmfm.serving.poll_scheduler import PollScheduler
from warmfm.serving.refresh_loop import wait_for_event
from warmfm.serving.replica_state import FetchedModel, ReplicaState, ReplicaUpdate
from warmfm.serving.warmup import COMPILATION_HINT, warm_up
from warmfm.snapshots.store import SnapshotStore
from warmfm.storage.event_log import CursorInvalidError

_RETRY_SECONDS = 0.5
_FAILED_LOAD_RETRY_SECONDS = 5.0
_TICK_SECONDS = 0.1
_OUTAGE_LOG_SECONDS = 60
_MAX_SLICE_SECONDS = 0.0005  # of uninterrupted work, before requests get a turn
_RELEASE_DELAY_SECONDS = 1.0
# These multiply the duration of the work that precedes the pause.
_REFRESH_COOLDOWN_FACTOR = 7  # while interactions arrive
_RECOUNT_COOLDOWN_FACTOR = 20

log = structlog.get_logger()


class Replicator:
    """Follows the log, switches models and adopts newer snapshots.

    Attributes:
        invalid_since: set while `state` serves requests but must be rebuilt to follow the log.
        expects_connection: false from a failed poll until a poll or a write succeeds.
        progress_event: set, and then replaced, after each poll.
    """

    def __init__(self, engine: Engine, store: SnapshotStore) -> None:
        self._engine = engine
        self._store = store
        self.state: ReplicaState | None = None
        self.status: ReplicationStatus = "loading"
        self.invalid_since: float | None = None
        self.expects_connection = True
        self.hit_rate = HitRateMonitor()
        self.poll_scheduler = PollScheduler()
        self.progress_event = asyncio.Event()
        self.started_poll_count = 0
        self.completed_poll_count = 0
        # dedicated, so that many concurrent writes cannot starve it
        self._read_executor = ThreadPoolExecutor(1)
        self._state_future: Future[ReplicaState | None] | None = None
        self._model_task: asyncio.Task[FetchedModel | None] | None = None
        self._next_load_time = 0.0
        self._examined_snapshot_version: Hashable | None = None
        self._commit_event = asyncio.Event()
        self._refresh_event = asyncio.Event()
        self._recount_event = asyncio.Event()
        self._last_interaction_time = 0.0  # when interactions were last applied
        self._outage_logged_at: dict[str, float] = {}  # by error message

    async def run_forever(self) -> None:
        await asyncio.gather(
            self._replicate_log(), self._refresh_stale_vectors(), self._recount_popularity()
        )

    def record_commit(self) -> None:
        """A commit proves that the database is back, so the next poll need not wait."""
        self.expects_connection = True
        self._commit_event.set()

    def notify_waiters(self) -> None:
        self.progress_event.set()
        self.progress_event = asyncio.Event()

    async def _replicate_log(self) -> None:
        while True:
            self.poll_scheduler.wake_event.clear()
            self._commit_event.clear()
            has_more = False
            try:
                has_more = await self._poll_log()
                self.expects_connection = True
            except Exception as error:
                self._log_outage(error)
                self._set_status("disconnected" if self.state else "loading")
                self.expects_connection = has_more = self._commit_event.is_set()
            self.notify_waiters()
            if not self.expects_connection:
                await wait_for_event(self._commit_event, _RETRY_SECONDS)
            elif not has_more:
                await self.poll_scheduler.wait_for_next_poll()

    async def _poll_log(self) -> bool:
        """Fetch and apply one update. Return whether more are pending."""
        if self._state_future and self._state_future.done():
            await self._adopt_loaded_state(self._state_future)
        state = self.state
        if not state or self.invalid_since:
            self._set_status("rebuilding" if state else "loading")
            self._start_state_load(self._open_state)
            return False
        if self._model_task and self._model_task.done():
            self._finish_model_switch(state, self._model_task)
        self.started_poll_count += 1
        try:
            update = await self._fetch_update(state)
        except CursorInvalidError:
            self.invalid_since = time.monotonic()
            return True
        self._set_status("following")
        await self._apply_update(state, update)
        self.completed_poll_count = self.started_poll_count
        if update.is_model_outdated:
            self._start_model_switch(state)
        elif self._store.get_version() not in (None, self._examined_snapshot_version):
            self._start_state_load(self._open_newer_snapshot)
        return not update.is_caught_up

    async def _fetch_update(self, state: ReplicaState) -> ReplicaUpdate:
        return await asyncio.wrap_future(
            self._read_executor.submit(state.fetch_update, self.poll_scheduler.is_idle)
        )

    async def _apply_update(self, state: ReplicaState, update: ReplicaUpdate) -> None:
        has_changes = update.batch.cursor != state.cursor or update.deltas
        try:
            if update.batch.interactions:
                self._last_interaction_time = time.monotonic()
                self.hit_rate.record_sample(state.recommender, update.batch.interactions)
            await self._run_slices(state.apply_update(update, self.poll_scheduler.is_idle))
        except Exception:
            self._invalidate_state()
        if has_changes:
            self._schedule_refresh()

    async def _run_slices(self, slices: Iterator[None]) -> None:
        """While requests arrive, they get at least half of the time."""
        start_time = time.monotonic()
        for _ in slices:
            if (elapsed_seconds := time.monotonic() - start_time) > _MAX_SLICE_SECONDS:
                await asyncio.sleep(0 if self.poll_scheduler.is_idle else elapsed_seconds)
                start_time = time.monotonic()

    def _start_model_switch(self, state: ReplicaState) -> None:
        if not self._model_task and time.monotonic() >= self._next_load_time:
            self._model_task = asyncio.create_task(self._load_active_model(state))

    async def _load_active_model(self, state: ReplicaState) -> FetchedModel | None:
        state.begin_model_switch()
        fetched_model = await asyncio.wrap_future(run_in_daemon_thread(state.fetch_active_model))
        if fetched_model:
            while state.cursor.position < fetched_model.head_position:
                await self.progress_event.wait()
            await self._run_slices(state.load_model(fetched_model))
            self.poll_scheduler.wake_event.set()
        return fetched_model

    def _finish_model_switch(
        self, state: ReplicaState, task: asyncio.Task[FetchedModel | None]
    ) -> None:
        self._model_task = None
        if error := task.exception():
            self._handle_load_failure(error)
        elif fetched_model := task.result():
            _release_in_thread(state.recommender)
            state.activate_model(fetched_model)
            self._schedule_refresh()
            log.info("model loaded", model=fetched_model.version.id)
        state.end_model_switch()

    def _start_state_load(self, load: Callable[[], ReplicaState | None]) -> None:
        if not self._state_future and time.monotonic() >= self._next_load_time:
            self._state_future = run_in_daemon_thread(load)

    def _open_state(self) -> ReplicaState:
        if not self.state:
            log.info("loading kernels", hint=COMPILATION_HINT)
            warm_up()
            # A full collection of the imported modules' objects would stall requests for 100 ms.
            gc.collect()
            gc.freeze()
        return ReplicaState.load(self._engine, self._store)

    def _open_newer_snapshot(self) -> ReplicaState | None:
        """Its pages are shared and compact, unlike those that this process has changed."""
        version = self._store.get_version()
        with suppress(CursorInvalidError):
            if snapshot := self._store.load():
                return ReplicaState(self._engine, snapshot)
        self._examined_snapshot_version = version
        return None

    async def _adopt_loaded_state(self, future: Future[ReplicaState | None]) -> None:
        """The new state first catches up with the old one, or a write would briefly disappear."""
        self._state_future = None
        if error := future.exception():
            self._handle_load_failure(error)
            return
        if not (state := future.result()):
            return
        try:
            while self.state and _is_behind(state, self.state):
                update = await self._fetch_update(state)
                await self._run_slices(state.apply_update(update))
                if update.is_model_outdated and not self.invalid_since:
                    return
                if update.is_caught_up:
                    break
        except CursorInvalidError:
            return
        if self._model_task:
            self._model_task.cancel()
            self._model_task = None
        _release_in_thread(self.state)
        log.info(
            "snapshot adopted" if self.state and not self.invalid_since else "replica loaded",
            model=state.model.id if state.model else 0,
            log_position=state.cursor.position,
            snapshot_position=state.snapshot_position,
        )
        if not self.state:
            log.info("ready")
        self.state = state
        self.invalid_since = None
        self._examined_snapshot_version = state.snapshot_version
        self._set_status("following")
        self._schedule_refresh()

    def _handle_load_failure(self, error: BaseException) -> None:
        """The current state is untouched, so it goes on following the log."""
        self._log_outage(error)
        is_transient = isinstance(error, Unavailable)
        delay_seconds = _RETRY_SECONDS if is_transient else _FAILED_LOAD_RETRY_SECONDS
        self._next_load_time = time.monotonic() + delay_seconds

    def _invalidate_state(self) -> None:
        """It may be partly updated, so nothing more is applied to it."""
        log.exception("replica failed")
        self.invalid_since = self.invalid_since or time.monotonic()

    def _set_status(self, status: ReplicationStatus) -> None:
        if status != self.status and self.status != "loading":
            if status == "following":
                log.info("replica follows the log again")
            else:
                log.warning("replica cannot follow the log", replication=status)
        self.status = status

    def _log_outage(self, error: BaseException) -> None:
        """Retries are frequent, so each reason is logged once per `_OUTAGE_LOG_SECONDS`."""
        reason = str(error)
        now = time.monotonic()
        if now - self._outage_logged_at.get(reason, -math.inf) < _OUTAGE_LOG_SECONDS:
            return
        self._outage_logged_at[reason] = now
        if isinstance(error, Unavailable):
            cause = " ".join(getattr(error, "__notes__", ()))
            log.warning("replica cannot read the database", reason=reason, cause=cause)
        else:
            log.error("replica read failed", exc_info=error)

    def _schedule_refresh(self) -> None:
        self._refresh_event.set()
        self._recount_event.set()

    def _run_state_slice(self, run_slice: Callable[[ReplicaState], bool]) -> tuple[bool, float]:
        """Return whether more slices remain, and the duration of this one in seconds."""
        start_time = time.monotonic()
        has_more = False
        try:
            has_more = self.state is not None and run_slice(self.state)
        except Exception:
            self._invalidate_state()
        return has_more, time.monotonic() - start_time

    async def _refresh_stale_vectors(self) -> None:
        while await self._refresh_event.wait():
            while self.poll_scheduler.should_defer:
                await asyncio.sleep(_TICK_SECONDS)
            has_more, seconds = self._run_state_slice(
                lambda state: state.recommender.refresh_next_slice()
            )
            if not has_more:
                self._refresh_event.clear()
            # Each write restarts the refresh, so it runs more slowly while writes arrive.
            is_receiving_writes = time.monotonic() < self._last_interaction_time + _TICK_SECONDS
            await asyncio.sleep((_REFRESH_COOLDOWN_FACTOR if is_receiving_writes else 1) * seconds)

    async def _recount_popularity(self) -> None:
        """A recount reads the whole log, so one serves all the erasures since the last."""
        while await self._recount_event.wait():
            self._recount_event.clear()
            has_more = True
            total_seconds = 0.0
            while has_more:
                has_more, seconds = self._run_state_slice(
                    lambda state: state.recommender.recount_next_slice()
                )
                total_seconds += seconds
                await asyncio.sleep(seconds)
            self._refresh_event.set()
            await asyncio.sleep(_RECOUNT_COOLDOWN_FACTOR * total_seconds)


def _is_behind(state: ReplicaState, other: ReplicaState) -> bool:
    return state.cursor.position < other.cursor.position or state.model != other.model


def _release_in_thread(replaced: object) -> None:
    """Drop a last reference off the event loop, since unmapping a large state is slow."""
    references = [replaced]

    def release_memory() -> None:
        references.clear()
        release_free_memory()

    timer = threading.Timer(_RELEASE_DELAY_SECONDS, release_memory)
    timer.daemon = True
    timer.start()
