"""Each user's first exposure to an experiment, and the variant that a merged user keeps.

A user's variant is that of the first exposure among their ids. Where that differs from the hash
of the account's id, an override is stored at a log position, from which replicas read it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import orjson
from sqlalchemy import Connection, delete, select, text
from sqlalchemy.dialects.postgresql import insert

from warmfm.experiments.assignment import VariantOverride
from warmfm.storage import experiments
from warmfm.storage.connection import get_driver_connection
from warmfm.storage.erasure_sql import select_erasures_sql
from warmfm.storage.experiments import StoredExperiment
from warmfm.storage.log_head import allocate_positions, lock_log
from warmfm.storage.schema import exposures, variant_overrides


class Exposure(NamedTuple):
    experiment_id: int
    user_id: str
    variant_index: int
    exposed_at: float  # Unix seconds
    authorized_at: float | None = None  # when its browser token was issued; it is not stored


# Unlike ON CONFLICT, MERGE locks no row that it leaves unchanged, and most users are returning.
_KEEP_FIRST_EXPOSURES = """
MERGE INTO exposures USING incoming
ON exposures.user_id = incoming.user_id AND exposures.experiment_id = incoming.experiment_id
WHEN MATCHED AND incoming.exposed_at < exposures.exposed_at THEN
    UPDATE SET variant_index = incoming.variant_index, exposed_at = incoming.exposed_at
WHEN NOT MATCHED THEN
    INSERT (user_id, experiment_id, variant_index, exposed_at)
    VALUES (incoming.user_id, incoming.experiment_id, incoming.variant_index, incoming.exposed_at)
"""
_POSTED_EXPOSURES = """(
SELECT CAST(entry ->> 0 AS integer) AS experiment_id, (entry ->> 1) COLLATE "C" AS user_id,
       CAST(entry ->> 2 AS smallint) AS variant_index,
       to_timestamp(CAST(entry ->> 3 AS float8)) AS exposed_at,
       to_timestamp(CAST(coalesce(entry ->> 4, entry ->> 3) AS float8)) AS authorized_at
FROM jsonb_array_elements(CAST(%(rows)s AS jsonb)) AS entry
) AS posted LEFT JOIN merges ON from_id = user_id AND exposed_at > since AND exposed_at <= until
"""
_RECORD_EXPOSURES = f"""
WITH incoming AS (
    SELECT DISTINCT ON (1, 2)
        coalesce(into_id, user_id) AS user_id, experiment_id, variant_index, exposed_at
    FROM {_POSTED_EXPOSURES} JOIN experiments ON experiments.id = experiment_id
    WHERE exposed_at <= coalesce(stopped_at, 'infinity') AND (
        NOT EXISTS (SELECT FROM erasures)
        OR NOT EXISTS ({select_erasures_sql("user_id")} AND erased_at >= authorized_at)
    )
    ORDER BY 1, 2, exposed_at
) {_KEEP_FIRST_EXPOSURES}
"""
# Only a merge moves an exposure to another user, or gives a user an override.
_SELECT_INCONSISTENT_USERS = f"""
SELECT DISTINCT exposures.user_id FROM {_POSTED_EXPOSURES}
JOIN exposures ON exposures.user_id = coalesce(into_id, posted.user_id)
    AND exposures.experiment_id = posted.experiment_id
LEFT JOIN variant_overrides AS overrides ON overrides.user_id = exposures.user_id
    AND overrides.experiment_id = posted.experiment_id
WHERE exposures.variant_index <> coalesce(overrides.variant_index, posted.variant_index)
    OR into_id IS NOT NULL AND overrides.user_id IS NULL
"""
_MOVE_EXPOSURES = f"""
WITH incoming AS (
    DELETE FROM exposures WHERE user_id = :from_id
    RETURNING CAST(:into_id AS text) COLLATE "C" AS user_id, experiment_id, variant_index,
        exposed_at
) {_KEEP_FIRST_EXPOSURES}
"""
_SELECT_OVERRIDES = """
SELECT experiment_id, user_id, variant_index FROM variant_overrides
WHERE position > %s AND position <= %s
"""


def record_exposures(conn: Connection, rows: Sequence[Exposure]) -> list[str]:
    """Keep each user's first exposure, and return the users that need `reconcile_overrides`.

    Exposures that precede a merge go to the account, and those that precede an erasure are dropped.
    """
    experiments.lock_exposures(conn)
    connection = get_driver_connection(conn)
    parameters = {"rows": orjson.dumps(list(map(tuple, rows))).decode()}
    # The plans are cached, and must remain efficient once the tables have grown.
    connection.execute("SET LOCAL enable_seqscan = off")
    connection.execute(_RECORD_EXPOSURES, parameters, prepare=True)
    inconsistent_users = connection.execute(_SELECT_INCONSISTENT_USERS, parameters, prepare=True)
    return [user_id for (user_id,) in inconsistent_users]


def reconcile_overrides(conn: Connection, user_ids: Sequence[str]) -> None:
    """Assign each user to the variant of their first exposure, which a merge could not yet see."""
    lock_log(conn)
    experiments.lock_exposures(conn)
    for experiment in experiments.list_running_experiments(conn):
        for user_id in user_ids:
            if (variant_index := _find_exposed_variant(conn, experiment, user_id)) is not None:
                _assign_variant(conn, experiment, user_id, variant_index)


def merge_exposures(conn: Connection, from_id: str, into_id: str) -> bool:
    """Move exposures to `into_id`, and return whether its variant changed in any experiment.

    If neither id has a stored exposure, the visitor's is assumed to be in a worker's buffer.
    """
    experiments.lock_exposures(conn)
    conn.execute(text(_MOVE_EXPOSURES), {"from_id": from_id, "into_id": into_id})
    has_changed = False
    for experiment in experiments.list_running_experiments(conn):
        variant_index = _find_exposed_variant(conn, experiment, into_id)
        if variant_index is None:
            variant_index = _get_assigned_variant(conn, experiment, from_id)
        has_changed |= _assign_variant(conn, experiment, into_id, variant_index)
    return has_changed


def erase_exposures(conn: Connection, user_ids: Sequence[str]) -> None:
    experiments.lock_exposures(conn)
    for table in (exposures, variant_overrides):
        conn.execute(delete(table).where(table.c.user_id.in_(user_ids)))


def read_overrides(
    conn: Connection, after_position: int, until_position: int
) -> list[VariantOverride]:
    position_range = after_position, until_position
    rows = get_driver_connection(conn).execute(_SELECT_OVERRIDES, position_range)
    return [VariantOverride(*row) for row in rows]


def _find_exposed_variant(
    conn: Connection, experiment: StoredExperiment, user_id: str
) -> int | None:
    query = select(exposures.c.variant_index)
    variant_index: int | None = conn.scalar(
        query.filter_by(user_id=user_id, experiment_id=experiment.id)
    )
    return variant_index


def _get_assigned_variant(conn: Connection, experiment: StoredExperiment, user_id: str) -> int:
    query = select(variant_overrides.c.variant_index)
    override: int | None = conn.scalar(
        query.filter_by(user_id=user_id, experiment_id=experiment.id)
    )
    return experiment.create_split().get_variant_index(user_id) if override is None else override


def _assign_variant(
    conn: Connection, experiment: StoredExperiment, user_id: str, variant_index: int
) -> bool:
    """Store an override unless the user already has `variant_index`, and return whether it did."""
    if variant_index == _get_assigned_variant(conn, experiment, user_id):
        return False
    values = {"variant_index": variant_index, "position": allocate_positions(conn)}
    upsert = insert(variant_overrides).values(
        user_id=user_id, experiment_id=experiment.id, **values
    )
    conn.execute(
        upsert.on_conflict_do_update(constraint=variant_overrides.primary_key, set_=values)
    )
    return True
