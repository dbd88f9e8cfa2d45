"""Defaults of the server, the database or the role that differ from Postgres's own."""

import asyncio
import socket
from datetime import UTC, datetime, timedelta

import pytest
import structlog
from sqlalchemy import text
from structlog.testing import LogCapture
from warmfm.config import Config
from warmfm.errors import InvalidInput
from warmfm.schemas.event_log import pack_names
from warmfm.server.logging_config import redact_exception
from warmfm.serving import replicator
from warmfm.serving.replica import Replica
from warmfm.snapshots.store import SnapshotStore
from warmfm.storage import api_keys, event_log, interactions
from warmfm.storage.backups import create_backup
from warmfm.storage.connection import (
    begin_snapshot,
    begin_transaction,
    create_database_engine,
    get_database_url,
    open_database,
)
from warmfm.storage.database_url import parse_database_url
from warmfm.storage.restores import restore_backup

from tests.integration.storage.queries import (
    list_interactions,
    make_event,
    read_all_batches,
    write_events,
)
from tests.integration.storage.role_defaults import UNUSUAL_SETTINGS, set_role_defaults
from tests.postgres import execute_sql


@pytest.mark.parametrize(
    ("default", "expected"),
    [("off", "on"), ("local", "local"), ("on", "on"), ("remote_apply", "remote_apply")],
)
def test_commits_are_synchronous_and_never_weakened(engine, database_url, default, expected):
    set_role_defaults(database_url, {"synchronous_commit": default})
    with begin_transaction(engine) as conn:
        assert conn.scalar(text("SHOW synchronous_commit")) == expected


def test_an_acknowledged_write_is_flushed_under_asynchronous_commit(engine, database_url):
    set_role_defaults(database_url, {"synchronous_commit": "off"})
    column = "lsn pg_lsn DEFAULT pg_current_wal_insert_lsn()"
    execute_sql(database_url, f"ALTER TABLE interactions ADD {column}")
    for _ in range(20):
        write_events(engine, make_event())
        with begin_snapshot(engine) as conn:
            assert conn.scalar(
                text("SELECT max(lsn) < pg_current_wal_flush_lsn() FROM interactions")
            )


def test_timeouts_of_the_role_do_not_apply(engine, database_url):
    query = "SELECT name FROM pg_settings WHERE name ~ '(statement|transaction.*|^lock)_timeout'"
    names = [name for (name,) in execute_sql(database_url, query)]
    set_role_defaults(database_url, dict.fromkeys(names, "500ms"))
    with begin_snapshot(engine) as reader, begin_transaction(engine) as writer:
        writer.execute(text("SELECT pg_sleep(0.6)"))
        reader.execute(text("SELECT pg_sleep(0.6)"))
        assert reader.scalar(text("SHOW lock_timeout")) == "0"
        assert writer.scalar(text("SHOW lock_timeout")) == "30s"


def test_output_formats_of_the_role_do_not_change_values(empty_url, tmp_path):
    set_role_defaults(empty_url, UNUSUAL_SETTINGS)
    config = Config(database_url=empty_url)
    row = make_event("靴", timestamp="2020-02-03T04:05:06Z", value=0.1234567890123)
    with open_database(config) as engine:
        with begin_transaction(engine) as conn:
            key, secret = api_keys.create_key(conn, "read")
        assert key.created_at.utcoffset() == timedelta(0)
        assert abs(key.created_at - datetime.now(UTC)) < timedelta(hours=1)
        write_events(engine, row, make_event())
        create_backup(config, engine, tmp_path / "backup")
        restore_backup(config, engine, tmp_path / "backup", overwrite=True)
        assert row.items() <= list_interactions(engine)[0].items()
        assert read_all_batches(engine)[-1].interactions.user_ids == pack_names(["靴", "u"])
        with begin_snapshot(engine) as conn:
            assert api_keys.get_scopes_by_digest(conn) == {api_keys.hash_secret(secret): "read"}
            assert b"0.1234567890123" in b"".join(interactions.stream_csv(conn))
            assert conn.scalar(text("SELECT interval '90 minutes'")) == timedelta(minutes=90)


def test_a_multi_host_url_skips_a_host_that_is_down(database_url, tmp_path):
    url = parse_database_url(database_url)
    host = url.query["host"].replace("/", "%2F")
    credentials = ":".join(filter(None, [url.username, url.password]))
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        hosts = (
            f"127.0.0.1:{unlistening_socket.getsockname()[1]},{host}:{url.query.get('port', 5432)}"
        )
        config = Config(database_url=f"postgresql://{credentials}@{hosts}/{url.database}")
        with open_database(config) as engine:
            child_engine = create_database_engine(get_database_url(engine))
            write_events(child_engine, make_event())
            child_engine.dispose()
            assert create_backup(config, engine, tmp_path / "backup").interactions == 1


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgres://me:a%40b@h1:1,h2:2/db", {"host": "h1,h2", "port": "1,2", "password": "a@b"}),
        ("postgresql://h1,h2/db", {"host": "h1,h2", "target_session_attrs": "primary"}),
        ("postgresql://[::1]:1,h2/db", {"host": "::1,h2", "port": "1,"}),
        ("postgresql://h1,h2/db?target_session_attrs=any", {"target_session_attrs": "any"}),
        ("postgresql:///db?host=h1,h2&port=7", {"host": "h1,h2", "port": "7,7"}),
        ("postgresql:///db?host=h1:1&host=h2:2", {"host": "h1,h2", "port": "1,2"}),
        ("postgresql://[::1]/db", {"host": "::1"}),
        ("postgresql+asyncpg://me:a/b?c@h:1/db", {"host": "h", "password": "a/b?c"}),
        ("postgresql://me@server:pw@h/db", {"host": "h", "user": "me@server", "password": "pw"}),
    ],
)
def test_url_forms_reach_the_driver(url, expected):
    engine = create_database_engine(get_database_url(create_database_engine(url)))
    arguments = engine.dialect.create_connect_args(engine.url)[1]
    assert {name: str(arguments[name]) for name in expected} == expected


def test_a_url_with_more_ports_than_hosts_is_rejected():
    with pytest.raises(InvalidInput, match="WARMFM_DATABASE_URL"):
        create_database_engine("postgresql:///db?host=h1,h2&port=1,2,3")


@pytest.mark.parametrize(
    ("condition", "expected_cause"),
    [
        ("query_canceled", "cancelled by the test"),
        ("insufficient_privilege", "InsufficientPrivilege"),
    ],
)
def test_a_failed_load_is_logged_with_its_cause(
    engine, tmp_path, monkeypatch, condition, expected_cause
):
    def raise_database_error(conn):
        statement = f"RAISE {condition} USING MESSAGE = 'cancelled by the test'"
        conn.execute(text(f"DO $$ BEGIN {statement}; END $$"))

    def list_faults():
        return [entry for entry in capture.entries if entry["log_level"] != "info"]

    async def run_until_logged():
        replica = Replica(engine, SnapshotStore(tmp_path, engine.url))
        async with replica.run_background_tasks(), asyncio.timeout(60):
            while not list_faults():
                await asyncio.sleep(0.02)

    monkeypatch.setattr(event_log, "read_all_batches", raise_database_error)
    monkeypatch.setattr(replicator, "warm_up", lambda: None)
    capture = LogCapture()
    logger = structlog.wrap_logger(None, [redact_exception, capture])
    monkeypatch.setattr(replicator, "log", logger)
    asyncio.run(run_until_logged())
    assert expected_cause in list_faults()[0].values()
