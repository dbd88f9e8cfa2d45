"""Large bodies of records are written by a child process."""

import asyncio
import os

import orjson
import pytest
from starlette.exceptions import HTTPException
from warmfm.api import record_bodies, record_writer
from warmfm.api.serialization import MAX_JSON_VALUES
from warmfm.errors import InvalidInput, NotFound, Unavailable
from warmfm.storage.connection import begin_snapshot
from warmfm.storage.records import find_records

PADDING = b" " * record_writer.MAX_THREAD_BODY_BYTES


def get_process_id(engine, body):
    return os.getpid()


def exit_process(engine, body):
    os._exit(1)


def raise_unpicklable_error(engine, body):
    raise KeyError(lambda: None)


def is_running(process_id):
    try:
        os.kill(process_id, 0)
    except ProcessLookupError:
        return False
    return True


def test_child_writes_reports_errors_restarts_and_exits_when_idle(engine, monkeypatch):
    write_body = record_writer.RecordWriter(engine).write_body

    async def run_writes():
        assert await write_body(get_process_id, PADDING) == os.getpid()
        child_id = await write_body(get_process_id, PADDING + b" ")
        assert child_id != os.getpid()
        bodies = [PADDING + orjson.dumps([{"id": f"{n}a"}, {"id": f"{n}b"}]) for n in range(2)]
        results = await asyncio.gather(*(write_body(record_bodies.add_items, b) for b in bodies))
        assert results == [(2, 2), (2, 4)]
        for write_function, body, error_type, message in [
            (record_bodies.add_items, b'[{"id": "c"}, {}]', InvalidInput, "record 1: id"),
            (record_bodies.patch_items, b'[{"id": "c"}]', NotFound, "no such item"),
            (record_bodies.add_users, b"[," * MAX_JSON_VALUES, HTTPException, "413"),
            (raise_unpicklable_error, b" ", RuntimeError, "KeyError"),
        ]:
            with pytest.raises(error_type, match=message):
                await write_body(write_function, PADDING + body)
        assert await write_body(get_process_id, PADDING + b" ") == child_id
        with pytest.raises(Unavailable):
            await write_body(exit_process, PADDING + b" ")
        monkeypatch.setattr(record_writer, "IDLE_TIMEOUT_SECONDS", 0)
        child_id = await write_body(get_process_id, PADDING + b" ")
        while is_running(child_id):
            await asyncio.sleep(0.02)

    asyncio.run(asyncio.wait_for(run_writes(), 120))
    with begin_snapshot(engine) as conn:
        assert set(find_records(conn, "item", ["0a", "1b", "c"])) == {"0a", "1b"}
