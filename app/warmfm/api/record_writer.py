"""Runs writes of records away from the event loop: small ones in a thread, large ones in a process.

A thread that validates and merges thousands of records competes with the event loop for the GIL,
which multiplies the latency of every request for as long as it runs.
"""

import asyncio
import multiprocessing
import signal
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from sqlalchemy import Engine
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from warmfm.api.record_bodies import BodyWriter, WriteResult
from warmfm.errors import Unavailable, WarmfmError
from warmfm.processes import exit_with_parent
from warmfm.storage.connection import create_database_engine, get_database_url

MAX_THREAD_BODY_BYTES = 2**15
IDLE_TIMEOUT_SECONDS = 120.0  # after which the child process exits, and releases its memory


class RecordWriter:
    """The child process starts on demand, and runs one write at a time, as the log's lock would.

    `ProcessPoolExecutor` is unsuitable: it holds the GIL to pickle a body, and never stops an
    idle worker.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._executor = ThreadPoolExecutor(1, "record-writer")  # the only user of `_child`
        self._child: tuple[BaseProcess, Connection] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def write_body(self, write_function: BodyWriter, body: bytes) -> WriteResult:
        """Return `write_function(engine, body)`. The function must be picklable."""
        if len(body) <= MAX_THREAD_BODY_BYTES:
            return await run_in_threadpool(write_function, self._engine, body)
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(
                self._executor, self._write_in_child, write_function, body
            )
        finally:
            if self._idle_timer:
                self._idle_timer.cancel()
            self._idle_timer = loop.call_later(
                IDLE_TIMEOUT_SECONDS, self._executor.submit, self._stop_child
            )

    def _write_in_child(self, write_function: BodyWriter, body: bytes) -> WriteResult:
        pipe = self._connect_to_child()
        try:
            pipe.send(write_function)
            pipe.send_bytes(body)
            result: WriteResult | Exception = pipe.recv()
        except EOFError, OSError:
            self._stop_child()
            raise Unavailable("The process that writes records exited. Try again.") from None
        if isinstance(result, Exception):
            raise result
        return result

    def _connect_to_child(self) -> Connection:
        if self._child and self._child[0].is_alive():
            return self._child[1]
        self._stop_child()
        # Not forked: this process has threads and database connections.
        context = multiprocessing.get_context("spawn")
        pipe, child_pipe = context.Pipe()
        with child_pipe:
            arguments = get_database_url(self._engine), child_pipe
            process = context.Process(target=_serve_writes, args=arguments, daemon=True)
            process.start()
        self._child = process, pipe
        return pipe

    def _stop_child(self) -> None:
        if self._child:
            process, pipe = self._child
            self._child = None
            pipe.close()
            process.join()


@cache
def get_record_writer(engine: Engine) -> RecordWriter:
    return RecordWriter(engine)


def _serve_writes(database_url: str, pipe: Connection) -> None:
    """Run the writes that arrive on `pipe`, until it closes."""
    # A service manager sends SIGTERM to every process, and an accepted write must still finish.
    # Threads inherit the mask, so the signal is delivered only while this one waits for a write.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    exit_with_parent()
    engine = create_database_engine(database_url)
    while True:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        try:
            write_function = pipe.recv()
        except EOFError:
            return engine.dispose()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        pipe.send(_run_write(write_function, engine, pipe.recv_bytes()))


def _run_write(write_function: BodyWriter, engine: Engine, body: bytes) -> WriteResult | Exception:
    try:
        return write_function(engine, body)
    except (WarmfmError, HTTPException) as error:
        return error
    except Exception:  # which may not be picklable
        return RuntimeError(f"the record writer failed:\n{traceback.format_exc()}")
