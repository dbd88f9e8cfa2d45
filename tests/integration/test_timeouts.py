"""The documented delays, checked by the timers that are set instead of by a clock."""

import asyncio
import threading

import pytest
from warmfm.api.auth import ApiKeyCache
from warmfm.errors import Unavailable
from warmfm.ingest.group_commit import GroupCommitter
from warmfm.serving import refresh_loop
from warmfm.storage import api_keys
from warmfm.storage.connection import begin_transaction


def test_revoked_key_is_refused_after_one_wait_of_a_second(engine, monkeypatch):
    with begin_transaction(engine) as conn:
        _, secret = api_keys.create_key(conn, "read")
    key_cache = ApiKeyCache(engine, "admin-key")
    timeouts, resume_signals = asyncio.Queue(), asyncio.Queue()

    async def wait_for_test(event, timeout_seconds):
        if asyncio.current_task().get_name() == "refresh":
            timeouts.put_nowait(timeout_seconds)
            await resume_signals.get()

    async def revoke_between_refreshes():
        task = asyncio.create_task(key_cache.refresh_periodically(), name="refresh")
        assert await timeouts.get() <= 1
        with begin_transaction(engine) as conn:
            api_keys.revoke_key(conn, secret)
        assert await key_cache.get_scope(secret) == "read"
        resume_signals.put_nowait(None)
        await timeouts.get()
        assert await key_cache.get_scope(secret) is None
        task.cancel()

    monkeypatch.setattr(refresh_loop, "wait_for_event", wait_for_test)
    asyncio.run(asyncio.wait_for(revoke_between_refreshes(), 60))


def test_blocked_commit_is_answered_by_a_timer_of_ten_seconds(monkeypatch):
    release_event = threading.Event()
    delays = []

    def write_when_released(engine, batches):
        release_event.wait(60)
        return [None] * len(batches)

    async def write_while_blocked():
        loop = asyncio.get_running_loop()

        def call_without_delay(delay_seconds, *arguments):
            delays.append(delay_seconds)
            return loop.call_soon(*arguments)

        monkeypatch.setattr(loop, "call_later", call_without_delay)
        committer = GroupCommitter(None, write_when_released)
        async with committer.run_in_background():
            with pytest.raises(Unavailable, match="timed out"):
                await committer.write_batch(["record"])
            release_event.set()
        monkeypatch.undo()

    asyncio.run(write_while_blocked())
    assert delays == [10]
