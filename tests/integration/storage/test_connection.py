import socket
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text
from warmfm.config import Config
from warmfm.errors import Conflict, InvalidInput, Unavailable
from warmfm.storage import event_log, schema
from warmfm.storage.connection import (
    begin_snapshot,
    begin_transaction,
    create_database_engine,
    open_database,
)


def open_and_close(url):
    with open_database(Config(database_url=url)):
        pass


def test_migrations_match_schema(engine):
    options = {"version_table": schema.VERSION_TABLE, "compare_server_default": True}
    with begin_transaction(engine) as conn:
        context = MigrationContext.configure(conn, opts=options)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []


def test_several_processes_can_start_on_one_empty_database(postgres):
    url = postgres.create_database(migrated=False).replace("postgresql://", "postgres://")
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        list(pool.map(open_and_close, [url] * 3))
    with open_database(Config(database_url=url)) as engine, begin_snapshot(engine) as conn:
        assert event_log.get_head_position(conn) == 0


def test_newer_schema_version_is_rejected(engine, database_url):
    with begin_transaction(engine) as conn:
        conn.execute(text("UPDATE warmfm_version SET version_num = '9999'"))
    with pytest.raises(Conflict, match="newer warmfm"):
        open_and_close(database_url)


def test_database_with_foreign_tables_is_rejected(postgres):
    url = postgres.create_database(migrated=False)
    engine = create_database_engine(url)
    with begin_transaction(engine) as conn:
        conn.execute(text("CREATE TABLE users (name text)"))
    engine.dispose()
    with pytest.raises(Conflict, match=r"users .* a database of its own"):
        open_and_close(url)


@pytest.mark.parametrize(
    "url",
    [
        "postgres://me:hunter2@127.0.0.1:{port}/db",
        "postgres://me:x@hunter2@127.0.0.1:{port}/db",
        "postgres://me:hunter2/db",
        "mysql://me:hunter2@127.0.0.1:{port}/db",
        "hunter2",
    ],
)
def test_invalid_url_error_omits_password(url):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises((InvalidInput, Unavailable)) as error_info:
            open_and_close(url.format(port=unlistening_socket.getsockname()[1]))
    assert "hunter2" not in str(error_info.value)


def test_a_lost_connection_is_unavailable_and_then_replaced(engine):
    with pytest.raises(Unavailable), begin_transaction(engine) as conn:
        conn.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))
    with begin_snapshot(engine) as conn:
        assert event_log.get_head_position(conn) == 0


def test_full_disk_raises_unavailable(engine):
    with pytest.raises(Unavailable, match="disk is full"), begin_transaction(engine) as conn:
        conn.execute(text("DO $$ BEGIN RAISE disk_full; END $$"))
