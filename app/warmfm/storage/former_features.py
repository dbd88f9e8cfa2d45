"""Features that were removed from users' records. Erasure needs them, as older models keep them."""

from collections.abc import Sequence

from sqlalchemy import Connection

from warmfm.storage.connection import get_driver_connection

_INSERT_FEATURES = """
INSERT INTO former_features (user_id, name_hash, position)
SELECT DISTINCT user_id, hashtextextended(name, 0), %(position)s
FROM unnest(%(user_ids)b::text[], %(names)b::text[]) AS removed (user_id, name)
ON CONFLICT (user_id, name_hash) DO UPDATE SET position = excluded.position
"""
# The conditions on `side` and `name` select the partial index.
_POP_FEATURES = """
WITH deleted AS (DELETE FROM former_features WHERE user_id = ANY(%s) RETURNING name_hash)
SELECT DISTINCT name FROM parameters
WHERE side = 0 AND NOT starts_with(name, ':')
AND hashtextextended(name, 0) = ANY(ARRAY(SELECT name_hash FROM deleted))
"""
# Writers lock these rows in another order, so waiting for one could deadlock.
_PRUNE_FEATURES = """
DELETE FROM former_features WHERE (user_id, name_hash) IN (
    SELECT user_id, name_hash FROM former_features
    WHERE position <= (SELECT min(fitted_position) FROM models) FOR UPDATE SKIP LOCKED
)
"""


def add_former_features(
    conn: Connection, removed: Sequence[tuple[str, str]], position: int
) -> None:
    """Record pairs of a user id and a feature name that the write at `position` removed."""
    if removed:
        user_ids, names = map(list, zip(*removed, strict=True))
        get_driver_connection(conn).execute(
            _INSERT_FEATURES, {"user_ids": user_ids, "names": names, "position": position}
        )


def pop_former_features(conn: Connection, user_ids: Sequence[str]) -> list[str]:
    """Delete these users' entries, and return the names of those that a model holds."""
    return [
        name for (name,) in get_driver_connection(conn).execute(_POP_FEATURES, [list(user_ids)])
    ]


def prune_former_features(conn: Connection) -> None:
    """Delete the entries of features that were removed before any retained model was fitted."""
    get_driver_connection(conn).execute(_PRUNE_FEATURES)
