"""Erased data leaves the snapshot directory: by a build, or else by deletion."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest
from warmfm.errors import Unavailable
from warmfm.ingest import users
from warmfm.snapshots import builder, schedule, scheduler
from warmfm.snapshots.paths import ERASURE_TIMEOUT_SECONDS, SnapshotPaths
from warmfm.snapshots.scheduler import SnapshotScheduler

from tests.integration.storage.queries import make_event, write_events, write_records
from tests.postgres import execute_sql
from tests.snapshots import USER_ID, USER_RECORD, USER_TRACES, find_user_traces


@pytest.fixture(autouse=True)
def _snapshot_with_user(engine, store, train_model, monkeypatch):
    monkeypatch.setattr(schedule, "_STARTUP_DELAY_SECONDS", 0)
    monkeypatch.setattr(schedule, "_COOLDOWN_FACTOR", 0)
    monkeypatch.setattr(schedule, "_LARGE_CHANGE_DELAY", schedule._BuildDelay(0, 0, 0))
    write_records(engine, "user", USER_RECORD)
    write_events(engine, make_event(USER_ID, "a1"), make_event(USER_ID, "b2"))
    train_model()
    builder.update_snapshot(engine, store)
    assert find_user_traces(store.data_dir) == USER_TRACES.keys()


def create_scheduler(engine, store, run_builder=builder.update_snapshot):
    """Return a scheduler that builds synchronously. A result of None is a build that never ends."""

    def start_builder():
        exit_code = {True: 0, False: 1, None: None}[run_builder(engine, store)]
        return SimpleNamespace(exitcode=exit_code, kill=lambda: None, join=lambda: None)

    return SnapshotScheduler(engine, store, start_builder)


def create_starved_scheduler(engine, store):
    return create_scheduler(engine, store, lambda engine, store: None)


def backdate_changes(database_url, seconds):
    statement = "UPDATE changes SET created_at = created_at - make_interval(secs => %s)"
    execute_sql(database_url, statement, seconds)


def test_erasure_starts_a_build_that_keeps_no_trace(engine, store):
    snapshot_scheduler = create_scheduler(engine, store)
    old_version = store.get_version()
    snapshot_scheduler.poll()
    assert store.get_version() == old_version
    write_records(engine, "user", {"id": USER_ID, "features": {"nickname": "replaced"}})
    users.erase_user(engine, USER_ID)
    snapshot_scheduler.poll()
    assert store.load().dataset.sizes["interactions"] == 200
    assert find_user_traces(store.data_dir) == set()


def test_name_left_by_a_concurrent_training_step_is_not_written(engine, database_url, store):
    rows = execute_sql(
        database_url, 'SELECT name, "row" FROM parameters WHERE name = %s', f":{USER_ID}"
    )
    users.erase_user(engine, USER_ID)
    execute_sql(
        database_url, 'UPDATE parameters SET name = %s WHERE side = 0 AND "row" = %s', *rows[0]
    )
    builder.update_snapshot(engine, store)
    assert find_user_traces(store.data_dir) == set()


@pytest.mark.parametrize("max_model_age_seconds", [0, 100])
def test_erasure_during_a_build_starts_another(engine, store, monkeypatch, max_model_age_seconds):
    build_in_memory = builder._build_in_memory

    def build_and_erase(*arguments):
        snapshot = build_in_memory(*arguments)
        users.erase_user(engine, USER_ID)
        return snapshot

    with monkeypatch.context() as patch:
        patch.setattr(builder, "_MAX_MODEL_AGE_SECONDS", max_model_age_seconds)
        patch.setattr(builder, "_build_in_memory", build_and_erase)
        builder.update_snapshot(engine, store)
    old_version = store.get_version()
    create_scheduler(engine, store).poll()
    assert store.get_version() not in (None, old_version)
    assert find_user_traces(store.data_dir) == set()


def test_build_that_outlasts_the_deadline_writes_nothing(engine, database_url, store, monkeypatch):
    build_in_memory = builder._build_in_memory

    def build_slowly(*arguments):
        snapshot = build_in_memory(*arguments)
        users.erase_user(engine, USER_ID)
        backdate_changes(database_url, ERASURE_TIMEOUT_SECONDS)
        create_starved_scheduler(engine, store).poll()
        return snapshot

    monkeypatch.setattr(builder, "_MAX_MODEL_AGE_SECONDS", 0)
    monkeypatch.setattr(builder, "_build_in_memory", build_slowly)
    assert not builder.update_snapshot(engine, store)
    assert find_user_traces(store.data_dir) == set()


@pytest.mark.parametrize("fault", ["full disk", "starved builder"])
def test_files_are_deleted_at_the_deadline(engine, database_url, store, monkeypatch, fault):
    users.erase_user(engine, USER_ID)
    backdate_changes(database_url, ERASURE_TIMEOUT_SECONDS - 60)
    if fault == "full disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=100, free=0))
        snapshot_scheduler = create_scheduler(engine, store)
    else:
        snapshot_scheduler = create_starved_scheduler(engine, store)
    snapshot_scheduler.poll()
    with store.acquire_build_lock(blocking=False):
        shutil.copy(store.path, store.partial_path)
        snapshot_scheduler.poll()
        snapshot_scheduler.delete_expired_files()
        assert store.path.exists()
        assert store.partial_path.exists()
        backdate_changes(database_url, 60)
        snapshot_scheduler.poll()
        assert find_user_traces(store.data_dir) == set()


def test_deadline_holds_while_the_database_is_unreachable(engine, store, monkeypatch):
    def raise_outage(engine):
        raise Unavailable("The database is unavailable.")

    snapshot_scheduler = create_scheduler(engine, store)
    snapshot_scheduler.poll()
    users.erase_user(engine, USER_ID)
    monkeypatch.setattr(scheduler, "begin_snapshot", raise_outage)
    with pytest.raises(Unavailable):
        snapshot_scheduler.poll()
    snapshot_scheduler.delete_expired_files()
    assert store.path.exists()
    monkeypatch.setattr(scheduler, "ERASURE_TIMEOUT_SECONDS", 0)
    snapshot_scheduler.delete_expired_files()
    assert find_user_traces(store.data_dir) == set()


@pytest.mark.parametrize("is_erased", [False, True])
def test_shutdown_deletes_only_a_file_with_erased_data(engine, store, is_erased):
    with create_starved_scheduler(engine, store).run_in_background():
        users.merge_users(engine, "ua2", "ua1")
        if is_erased:
            users.erase_user(engine, USER_ID)
    assert store.path.exists() != is_erased


def test_file_from_before_a_restore_is_deleted(engine, database_url, store):
    execute_sql(database_url, "UPDATE log SET token = gen_random_uuid()")
    create_starved_scheduler(engine, store).poll()
    assert find_user_traces(store.data_dir) == set()


def test_partial_file_of_a_killed_builder_is_deleted(engine, store):
    store.partial_path.write_bytes(b"partial")
    create_starved_scheduler(engine, store).poll()
    assert not store.partial_path.exists()
    assert store.path.exists()


def test_file_of_a_database_that_is_no_longer_served_is_deleted(engine, store):
    other_paths = SnapshotPaths(store.data_dir, engine.url.set(database="other"))
    other_scheduler = create_starved_scheduler(engine, other_paths)
    old_time = time.time() - ERASURE_TIMEOUT_SECONDS - 1
    os.utime(store.path.with_suffix(".lock"), (old_time, old_time))
    create_starved_scheduler(engine, store).poll()
    other_scheduler.delete_expired_files()
    assert store.path.exists()
    os.utime(store.path.with_suffix(".lock"), (old_time, old_time))
    other_scheduler.delete_expired_files()
    assert find_user_traces(store.data_dir) == set()


def test_deadline_in_an_outage_counts_from_the_erasure(engine, database_url, store, monkeypatch):
    users.erase_user(engine, USER_ID)
    backdate_changes(database_url, ERASURE_TIMEOUT_SECONDS - 600)
    snapshot_scheduler = create_starved_scheduler(engine, store)
    snapshot_scheduler.poll()
    assert store.path.exists()
    monkeypatch.setattr(scheduler, "ERASURE_TIMEOUT_SECONDS", ERASURE_TIMEOUT_SECONDS - 900)
    snapshot_scheduler.delete_expired_files()
    assert not store.path.exists()
