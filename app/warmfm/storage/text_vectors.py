"""The sketches of items' texts, and how far through the log their computation is."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, exists, select, update

from warmfm.schemas.responses import TextModelStatus
from warmfm.storage.connection import get_driver_connection
from warmfm.storage.log_head import allocate_positions, lock_log
from warmfm.storage.schema import items, text_vector_scan
from warmfm.storage.settings import read_settings

_SELECT_ITEMS = """
SELECT id, position, record, text_hash FROM items WHERE position > %s ORDER BY position LIMIT %s
"""
# An item that was written since it was read has a later position, so the scan reaches it again.
_UPDATE_SKETCH = """
UPDATE items SET position = %s, text_hash = %s, text_sketch = %b WHERE id = %s AND position = %s
"""


class ScanState(NamedTuple):
    """The one row of `text_vector_scan`.

    Attributes:
        model: the value of the setting `text_model` that the trainer last acted on.
        error: why that model cannot be used, or None.
        vector_name: of the sketches being written; empty while they are being removed, and None
            once no item has one.
        position: the items up to this log position are up to date.
    """

    model: str | None
    error: str | None
    vector_name: str | None
    position: int


class ScannedItem(NamedTuple):
    id: str
    position: int
    record: str | None
    text_hash: int | None  # of the vector name and the text of the stored sketch


class TextSketch(NamedTuple):
    """New values for an item's columns, which are both None without a text."""

    item: ScannedItem
    text_hash: int | None
    packed_sketch: bytes | None


def read_scan_state(conn: Connection) -> ScanState:
    columns = (text_vector_scan.c[name] for name in ScanState._fields)
    return ScanState(*conn.execute(select(*columns)).one())


def replace_scan_state(conn: Connection, expected: ScanState, state: ScanState) -> bool:
    """Return False and change nothing if another trainer or a restore has replaced `expected`."""
    conditions = (
        text_vector_scan.c[name].is_not_distinct_from(value)
        for name, value in expected._asdict().items()
    )
    return bool(
        conn.execute(update(text_vector_scan).where(*conditions).values(state._asdict())).rowcount
    )


def read_items_after(conn: Connection, position: int, limit: int) -> list[ScannedItem]:
    rows = get_driver_connection(conn).execute(_SELECT_ITEMS, [position, limit])
    return [ScannedItem(*row) for row in rows]


def write_sketches(
    conn: Connection, state: ScanState, sketches: Sequence[TextSketch], scanned_position: int
) -> None:
    """Store `sketches` at one position each, and advance the scan from `state`."""
    if sketches:
        lock_log(conn)  # every writer's first lock
    if replace_scan_state(conn, state, state._replace(position=scanned_position)) and sketches:
        first_position = allocate_positions(conn, len(sketches)) - len(sketches) + 1
        rows = [
            (position, text_hash, packed_sketch, item.id, item.position)
            for position, (item, text_hash, packed_sketch) in enumerate(sketches, first_position)
        ]
        with get_driver_connection(conn).cursor() as cursor:
            cursor.executemany(_UPDATE_SKETCH, rows)


def read_status(conn: Connection, until_position: int) -> TextModelStatus:
    """The state is `updating` while the scan has not passed every item up to `until_position`."""
    model = read_settings(conn).text_model
    scan = read_scan_state(conn)
    if scan.model != model:
        return {"name": model, "state": "loading" if model else "updating", "error": None}
    if scan.error:
        return {"name": model, "state": "failed", "error": scan.error}
    is_unscanned = items.c.position.between(scan.position + 1, until_position)
    if scan.vector_name is not None and conn.scalar(select(exists().where(is_unscanned))):
        return {"name": model, "state": "updating", "error": None}
    return {"name": model, "state": "ready" if model else "off", "error": None}
