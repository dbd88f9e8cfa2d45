"""Advances a snapshot's dataset and model to the head of the log."""

from collections.abc import Iterator
from contextlib import suppress

from sqlalchemy import Connection

from warmfm.checkpoints import load_dataset
from warmfm.dataset.changes import DatasetChanges
from warmfm.dataset.dataset import Dataset
from warmfm.schemas.event_log import LogBatch, LogCursor
from warmfm.snapshots.store import Snapshot
from warmfm.storage import deltas, event_log, models

POSITIONS_PER_BATCH = 100_000
# A worker's thread advances a snapshot beside requests, and holds the GIL while it decodes a batch.
_POSITIONS_PER_SERVING_BATCH = 500


def is_cursor_usable(conn: Connection, cursor: LogCursor) -> bool:
    """Return whether following the log from `cursor` is possible, and cheaper than a full read."""
    if not event_log.is_cursor_valid(conn, cursor):
        return False
    lag = event_log.get_head_position(conn) - cursor.position
    return lag <= max(cursor.position, POSITIONS_PER_BATCH)


def read_batches_to_head(
    conn: Connection, cursor: LogCursor, limit: int = POSITIONS_PER_BATCH
) -> Iterator[LogBatch]:
    while True:
        batch = event_log.read_next_batch(conn, cursor, limit)
        yield batch
        cursor = batch.cursor
        if cursor.position == batch.head_position:
            return


def load_current_dataset(conn: Connection, snapshot: Snapshot | None) -> tuple[Dataset, LogCursor]:
    """Return the dataset at the head of `conn`: from `snapshot` if usable, else from Postgres.

    Load `snapshot` before `conn` begins, or it could be ahead. Its recommender becomes invalid.
    """
    if not snapshot or not is_cursor_usable(conn, snapshot.cursor):
        return load_dataset(conn)
    for batch in read_batches_to_head(conn, snapshot.cursor):
        snapshot.dataset.apply_batch(batch)
    return snapshot.dataset, batch.cursor


def load_compact_dataset(conn: Connection, snapshot: Snapshot | None) -> tuple[Dataset, LogCursor]:
    """Like `load_current_dataset`, and without any deleted or replaced data."""
    dataset, cursor = load_current_dataset(conn, snapshot)
    return dataset.compact() if snapshot and dataset is snapshot.dataset else dataset, cursor


def advance_snapshot(conn: Connection, snapshot: Snapshot) -> Snapshot:
    """Apply the log, and the model's deltas unless they were pruned, to `snapshot` in memory."""
    dataset, cursor, model, recommender, _ = snapshot
    for batch in read_batches_to_head(conn, cursor, _POSITIONS_PER_SERVING_BATCH):
        recommender.apply_changes(dataset.apply_batch(batch))
    active_model = models.get_active_model(conn)
    with suppress(event_log.CursorInvalidError):
        while model and active_model and model.id == active_model.id and model != active_model:
            sizes = recommender.get_table_sizes()
            model_deltas = deltas.read_deltas(conn, model, sizes, batch.head_position)
            model_updates = (delta.to_model_update() for delta in model_deltas)
            recommender.apply_changes(DatasetChanges(), model_updates)
            model = model_deltas[-1].version
    return Snapshot(dataset, batch.cursor, model, recommender, None)
