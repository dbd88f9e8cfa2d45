import asyncio

import pytest
from psycopg import DataError
from sqlalchemy import text
from warmfm import limits
from warmfm.errors import InvalidInput, Overloaded, Unavailable
from warmfm.ingest.group_commit import GroupCommitter
from warmfm.ingest.interactions import write_batches
from warmfm.storage import event_log
from warmfm.storage.connection import begin_snapshot, begin_transaction

from tests.integration.storage.queries import list_interactions, make_event


def write_concurrently(engine, *batches):
    async def write_all_batches():
        committer = GroupCommitter(engine, write_batches)
        async with committer.run_in_background():
            return await asyncio.gather(
                *map(committer.write_batch, batches), return_exceptions=True
            )

    return asyncio.run(write_all_batches())


def test_queued_writes_share_commit_and_get_separate_results(engine):
    idempotent_event = make_event(event_id="e")
    results = write_concurrently(
        engine,
        [idempotent_event, make_event()],
        [],
        [idempotent_event],
        [idempotent_event, make_event()],
    )
    assert results == [(2, 0, 2), (0, 0, 2), (0, 1, 2), (1, 1, 5)]
    with begin_snapshot(engine) as conn:
        assert conn.scalar(text("SELECT count(DISTINCT xmin::text) FROM interactions")) == 1


@pytest.mark.parametrize(
    ("invalid_event", "error"),
    [(make_event(type="refund"), InvalidInput), (make_event("past\0validation"), DataError)],
)
def test_invalid_write_does_not_fail_its_commit_group(engine, invalid_event, error):
    first, rejected, last = write_concurrently(
        engine, [make_event("a")], [make_event("b"), invalid_event], [make_event("c")]
    )
    assert first.accepted_count == last.accepted_count == 1
    assert isinstance(rejected, error)
    assert [row["user_id"] for row in list_interactions(engine)] == ["a", "c"]


def test_full_queue_rejects_writes(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUEUED_RECORDS", 2)
    *_, last = write_concurrently(engine, [make_event()], [make_event()], [make_event()])
    assert isinstance(last, Overloaded)
    assert len(list_interactions(engine)) == 2


def test_shutdown_commits_queued_writes_including_cancelled_ones(engine):
    async def stop_early():
        committer = GroupCommitter(engine, write_batches)
        async with committer.run_in_background():
            writes = [asyncio.create_task(committer.write_batch([make_event()])) for _ in range(5)]
            await asyncio.sleep(0)
            writes[0].cancel()
        with pytest.raises(Unavailable):
            await committer.write_batch([make_event()])
        return await asyncio.gather(*writes[1:])

    assert [result.position for result in asyncio.run(stop_early())] == [2, 3, 4, 5]


def test_writes_time_out_on_blocked_database_and_then_resume(engine):
    async def write_while_blocked():
        committer = GroupCommitter(engine, write_batches, commit_timeout_seconds=0.1)
        async with committer.run_in_background():
            with begin_transaction(engine) as conn:
                event_log.lock_log(conn)
                for _ in range(2):
                    with pytest.raises(Unavailable):
                        await committer.write_batch([make_event("stuck", event_id="e")])
            for _ in range(1_200):
                try:
                    return await committer.write_batch([make_event("stuck", event_id="e")])
                except Unavailable:
                    await asyncio.sleep(0.05)
        return None

    assert asyncio.run(write_while_blocked()) == (0, 1, 1)
