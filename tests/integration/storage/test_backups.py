import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text
from warmfm.config import Config
from warmfm.errors import Conflict, InvalidInput
from warmfm.ingest import settings
from warmfm.storage import backups, event_log, jobs, schema
from warmfm.storage.connection import begin_snapshot, begin_transaction, create_database_engine
from warmfm.storage.restores import restore_backup

from tests.integration.storage.queries import (
    get_backup_path,
    get_head_cursor,
    list_interactions,
    list_user_items,
    make_event,
    read_batch_since,
    read_record,
    write_events,
    write_records,
)

CONFIG = Config()


@pytest.fixture
def backup_path(engine, tmp_path):
    write_records(engine, "item", {"id": "靴", "title": "SET transaction_timeout = 0;"})
    write_events(engine, *(make_event(item=item) for item in range(2_000)))
    backups.create_backup(CONFIG, engine, tmp_path / "a backup")
    return tmp_path / "a backup"


def test_backup_under_load_restores_consistent_log_prefix(postgres, engine, backup_path):
    with ThreadPoolExecutor(1) as pool:
        backup_future = pool.submit(backups.create_backup, CONFIG, engine, backup_path)
        while not backup_future.done():
            write_events(engine, make_event("concurrent"))
    backup_future.result()
    target_engine = create_database_engine(postgres.create_database())
    restore_backup(CONFIG, target_engine, backup_path)
    restored = list_interactions(target_engine)
    assert restored == list_interactions(engine)[: len(restored)]
    assert read_record(target_engine, "item", "靴") == read_record(engine, "item", "靴")
    assert write_events(target_engine, make_event()).position == len(restored) + 2
    assert stat.S_IMODE(backup_path.stat().st_mode) == 0o600
    target_engine.dispose()


def test_restore_requires_overwrite_and_invalidates_cursors(engine, backup_path):
    write_events(engine, make_event("after-backup"))
    cursor = get_head_cursor(engine)
    with pytest.raises(Conflict, match="--overwrite"):
        restore_backup(CONFIG, engine, backup_path)
    restore_backup(CONFIG, engine, backup_path, overwrite=True)
    write_events(engine, make_event(), make_event())
    assert list_user_items(engine, "after-backup") == []
    with pytest.raises(event_log.CursorInvalidError):
        read_batch_since(engine, cursor)


@pytest.mark.parametrize("retained_fraction", [0, 0.5, 0.9, 0.999])
def test_truncated_backup_leaves_database_unchanged(engine, backup_path, retained_fraction):
    write_events(engine, make_event("after-backup"))
    content = backup_path.read_bytes()
    backup_path.write_bytes(content[: int(len(content) * retained_fraction)])
    with pytest.raises(InvalidInput, match="a backup"):
        restore_backup(CONFIG, engine, backup_path, overwrite=True)
    assert list_user_items(engine, "after-backup") == ["i"]


def test_backup_with_newer_format_is_rejected(engine, backup_path):
    with begin_transaction(engine) as conn:
        conn.execute(text("UPDATE warmfm_version SET version_num = '9999'"))
    backups.create_backup(CONFIG, engine, backup_path)
    with pytest.raises(Conflict, match="newer warmfm"):
        restore_backup(CONFIG, engine, backup_path, overwrite=True)


def test_unwritable_backup_path_is_named_in_error(engine, tmp_path):
    with pytest.raises(InvalidInput, match="missing"):
        backups.create_backup(CONFIG, engine, tmp_path / "missing" / "backup")


@pytest.mark.parametrize("format_version", range(1, int(schema.REVISION) + 1))
def test_every_backup_format_restores(engine, format_version):
    restore_backup(CONFIG, engine, get_backup_path(format_version))
    assert read_record(engine, "item", "item/0")["features"] == {"tag": ["even"], "price": 10}
    assert list_user_items(engine, "account") == ["item/0"]
    assert settings.get_settings_document(engine)["types"]["refund"]["weight"] == 0
    old_events = [make_event(user, timestamp=1e9) for user in ("erased", "visitor")]
    assert write_events(engine, *old_events).accepted_count == 1
    assert list_user_items(engine, "account") == ["item/0", "i"]
    with begin_snapshot(engine) as conn:
        assert jobs.list_recent_jobs(conn)
