import os
import shutil
import signal
import subprocess
import sys

import pytest
from warmfm.config import Config
from warmfm.embedded_postgres import lifecycle
from warmfm.embedded_postgres.server import PostgresServer
from warmfm.errors import Unavailable, WarmfmError
from warmfm.ingest import records
from warmfm.storage import event_log
from warmfm.storage.connection import begin_snapshot, get_database_url, open_database

from tests.integration.storage.queries import (
    get_head_cursor,
    list_interactions,
    make_event,
    read_all_batches,
    read_batch_since,
    wait_until,
    write_events,
    write_records,
)
from tests.postgres import execute_sql

CLIENT_SCRIPT = """
import sys
from warmfm.config import Config
from warmfm.ingest import interactions
from warmfm.storage.connection import open_database

with open_database(Config(data_dir=sys.argv[1])) as engine:
    result = interactions.write_batch(engine, [{"user_id": "u", "item_id": "i"}])
    print(result.accepted_count, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def config(tmp_path):
    config = Config(data_dir=tmp_path / ("a long name, with 'spaces' " * 6) / "靴")
    yield config
    if config.data_dir.exists():
        PostgresServer(config).stop()


def start_client_process(config):
    command = [sys.executable, "-c", CLIENT_SCRIPT, config.data_dir]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def get_server_pid(config):
    return int((config.data_dir / "postgres/postmaster.pid").read_text().split()[0])


def test_clients_share_server_and_last_client_stops_it(config):
    with start_client_process(config) as first, start_client_process(config) as second:
        assert first.stdout.readline() == second.stdout.readline() == b"1\n"
        with open_database(config) as engine:
            first.communicate()
            second.communicate()
            assert len(list_interactions(engine)) == 2
    assert not PostgresServer(config).is_alive()


def test_orphaned_server_is_reused(config):
    with start_client_process(config) as client_process:
        client_process.stdout.readline()
        client_process.kill()
    orphan_pid = get_server_pid(config)
    with open_database(config) as engine:
        assert (len(list_interactions(engine)), get_server_pid(config)) == (1, orphan_pid)
    assert not PostgresServer(config).is_alive()


def test_killed_server_restarts_with_all_commits(config):
    with open_database(config) as engine:
        write_events(engine, make_event())
        cursor = get_head_cursor(engine)
        assert not lifecycle.restart_if_dead(config)
        os.kill(get_server_pid(config), signal.SIGKILL)
        wait_until(lambda: not PostgresServer(config).is_alive())
        with pytest.raises(Unavailable):
            write_events(engine, make_event())
        assert lifecycle.restart_if_dead(config)
        assert write_events(engine, make_event()).position == 2
        assert read_batch_since(engine, cursor).interactions.positions.tolist() == [2]


def test_restart_keeps_cursors_and_reverted_directory_invalidates_those_past_it(config, tmp_path):
    def is_valid(cursor):
        with begin_snapshot(engine) as conn:
            return event_log.is_cursor_valid(conn, cursor)

    data_directory = config.data_dir / "postgres"
    with open_database(config) as engine:
        write_records(engine, "item", {"id": "i"})
        empty_cursor = read_all_batches(engine)[0].cursor
    with open_database(config) as engine:
        assert is_valid(empty_cursor)
        write_events(engine, make_event())
        common_cursor = get_head_cursor(engine)
        # A copy of an idle server's files has the epoch in which the original then continues.
        execute_sql(get_database_url(engine), "CHECKPOINT")
        subprocess.run(["cp", "-a", data_directory, tmp_path / "copy"], check=True)
        write_events(engine, make_event(item="lost"))
        lost_cursor = get_head_cursor(engine)
        # Its position precedes the copy, but it read rows in their later state.
        lagging_cursor = read_batch_since(engine, empty_cursor, 1).cursor
    with open_database(config) as engine:
        write_events(engine, make_event(item="lost"))
        lost_cursors = [lost_cursor, lagging_cursor, get_head_cursor(engine)]
        assert all(map(is_valid, lost_cursors))
    shutil.rmtree(data_directory)
    (tmp_path / "copy").rename(data_directory)
    with open_database(config) as engine:
        assert not any(map(is_valid, lost_cursors))
        records.delete_item(engine, "i")
        write_events(engine, *[make_event(item="regrown")] * 5)
        assert not any(map(is_valid, lost_cursors))
        assert is_valid(empty_cursor)
        assert len(read_batch_since(engine, common_cursor).interactions.positions) == 5


def test_missing_binaries_are_named_in_error(config, tmp_path):
    config.postgres_bin = tmp_path / "nothing"
    with pytest.raises(Unavailable, match=r"nothing/initdb"), open_database(config):
        pass


def test_a_uid_without_a_user_name_gets_an_error_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 2_000_012_345)
    with (
        pytest.raises(WarmfmError, match="uid 2000012345 has no entry"),
        open_database(Config(data_dir=tmp_path / "data")),
    ):
        pass
