"""What a restore keeps of the target database, and how it fails."""

import subprocess

import pytest
from sqlalchemy import make_url
from warmfm.config import Config
from warmfm.embedded_postgres import binaries
from warmfm.errors import Conflict, InvalidInput
from warmfm.ingest import users
from warmfm.storage import api_keys, schema
from warmfm.storage.backups import create_backup
from warmfm.storage.connection import (
    begin_snapshot,
    begin_transaction,
    open_database,
)
from warmfm.storage.restores import restore_backup

from tests.fixtures import record_installation
from tests.integration.storage.queries import (
    dump_database,
    get_backup_path,
    list_ids,
    list_user_items,
    load_format_0001,
    make_event,
    write_events,
    write_records,
)
from tests.postgres import execute_sql

CONFIG = Config()
FORMAT_0001_PATH = get_backup_path(1)


@pytest.fixture
def backup_path(tmp_path):
    return tmp_path / "backup.dump"


def create_key(engine, name):
    with begin_transaction(engine) as conn:
        return api_keys.create_key(conn, "read", name)[1]


def revoke_key(engine, secret):
    with begin_transaction(engine) as conn:
        api_keys.revoke_key(conn, secret)


def list_key_names(engine):
    with begin_snapshot(engine) as conn:
        return [key.name for key in api_keys.list_keys(conn)]


def test_revoked_keys_and_sessions_stay_revoked(engine, database_url, backup_path):
    leaked_secret = create_key(engine, "leaked")
    create_key(engine, "valid")
    create_backup(CONFIG, engine, backup_path)
    revoke_key(engine, leaked_secret)
    execute_sql(database_url, "INSERT INTO revoked_sessions VALUES ('cookie', 'infinity')")
    for _ in range(2):
        assert restore_backup(CONFIG, engine, backup_path).revoked_key_count == 1
        assert list_key_names(engine) == ["valid"]
        assert execute_sql(database_url, "SELECT digest FROM revoked_sessions") == [(b"cookie",)]
    create_key(engine, "new")
    assert list_key_names(engine) == ["valid", "new"]


def test_a_key_revoked_under_format_0001_stays_revoked(empty_url):
    load_format_0001(empty_url, record_installation.BACKUP_PATH)
    execute_sql(empty_url, "DELETE FROM keys WHERE name = 'write'")
    with open_database(Config(database_url=empty_url)) as engine:
        restore_backup(CONFIG, engine, record_installation.BACKUP_PATH, overwrite=True)
        assert list_key_names(engine) == ["read", "ingest", "admin"]


def test_erased_users_stay_erased(engine, backup_path):
    write_records(engine, "user", {"id": "secret-account", "features": {"town": "secret-town"}})
    write_events(engine, make_event("secret-visitor", event_id="first"), make_event("other"))
    users.merge_users(engine, "secret-visitor", "secret-account")
    create_backup(CONFIG, engine, backup_path)
    write_events(engine, make_event("secret-account", event_id="second"))
    users.erase_user(engine, "secret-account")
    for _ in range(2):
        assert restore_backup(CONFIG, engine, backup_path, overwrite=True).erased_id_count == 2
        assert b"secret" not in dump_database(engine)
        assert list_ids(engine, "user") == ["other"]
    retries = (
        make_event("secret-visitor", event_id="first"),
        make_event("secret-account", event_id="second"),
    )
    old_event = make_event("secret-account", timestamp="2020-01-01")
    assert write_events(engine, *retries, old_event).accepted_count == 0


def test_a_user_who_returned_before_the_backup_is_restored(engine, backup_path):
    write_events(engine, make_event(item="old"))
    users.erase_user(engine, "u")
    write_events(engine, make_event(item="new"))
    create_backup(CONFIG, engine, backup_path)
    assert restore_backup(CONFIG, engine, backup_path, overwrite=True).erased_id_count == 0
    assert list_user_items(engine, "u") == ["new"]


def test_erasures_of_both_installations_are_kept(engine, database_url):
    """The backup has another erasure key, an erasure of "erased", and a model of user "3"."""
    users.erase_user(engine, "3")
    users.erase_user(engine, "absent")
    assert restore_backup(CONFIG, engine, FORMAT_0001_PATH).erased_id_count == 1
    assert "3" not in list_ids(engine, "user")
    names = execute_sql(database_url, "SELECT name FROM parameters WHERE side = 0")
    assert (":3",) not in names
    assert (":4",) in names
    old_events = [
        make_event(user, timestamp="2020-01-01") for user in ("3", "absent", "erased", "4")
    ]
    assert write_events(engine, *old_events).accepted_count == 1


def test_backups_move_between_schemas(engine, empty_url, backup_path):
    execute_sql(empty_url, 'CREATE SCHEMA "My Shop"; CREATE TABLE public.users (name text)')
    database = make_url(empty_url).database
    execute_sql(empty_url, f'ALTER DATABASE {database} SET search_path = "My Shop"')
    with open_database(Config(database_url=empty_url)) as other_engine:
        restore_backup(CONFIG, other_engine, FORMAT_0001_PATH)
        write_events(other_engine, make_event(item="public.users"))
        create_backup(CONFIG, other_engine, backup_path)
    restore_backup(CONFIG, engine, backup_path)
    assert list_user_items(engine, "u") == ["public.users"]
    assert list_user_items(engine, "account") == ["item/0"]


def test_a_dependent_view_survives(engine, database_url, backup_path):
    execute_sql(database_url, "CREATE VIEW report AS SELECT count(*) FROM interactions")
    write_events(engine, make_event())
    create_backup(CONFIG, engine, backup_path)
    for source, expected_count in (FORMAT_0001_PATH, 51), (backup_path, 1):
        restore_backup(CONFIG, engine, source, overwrite=True)
        assert execute_sql(database_url, "TABLE report") == [(expected_count,)]


@pytest.mark.parametrize(
    ("statement", "expected_cause"),
    [
        ("CREATE TABLE stock (item text REFERENCES items)", 'Table "stock" references "items"'),
        ("ALTER TABLE users DROP traits", 'column "traits" of relation "users" does not exist'),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(
    engine, database_url, backup_path, statement, expected_cause
):
    create_backup(CONFIG, engine, backup_path)
    write_events(engine, make_event())
    create_key(engine, "before")
    execute_sql(database_url, statement)
    with pytest.raises(Conflict, match=expected_cause):
        restore_backup(CONFIG, engine, backup_path, overwrite=True)
    assert list_user_items(engine, "u") == ["i"]
    create_key(engine, "after")
    assert list_key_names(engine) == ["before", "after"]


def test_a_partial_dump_is_rejected(engine, database_url, backup_path):
    write_events(engine, make_event())
    executable = binaries.get_bin_directory(CONFIG) / "pg_dump"
    subprocess.run([executable, "-Fc", "-T", "users", "-f", backup_path, database_url], check=True)
    with pytest.raises(InvalidInput, match="has no table users"):
        restore_backup(CONFIG, engine, backup_path, overwrite=True)
    assert list_user_items(engine, "u") == ["i"]


def test_restoring_and_migrating_format_0001_keep_every_row(engine, database_url, format_0001_url):
    # These only coordinate running processes.
    excluded_tables = ("log", "lease", "changes", "deltas", schema.VERSION_TABLE)
    tables = execute_sql(
        format_0001_url,
        "SELECT table_name, string_agg(quote_ident(column_name), ', ') "
        "FROM information_schema.columns WHERE table_schema = 'public' "
        f"AND table_name NOT IN {excluded_tables} GROUP BY 1",
    )

    def read_rows(url):
        return {
            table: execute_sql(url, f"SELECT ROW({columns})::text FROM {table} ORDER BY 1")
            for table, columns in tables
        }

    expected = read_rows(format_0001_url)
    assert expected["parameters"]
    restore_backup(CONFIG, engine, FORMAT_0001_PATH)
    with open_database(Config(database_url=format_0001_url)):
        assert read_rows(database_url) == read_rows(format_0001_url) == expected
    assert execute_sql(database_url, "SELECT FROM pg_class WHERE relpersistence = 't'") == []
