"""Deletes the interactions in a window of time."""

from datetime import datetime
from typing import Any, NamedTuple, Self

from sqlalchemy import Connection

from warmfm.errors import Conflict, InvalidInput
from warmfm.schemas.jobs import PURGE_WINDOWS
from warmfm.storage import changes, event_log, retrain_baseline, settings
from warmfm.storage.connection import get_driver_connection

_MAX_UNFORCED_FRACTION = 0.2

_IS_MATCH = """(
    (%(received_from)s::timestamptz IS NULL
        OR received_at >= %(received_from)s AND received_at < %(received_to)s)
    AND (%(timestamp_from)s::timestamptz IS NULL
        OR occurred_at >= %(timestamp_from)s AND occurred_at < %(timestamp_to)s)
    AND (%(type)s::text IS NULL OR type = %(type)s)
)"""
_SELECT_SCOPE = f"""
SELECT count(*) FILTER (WHERE {_IS_MATCH} AND NOT is_expired),
       count(*) FILTER (WHERE NOT is_expired),
       min(position) FILTER (WHERE {_IS_MATCH}), max(position) FILTER (WHERE {_IS_MATCH})
FROM interactions
"""
_IS_PURGED = f"(position BETWEEN %(first_position)s AND %(last_position)s AND {_IS_MATCH})"
_DELETE_ROWS = f"""
revised AS (
    DELETE FROM interactions WHERE {_IS_PURGED} AND is_expired = %(is_expired)s RETURNING position
)"""
# An item without a position is known only from interactions.
_SAVE_ORPHANED_ITEMS = f"""
CREATE TEMPORARY TABLE orphaned_items ON COMMIT DROP AS
SELECT id FROM items WHERE position IS NULL
AND NOT EXISTS (SELECT FROM interactions WHERE item_id = id AND {_IS_PURGED} IS NOT TRUE)
"""
_DELETE_ORPHANED_ITEMS = """
DELETE FROM items WHERE position IS NULL AND id IN (
    TABLE orphaned_items
    EXCEPT SELECT item_id FROM interactions WHERE position > %s AND position <= %s
)
"""


class PurgeOptions(NamedTuple):
    """Selects the interactions of `type` in every given window, each of which excludes its end.

    An undated interaction is in no window of timestamps.
    """

    received_from: datetime | None = None
    received_to: datetime | None = None
    type: str | None = None
    dry_run: bool = False
    force: bool = False
    timestamp_from: datetime | None = None
    timestamp_to: datetime | None = None

    @classmethod
    def parse_request(cls, request: dict[str, Any]) -> Self:
        """Convert the stored request of a purge job."""
        times: dict[str, Any] = {
            name: datetime.fromisoformat(request[name])
            for window in PURGE_WINDOWS
            for name in window
            if request.get(name)
        }
        return cls(**request | times)


class PurgeScope(NamedTuple):
    """The counts exclude the tombstones of expired interactions, which the positions include."""

    row_count: int
    total_row_count: int
    first_position: int | None
    last_position: int | None

    @property
    def requires_force(self) -> bool:
        return self.row_count > _MAX_UNFORCED_FRACTION * self.total_row_count


def check_purge_request(conn: Connection, options: PurgeOptions) -> None:
    """Raise the error with which `purge_interactions` would now fail, if any."""
    _check_type(conn, options)
    if not (options.force or options.dry_run):
        _check_scope(conn, options)


def purge_interactions(conn: Connection, options: PurgeOptions) -> PurgeScope:
    """Delete the matching rows unless `options.dry_run`. Writers wait until `conn` commits."""
    _check_type(conn, options)
    # The two queries that scan the whole log precede the write lock.
    scanned_position = event_log.get_head_position(conn)
    scope = _check_scope(conn, options)
    if options.dry_run or scope.first_position is None:
        return scope
    connection = get_driver_connection(conn)
    parameters = options._asdict() | scope._asdict()
    connection.execute(_SAVE_ORPHANED_ITEMS, parameters)
    head_position = event_log.lock_log(conn)
    row_count = changes.revise_interactions(conn, _DELETE_ROWS, parameters | {"is_expired": False})
    changes.revise_interactions(conn, _DELETE_ROWS, parameters | {"is_expired": True})
    connection.execute(_DELETE_ORPHANED_ITEMS, [scanned_position, head_position])
    retrain_baseline.record_purge(conn, changes.append_marker(conn, "purge"))
    return scope._replace(row_count=row_count)


def _check_type(conn: Connection, options: PurgeOptions) -> None:
    known_types = settings.read_settings(conn).types
    if options.type is not None and options.type not in known_types:
        raise InvalidInput(
            f"type: {options.type!r} is not a known interaction type. "
            f"The known types are {', '.join(known_types)}."
        )


def _check_scope(conn: Connection, options: PurgeOptions) -> PurgeScope:
    """Count the matching rows. Raise Conflict if deleting them requires `force` and it is unset."""
    [row] = get_driver_connection(conn).execute(_SELECT_SCOPE, options._asdict())
    scope = PurgeScope(*row)
    if scope.requires_force and not (options.force or options.dry_run):
        raise Conflict(
            f"This purge would delete {scope.row_count:,} of {scope.total_row_count:,} "
            "interactions, which is over a fifth. Nothing was deleted. Check the time window "
            "and type, or set force to true."
        )
    return scope
