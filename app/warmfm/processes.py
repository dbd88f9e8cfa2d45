"""Sizes of worker pools, and child processes that exit with their parent."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from typing import Any

from threadpoolctl import threadpool_limits

_MAX_CPU_COUNT = 8

_task_function: Callable[[Any], Any]


@cache
def get_cpu_count() -> int:
    """Return the size for thread and process pools, within CPU affinity and the cgroup quota.

    The standard library ignores cgroups. DuckDB's default thread count follows the v1 or v2 quota
    of this process's own cgroup, in a container or a systemd unit, but ignores affinity.
    """
    import duckdb  # API workers import this module, and do not need DuckDB

    with duckdb.connect() as connection:
        [(cgroup_cpu_count,)] = connection.execute("SELECT current_setting('threads')").fetchall()
    return min(os.process_cpu_count() or 1, int(cgroup_cpu_count), _MAX_CPU_COUNT)


def exit_with_parent(grace_seconds: float = 0) -> None:
    """Make this child process exit when its parent does.

    With `grace_seconds`, it first receives SIGTERM and has that long to shut down. It ignores
    SIGINT, which Ctrl-C sends to the whole process group, so the parent controls the shutdown.
    """

    def wait_for_parent_exit() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            if grace_seconds:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(grace_seconds)
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def run_in_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """An executor's threads would delay the exit of the process."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


def map_in_threads[T](
    function: Callable[[Any], T], tasks: Sequence[Any], thread_count: int
) -> Iterator[T]:
    """Like `map`, for a function that releases the GIL."""
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, tasks)


def map_in_forks[T](function: Callable[[Any], T], tasks: Sequence[Any]) -> Iterator[T]:
    """Like `map`, in forked processes that share this process's memory.

    The first task runs in this process, so that the forks inherit what it loads or compiles.
    """
    yield function(tasks[0])
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(get_cpu_count(), context, _initialize_worker, (function,)) as pool:
        yield from pool.map(_run_task, tasks[1:])


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _task_function
    _task_function = function
    exit_with_parent()
    threadpool_limits(1)


def _run_task(task: Any) -> Any:
    return _task_function(task)


def release_free_memory() -> None:
    """Return freed heap memory to the system. glibc keeps hundreds of MB after a large load."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
