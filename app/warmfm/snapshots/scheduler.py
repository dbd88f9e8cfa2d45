"""The supervisor's threads that start snapshot builds and enforce the erasure deadline."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import structlog
from sqlalchemy import Engine

from warmfm.errors import Unavailable
from warmfm.snapshots.header import InvalidSnapshotError, SnapshotHeader, hash_settings
from warmfm.snapshots.paths import ERASURE_TIMEOUT_SECONDS, SnapshotPaths, read_header
from warmfm.snapshots.schedule import BuildSchedule, DatabaseState
from warmfm.storage import event_log, models, settings
from warmfm.storage.connection import begin_snapshot

_POLL_INTERVAL_SECONDS = 1.0
_SHUTDOWN_CHECK_TIMEOUT_SECONDS = 5

log = structlog.get_logger()


class SnapshotScheduler:
    """Any number of them may share a data directory."""

    def __init__(
        self, engine: Engine, paths: SnapshotPaths, start_builder: Callable[[], BaseProcess]
    ) -> None:
        self._engine = engine
        self._paths = paths
        self._start_builder = start_builder
        self._schedule = BuildSchedule(time.monotonic())
        self._builder: BaseProcess | None = None
        self._builder_start_time = 0.0
        self._recorded_header: SnapshotHeader | None = None
        # By file: the last Unix time up to which it is known to hold no deleted data.
        self._verified_times = dict.fromkeys((paths.partial_path, paths.path), time.time())
        self._is_verified_at_shutdown = False
        self._logged_error_types: set[type[Exception]] = set()
        self._stop_event = threading.Event()

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Exit after the processes that accept writes: no deleted data then remains on disk."""
        # A query can block for any length of time, so the deadline has a thread of its own.
        poll_thread = threading.Thread(target=self._poll_until_stopped, daemon=True)
        deadline_thread = threading.Thread(
            target=self._repeat_until_stopped, args=[self.delete_expired_files], daemon=True
        )
        poll_thread.start()
        deadline_thread.start()
        try:
            yield
        finally:
            self._stop_event.set()
            deadline_thread.join()
            poll_thread.join(_SHUTDOWN_CHECK_TIMEOUT_SECONDS)
            if not self._is_verified_at_shutdown:
                self._kill_builder()
                with suppress(OSError):
                    self._delete_file(self._paths.partial_path, "shutdown")
                    self._delete_file(self._paths.path, "possibly holds deleted data at shutdown")

    def poll(self) -> None:
        """Check the files against the database, and start a build if one is due."""
        self._collect_builder()
        self._paths.delete_orphaned_partial_file()
        self._verify_file(self._paths.partial_path)
        header, has_deletion = self._verify_file(self._paths.path)
        self._paths.record_heartbeat()
        with begin_snapshot(self._engine) as conn:
            state = DatabaseState(
                event_log.get_head_position(conn),
                models.get_active_model(conn),
                hash_settings(settings.read_settings(conn)),
            )
        now = time.monotonic()
        if header and header != self._recorded_header:
            self._recorded_header = header
            age_seconds = max(time.time() - header.created_at, 0)
            self._schedule.record_build(now - age_seconds, header.build_seconds)
        if self._schedule.should_build(now, state, header, has_deletion) and not self._builder:
            self._start_build()

    def delete_expired_files(self) -> None:
        """Enforce the deadline. While the database is unreachable, any erasure may have run."""
        for path, verified_time in self._verified_times.items():
            if time.time() - verified_time >= ERASURE_TIMEOUT_SECONDS:
                self._delete_file(path, "erasure deadline")
        self._paths.delete_abandoned_files(ERASURE_TIMEOUT_SECONDS)

    def _verify_file(self, path: Path) -> tuple[SnapshotHeader | None, bool]:
        """Return the header unless the file is missing or deleted, and if it holds deleted data."""
        now = time.time()
        try:
            header = read_header(path)
        except (InvalidSnapshotError, OSError) as error:
            header = None
            if path != self._paths.partial_path:  # whose header may not be written yet
                self._delete_file(path, str(error))
        deletion_age = None
        if header:
            with begin_snapshot(self._engine) as conn:
                is_valid = event_log.is_cursor_valid(conn, header.cursor)
                deletion_age = event_log.get_deletion_age(conn, header.compacted_position)
            if not is_valid or (deletion_age or 0) >= ERASURE_TIMEOUT_SECONDS:
                # The file may have been replaced during the queries.
                if read_header(path) == header:
                    self._delete_file(path, "erasure deadline" if is_valid else "invalid cursor")
                header = deletion_age = None
        self._verified_times[path] = now - (deletion_age or 0)
        return header, deletion_age is not None

    def _delete_file(self, path: Path, reason: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
            log.info("snapshot deleted", file=str(path), reason=reason)

    def _start_build(self) -> None:
        try:
            if not self._paths.is_build_running():
                self._builder = self._start_builder()
                self._builder_start_time = time.monotonic()
        except OSError as error:
            directory = str(self._paths.directory)
            log.warning("snapshot not written", directory=directory, reason=str(error))
            self._schedule.record_result(time.monotonic(), is_success=False)

    def _collect_builder(self) -> None:
        if self._builder and (exit_code := self._builder.exitcode) is not None:
            self._builder = None
            now = time.monotonic()
            self._schedule.record_build(now, now - self._builder_start_time)
            self._schedule.record_result(now, is_success=exit_code == 0)
            if exit_code < 0:  # otherwise it has logged the cause itself
                log.warning("snapshot builder died", exit_code=exit_code)

    def _kill_builder(self) -> None:
        if builder := self._builder:
            builder.kill()
            builder.join()

    def _poll_until_stopped(self) -> None:
        self._repeat_until_stopped(self.poll)
        self._kill_builder()
        with suppress(Unavailable, InvalidSnapshotError, OSError):
            self._paths.delete_orphaned_partial_file()
            paths = self._verified_times
            self._is_verified_at_shutdown = not any(self._verify_file(path)[1] for path in paths)

    def _repeat_until_stopped(self, task: Callable[[], None]) -> None:
        while not self._stop_event.is_set():
            try:
                task()
            except Unavailable:
                pass  # the workers and the trainer log outages
            except Exception as error:
                if type(error) not in self._logged_error_types:
                    self._logged_error_types.add(type(error))
                    log.exception("snapshot scheduler failed")
            self._stop_event.wait(_POLL_INTERVAL_SECONDS)
