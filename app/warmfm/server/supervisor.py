"""Child processes that are restarted after a crash, and that exit with their parent."""

import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import structlog

from warmfm.processes import exit_with_parent

SHUTDOWN_TIMEOUT_SECONDS = 20
_ORPHAN_EXIT_TIMEOUT_SECONDS = 3
_BACKOFF_RESET_SECONDS = 30
_MAX_BACKOFF_SECONDS = 10.0

log = structlog.get_logger()


class SupervisedProcess:
    def __init__(self, name: str, target: Callable[[], None]) -> None:
        """`target` must be picklable, and must return promptly after a SIGTERM."""
        self.name = name
        self._target = target
        self._process: BaseProcess | None = None
        self._backoff_seconds = 0.0
        self._start_time = 0.0  # of the running process, or else of the next one

    def ensure_running(self, on_exit: Callable[[int], None]) -> None:
        """Start the process, or restart it with exponential backoff, without blocking.

        `on_exit` is called with the pid of a process that has exited.
        """
        if self._process and self._process.pid and not self._process.is_alive():
            log.error("child died", child=self.name, exit_code=self._process.exitcode)
            on_exit(self._process.pid)
            self._process = None
            if time.monotonic() - self._start_time > _BACKOFF_RESET_SECONDS:
                self._backoff_seconds = 0.0
            self._start_time = time.monotonic() + self._backoff_seconds
            self._backoff_seconds = min(2 * self._backoff_seconds + 0.5, _MAX_BACKOFF_SECONDS)
        if self._process is None and time.monotonic() >= self._start_time:
            self._start_process()

    def _start_process(self) -> None:
        self._process = start_child_process(self.name, self._target)
        self._start_time = time.monotonic()

    def request_stop(self) -> None:
        if self._process:
            self._process.terminate()

    def join_or_kill(self, deadline: float) -> None:
        if self._process:
            self._process.join(max(0, deadline - time.monotonic()))
            self._process.kill()
            self._process.join()


def start_child_process(name: str, target: Callable[[], None]) -> BaseProcess:
    # Not forked: the parent has threads and database connections.
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_run_child, args=(target,), name=name)
    process.start()
    log.info("child started", child=name, pid=process.pid)
    return process


def stop_processes(
    processes: list[SupervisedProcess], timeout_seconds: float = SHUTDOWN_TIMEOUT_SECONDS
) -> None:
    for process in processes:
        process.request_stop()
    deadline = time.monotonic() + timeout_seconds
    for process in processes:
        process.join_or_kill(deadline)


def _run_child(target: Callable[[], None]) -> None:
    exit_with_parent(_ORPHAN_EXIT_TIMEOUT_SECONDS)
    try:
        target()
    except Exception:
        log.exception("child failed")
        raise SystemExit(1) from None
