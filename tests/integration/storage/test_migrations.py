"""Migrating format 0001 in place: interruptions, and processes of the older release."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from warmfm.config import Config
from warmfm.errors import Conflict
from warmfm.storage import migrations, schema
from warmfm.storage.connection import open_database

from tests.integration.storage.queries import wait_until
from tests.postgres import execute_sql
from tests.service import COMMAND

SELECT_COLUMNS = """
SELECT table_name, column_name FROM information_schema.columns
WHERE table_schema = 'public' ORDER BY 1, 2
"""
SELECT_LOCK_WAITS = """
SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'
"""


def migrate_database(url):
    with open_database(Config(database_url=url)):
        pass


def get_format(url):
    return execute_sql(url, "TABLE warmfm_version")[0][0]


def start_command(url):
    env = os.environ | {"WARMFM_DATABASE_URL": url}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([COMMAND, "keys", "create", "--scope", "read"], env=env, **pipes)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_interrupted_migration_changes_nothing_and_runs_again(format_0001_url, stop_signal):
    url = format_0001_url
    queries = SELECT_COLUMNS, "TABLE warmfm_version", "TABLE log", "TABLE changes ORDER BY 1"
    expected_rows = [execute_sql(url, query) for query in queries]
    with psycopg.connect(url) as blocking_conn:
        blocking_conn.execute("LOCK merges IN ACCESS SHARE MODE")  # altered after most other tables
        process = start_command(url)
        wait_until(lambda: execute_sql(url, SELECT_LOCK_WAITS), timeout_seconds=300)
        process.send_signal(stop_signal)
        _, messages = process.communicate()
    assert b"Migrating the database from format 0001" in messages
    assert b"Migrated" not in messages
    assert [execute_sql(url, query) for query in queries] == expected_rows

    output, messages = start_command(url).communicate()
    assert b"Migrated the database" in messages
    assert output.startswith(b"wfm_")  # scripts capture the key from standard output
    assert get_format(url) == schema.REVISION
    assert execute_sql(url, "SELECT count(*) FROM interactions") == [(51,)]


def test_migration_is_refused_while_an_older_trainer_holds_the_lease(format_0001_url, monkeypatch):
    monkeypatch.setattr(migrations, "_MAX_LEASE_WAIT_SECONDS", 0)
    execute_sql(format_0001_url, "UPDATE lease SET expires_at = now() + interval '1 day'")
    with pytest.raises(Conflict, match="older warmfm is running"):
        migrate_database(format_0001_url)
    assert get_format(format_0001_url) == "0001"


def test_migration_waits_for_the_lease_of_a_killed_trainer(format_0001_url):
    execute_sql(format_0001_url, "UPDATE lease SET expires_at = now() + interval '1 second'")
    migrate_database(format_0001_url)
    assert get_format(format_0001_url) == schema.REVISION


def test_migration_waits_for_a_write_of_the_older_release(format_0001_url):
    url = format_0001_url
    with ThreadPoolExecutor(1) as pool, psycopg.connect(url) as writer_conn:
        writer_conn.execute("UPDATE log SET position = position + 1")
        migration_future = pool.submit(migrate_database, url)
        wait_until(lambda: execute_sql(url, SELECT_LOCK_WAITS), timeout_seconds=300)
        writer_conn.execute("INSERT INTO items (id) VALUES ('concurrent')")
    migration_future.result()
    assert execute_sql(url, "SELECT count(*) FROM items WHERE id = 'concurrent'") == [(1,)]


def test_migration_analyzes_new_columns_and_rewrites_no_large_table(format_0001_url):
    tables = ["interactions", "items", "users", "parameters", "model_parts", "merges"]
    query = "SELECT name, pg_relation_filenode(name::regclass) FROM unnest(%s::text[]) AS name"
    expected_files = execute_sql(format_0001_url, query, tables)
    migrate_database(format_0001_url)
    assert execute_sql(format_0001_url, query, tables) == expected_files
    statistics_query = "SELECT tablename FROM pg_stats WHERE attname = 'is_expired'"
    assert execute_sql(format_0001_url, statistics_query) == [("interactions",)]
