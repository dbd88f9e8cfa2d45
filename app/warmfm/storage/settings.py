"""The stored settings and field definitions."""

from collections.abc import Sequence
from functools import lru_cache

import orjson
from sqlalchemy import Connection, select, update
from sqlalchemy.dialects.postgresql import insert

from warmfm.schemas.settings import FieldDefinition, Settings
from warmfm.storage.connection import get_driver_connection
from warmfm.storage.schema import fields, settings

# Documents without a version hold `rating.liked_from` and `hides: true` even if they were never
# set.
_DOCUMENT_VERSION = 2
_UNVERSIONED_DEFAULT_LIKED_FROM = 4


def read_settings(conn: Connection) -> Settings:
    [(document,)] = get_driver_connection(conn).execute(
        "SELECT document::text FROM settings", prepare=True
    )
    return _parse_settings(document)


def write_settings(conn: Connection, new_settings: Settings) -> None:
    document = new_settings.dump_without_derived() | {"version": _DOCUMENT_VERSION}
    conn.execute(update(settings).values(document=document))


@lru_cache(maxsize=1)
def _parse_settings(document: str) -> Settings:
    values = orjson.loads(document)
    is_unversioned = values.pop("version", None) is None
    rating = values.get("rating", {})
    if is_unversioned and rating.get("liked_from") == _UNVERSIONED_DEFAULT_LIKED_FROM:
        del rating["liked_from"]
    for interaction_type in values.get("types", {}).values():
        if is_unversioned and interaction_type.get("hides"):
            del interaction_type["hides"]
    return Settings.model_validate(values)


def read_fields(conn: Connection, after_position: int = -1) -> list[FieldDefinition]:
    """Return the fields stored after `after_position`, oldest first."""
    columns = fields.c.entity, fields.c.section, fields.c.name, fields.c.kind
    query = (
        select(*columns)
        .where(fields.c.position > after_position)
        .order_by(fields.c.position, *columns)
    )
    return [FieldDefinition(*row) for row in conn.execute(query)]


def write_fields(conn: Connection, definitions: Sequence[FieldDefinition], position: int) -> None:
    """Upsert `definitions`. An existing field keeps its position and takes the new kind."""
    if not definitions:
        return
    rows = [
        {"entity": entity, "section": section, "name": name, "kind": kind, "position": position}
        for entity, section, name, kind in definitions
    ]
    statement = insert(fields)
    upsert = statement.on_conflict_do_update(
        constraint=fields.primary_key, set_={"kind": statement.excluded.kind}
    )
    conn.execute(upsert, rows)
