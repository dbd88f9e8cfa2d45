"""Appends served lists to `impressions`, and erases users from it and from the derived tables.

Locks are taken in this order: the table `log` (which a restore locks first), `rollup_cursor`,
`impression_log`, and the log's write lock. So writes of interactions never wait for the others.
"""

import time
from collections.abc import Sequence
from datetime import date, timedelta

import orjson
from sqlalchemy import Connection, text

from warmfm.schemas.impressions import ShownList
from warmfm.schemas.timestamps import SECONDS_PER_DAY
from warmfm.storage import impression_partitions
from warmfm.storage.connection import get_driver_connection
from warmfm.storage.erasure_sql import select_erasures_sql

# For a row of `impressions`. The list then belongs to `coalesce(into_id, user_id)`.
JOIN_MERGES = "LEFT JOIN merges ON from_id = user_id AND shown_at > since AND shown_at <= until"
USER_TABLES = ("impressions", "clicks", "purchases")

_UNIX_EPOCH = date(1970, 1, 1)
_LOCK_IMPRESSION_LOG = "SELECT position FROM impression_log FOR UPDATE"
_SELECT_CLOCK = "SELECT date_part('epoch', clock_timestamp())"
# A list can be buffered during its user's erasure, and a browser token can outlive one. A batch is
# sent again if the outcome of its commit is unknown.
_INSERT_LISTS = f"""
WITH advanced AS (UPDATE impression_log SET position = position + %(list_count)s)
INSERT INTO impressions (
    id, position, shown_at, scenario, user_id, item_ids, first_rank, experiment_id, variant
)
SELECT id, %(head)s::bigint + ordinality, to_timestamp(shown_at), scenario, user_id, item_ids,
       first_rank, experiment_id, variant
FROM ROWS FROM (json_to_recordset(%(rows)s::json) AS (
    id uuid, shown_at float8, scenario text, user_id text, item_ids text[], first_rank smallint,
    experiment_id integer, variant text, authorized_at float8
)) WITH ORDINALITY
WHERE NOT EXISTS (SELECT FROM erasures) OR NOT EXISTS (
    {select_erasures_sql("user_id")}
    AND erased_at >= to_timestamp(coalesce(authorized_at, shown_at) + %(clock_offset)s)
)
ON CONFLICT DO NOTHING
"""


def lock_impression_log(conn: Connection) -> int:
    """Exclude other writers of `impressions` until `conn` commits. Return the last position."""
    connection = get_driver_connection(conn)
    connection.execute("LOCK log IN ACCESS SHARE MODE")
    [(position,)] = connection.execute(_LOCK_IMPRESSION_LOG, prepare=True)
    return int(position)


def write_lists(conn: Connection, lists: Sequence[ShownList]) -> None:
    """Store `lists`, except those that are stored already or precede their user's erasure."""
    rows = orjson.dumps([shown_list._asdict() for shown_list in lists]).decode()
    day_numbers = {int(shown_list.shown_at // SECONDS_PER_DAY) for shown_list in lists}
    connection = get_driver_connection(conn)
    [(database_time,)] = connection.execute(_SELECT_CLOCK)
    # The latency of the query makes lists seem older, so an erasure errs towards dropping them.
    clock_offset = database_time - time.time()
    head_position = lock_impression_log(conn)
    impression_partitions.create_missing_partitions(
        conn, [_UNIX_EPOCH + timedelta(day_number) for day_number in day_numbers]
    )
    connection.execute(
        _INSERT_LISTS,
        {
            "rows": rows,
            "list_count": len(lists),
            "head": head_position,
            "clock_offset": clock_offset,
        },
    )


def record_frequency_cap_use(conn: Connection) -> None:
    conn.execute(text("UPDATE impression_log SET capped_at = now()"))


def lock_rollup_cursor(conn: Connection) -> None:
    """Exclude other writers of `clicks`, `purchases` and `report_hours` until `conn` commits."""
    conn.execute(text("LOCK log IN ACCESS SHARE MODE; SELECT FROM rollup_cursor FOR UPDATE"))


def lock_user_tables(conn: Connection) -> None:
    """Exclude the writers of `USER_TABLES` until `conn` commits."""
    lock_rollup_cursor(conn)
    lock_impression_log(conn)


def erase_users(conn: Connection, user_ids: Sequence[str]) -> None:
    """Delete the rows that name `user_ids`. `report_hours` names no user, and is unchanged."""
    for table in USER_TABLES:
        conn.execute(
            text(f"DELETE FROM {table} WHERE user_id = ANY(:ids)"), {"ids": list(user_ids)}
        )
