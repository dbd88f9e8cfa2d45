"""Appends the records of a field to the log again, after a change of the field's kind."""

from collections.abc import Sequence
from typing import get_args

from sqlalchemy import Connection

from warmfm.schemas.settings import Entity, FieldDefinition
from warmfm.schemas.validators import normalize_text
from warmfm.storage.connection import get_driver_connection
from warmfm.storage.log_head import allocate_positions, lock_log

_SELECT_FEATURE_NAMES = "SELECT DISTINCT json_object_keys(record::json->'features') FROM {table}"
_REPOSITION_RECORDS = """
UPDATE {table} SET position = %(head)s + ordinal
FROM (
    SELECT id, row_number() OVER (ORDER BY position) AS ordinal FROM {table}
    WHERE %(features)s::text[] <> '{{}}' AND record::jsonb->'features' ?| %(features)s::text[]
    OR %(attributes)s::text[] <> '{{}}' AND record::jsonb->'attributes' ?| %(attributes)s::text[]
) AS matches
WHERE {table}.id = matches.id
"""


def reposition_records(conn: Connection, fields: Sequence[FieldDefinition]) -> int:
    """Give a new position to each record that has one of `fields`. Return the head position."""
    head_position = lock_log(conn)
    for entity in get_args(Entity):
        if not (entity_fields := [field for field in fields if field.entity == entity]):
            continue
        table = f"{entity}s"
        feature_names = {field.name for field in entity_fields if field.section == "features"}
        parameters = {
            "head": head_position,
            "features": _find_spellings(conn, table, feature_names) if feature_names else [],
            "attributes": [field.name for field in entity_fields if field.section == "attributes"],
        }
        statement = _REPOSITION_RECORDS.format(table=table)
        record_count = get_driver_connection(conn).execute(statement, parameters).rowcount
        head_position = allocate_positions(conn, record_count)
    return head_position


def _find_spellings(conn: Connection, table: str, feature_names: set[str]) -> list[str]:
    """Return the stored keys that normalize to `feature_names`. SQL has no equal case folding."""
    rows = get_driver_connection(conn).execute(_SELECT_FEATURE_NAMES.format(table=table))
    return [key for (key,) in rows if normalize_text(key) in feature_names]
