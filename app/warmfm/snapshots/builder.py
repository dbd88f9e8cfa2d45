"""Builds snapshots: at the start of a process that finds none, and in the builder process."""

import time
from contextlib import suppress

import structlog
from sqlalchemy import Engine

from warmfm.checkpoints import load_recommender
from warmfm.errors import Unavailable
from warmfm.recommender.pipeline import Recommender
from warmfm.snapshots import catch_up, file_format
from warmfm.snapshots.header import SnapshotHeader, hash_settings
from warmfm.snapshots.paths import ERASURE_TIMEOUT_SECONDS, MIN_LOG_POSITIONS
from warmfm.snapshots.store import Snapshot, SnapshotStore
from warmfm.storage import deltas, event_log, models
from warmfm.storage.connection import begin_snapshot

# An older model is advanced before it is written, so that readers find the deltas that follow it.
_MAX_MODEL_AGE_SECONDS = deltas.RETENTION_SECONDS / 6

log = structlog.get_logger()


def open_snapshot(engine: Engine, store: SnapshotStore) -> Snapshot:
    """Return the state that a process starts from. It may be behind the head of the log."""
    return open_shared_snapshot(engine, store) or _build_in_memory(engine, None)


def open_shared_snapshot(engine: Engine, store: SnapshotStore) -> Snapshot | None:
    """Return the stored snapshot, which one process builds if necessary while the others wait.

    Return None if there is none to share: the log is short, or the store cannot be written.
    """
    with begin_snapshot(engine) as conn:
        if event_log.get_head_position(conn) < MIN_LOG_POSITIONS:
            return None
    rejected_version = store.get_version()
    if (snapshot := _load_usable_snapshot(engine, store)) or store.read_only:
        return snapshot
    try:
        with store.acquire_build_lock(blocking=False) as is_acquired:
            if is_acquired:
                if store.get_version() != rejected_version:
                    snapshot = _load_usable_snapshot(engine, store)
                return snapshot or _build_first_snapshot(engine, store)
        # If that build fails, the waiting processes read Postgres concurrently, not in sequence.
        with store.acquire_build_lock(blocking=True):
            pass
    except OSError as error:
        _log_write_failure(store, error)
        return None
    return _load_usable_snapshot(engine, store)


def update_snapshot(engine: Engine, store: SnapshotStore) -> bool:
    """Replace the file with a compact one at the head of the log. Return False after a failure.

    It does nothing while another process is building.
    """
    try:
        with store.acquire_build_lock(blocking=False) as is_acquired:
            if is_acquired:
                file_format.check_free_space(store.directory, 0)
                header, snapshot = _prepare_snapshot(engine, store)
                store.save(header, snapshot.recommender)
    except (OSError, Unavailable) as error:
        _log_write_failure(store, error)
        return False
    return True


def _load_usable_snapshot(engine: Engine, store: SnapshotStore) -> Snapshot | None:
    if not (snapshot := store.load()):
        return None
    with begin_snapshot(engine) as conn:
        if catch_up.is_cursor_usable(conn, snapshot.cursor):
            return snapshot
    log.info("snapshot outdated", file=str(store.path), log_position=snapshot.cursor.position)
    return None


def _build_first_snapshot(engine: Engine, store: SnapshotStore) -> Snapshot:
    store.delete_files()
    file_format.check_free_space(store.directory, 0)
    header, snapshot = _prepare_snapshot(engine, None)
    try:
        store.save(header, snapshot.recommender, sync=False)  # other processes are waiting
    except OSError as error:
        _log_write_failure(store, error)
        return snapshot
    except Exception:  # such as state that cannot be pickled, which must not prevent serving
        log.exception("snapshot not written")
        return snapshot
    return store.load() or snapshot


def _prepare_snapshot(
    engine: Engine, store: SnapshotStore | None
) -> tuple[SnapshotHeader, Snapshot]:
    start_time = time.monotonic()
    snapshot = _build_in_memory(engine, store)
    compacted_position = snapshot.cursor.position
    if time.monotonic() - start_time > _MAX_MODEL_AGE_SECONDS:
        # After a restore the cursor is invalid, which every reader of the snapshot detects.
        with suppress(event_log.CursorInvalidError), begin_snapshot(engine) as conn:
            deletion_age = event_log.get_deletion_age(conn, compacted_position)
            if deletion_age and deletion_age >= ERASURE_TIMEOUT_SECONDS:
                raise TimeoutError(f"the build holds data erased {deletion_age:.0f} s ago")
            snapshot = catch_up.advance_snapshot(conn, snapshot)
    snapshot.recommender.refresh_remaining()
    header = SnapshotHeader(
        cursor=snapshot.cursor,
        compacted_position=compacted_position,
        model=snapshot.model,
        settings_hash=hash_settings(snapshot.dataset.settings),
        build_seconds=time.monotonic() - start_time,
    )
    return header, snapshot


def _build_in_memory(engine: Engine, store: SnapshotStore | None) -> Snapshot:
    """Return a compact state at the head of the log, starting from the file of `store` if any."""
    previous = store.load() if store else None
    with begin_snapshot(engine) as conn:
        dataset, cursor = catch_up.load_compact_dataset(conn, previous)
        del previous
        # Unlike the previous recommender, a new one has the compacted dataset's indices.
        model = models.get_active_model(conn)
        if model:
            recommender = load_recommender(conn, dataset, model.id)
        else:
            recommender = Recommender.create_untrained(dataset)
    return Snapshot(dataset, cursor, model, recommender, None)


def _log_write_failure(store: SnapshotStore, error: Exception) -> None:
    log.warning("snapshot not written", directory=str(store.directory), reason=str(error))
