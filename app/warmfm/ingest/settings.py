"""Reads and updates the settings, together with the field types."""

from collections import Counter
from typing import Annotated, Any, get_args

from pydantic import Field, PlainValidator, ValidationError
from sqlalchemy import Connection, Engine

from warmfm import limits
from warmfm.errors import Conflict, InvalidInput
from warmfm.schemas.records import apply_merge_patch, format_validation_error
from warmfm.schemas.settings import Entity, FieldDefinition, Kind, Section, Settings
from warmfm.schemas.validators import check_name, normalize_text
from warmfm.storage import changes, event_log, field_changes, interactions, settings
from warmfm.storage.connection import begin_snapshot, begin_transaction

Document = dict[str, Any]
_Name = Annotated[str, PlainValidator(check_name)]


class _PatchedSettings(Settings):
    fields: dict[Entity, dict[Section, dict[_Name, Kind]]] = Field(exclude=True)


def get_settings_document(engine: Engine) -> Document:
    with begin_snapshot(engine) as conn:
        return _build_document(conn)


def update_settings(engine: Engine, patch: Document) -> tuple[Document, int]:
    """Apply a JSON merge patch. Return the new settings, and the position of the write."""
    # Proving that a type is unused scans the log, which must not happen under the write lock.
    with begin_snapshot(engine) as conn:
        current_settings = settings.read_settings(conn)
        removed_types = _check_removed_types(
            conn, current_settings, _apply_patch(current_settings, patch), {}
        )
        checked_positions = dict.fromkeys(removed_types, event_log.get_head_position(conn))
    with begin_transaction(engine) as conn:
        position = event_log.lock_log(conn)
        current_settings = settings.read_settings(conn)
        patched = _apply_patch(current_settings, patch)
        known_types = {field[:3]: field.kind for field in settings.read_fields(conn)}
        changed_fields = _find_changed_fields(known_types, patched)
        is_changed = patched.dump_without_derived() != current_settings.dump_without_derived()
        if is_changed or changed_fields:
            _check_removed_types(conn, current_settings, patched, checked_positions)
            settings.write_settings(conn, patched)
            settings.write_fields(conn, changed_fields, changes.append_marker(conn, "settings"))
            used_fields = [field for field in changed_fields if field[:3] in known_types]
            position = field_changes.reposition_records(conn, used_fields)
        return _build_document(conn), position


def _build_document(conn: Connection) -> Document:
    field_types: Document = {
        entity: {section: {} for section in get_args(Section)} for entity in get_args(Entity)
    }
    for field in settings.read_fields(conn):
        field_types[field.entity][field.section][field.name] = field.kind
    return {**settings.read_settings(conn).model_dump(mode="json"), "fields": field_types}


def _apply_patch(current_settings: Settings, patch: Document) -> _PatchedSettings:
    if patch.get("rating") == current_settings.rating.model_dump():
        # Sending back the settings document must not turn a derived `liked_from` into a set one.
        patch = patch | {"rating": {}}
    try:
        patched = apply_merge_patch(current_settings.dump_without_derived(), patch)
        patched["fields"] = patch.get("fields", {})
        # A merge patch would remove it and restore the default, but null means "never".
        if isinstance(retrain := patch.get("retrain"), dict) and "every_hours" in retrain:
            patched["retrain"]["every_hours"] = retrain["every_hours"]
        return _PatchedSettings.model_validate(patched)
    except ValidationError as error:
        raise InvalidInput(format_validation_error(error)) from None
    except RecursionError:
        raise InvalidInput("The patch is nested too deeply.") from None


def _find_changed_fields(
    known_types: dict[tuple[Entity, Section, str], Kind], patched: _PatchedSettings
) -> list[FieldDefinition]:
    requested_types = {
        (entity, section, normalize_text(name) if section == "features" else name): kind
        for entity, sections in patched.fields.items()
        for section, field_types in sections.items()
        for name, kind in field_types.items()
    }
    field_counts = Counter(entity for entity, _, _ in known_types | requested_types)
    if max(field_counts.values(), default=0) > limits.MAX_FIELDS:
        raise InvalidInput(f"fields: more than {limits.MAX_FIELDS:,}")
    return [
        FieldDefinition(*key, kind)
        for key, kind in requested_types.items()
        if known_types.get(key) != kind
    ]


def _check_removed_types(
    conn: Connection,
    current_settings: Settings,
    patched: Settings,
    checked_positions: dict[str, int],
) -> set[str]:
    """Return the removed types. Raise Conflict if one occurs past its `checked_positions` entry."""
    removed_types = current_settings.types.keys() - patched.types.keys()
    for type_name in removed_types:
        if interactions.has_type(conn, type_name, checked_positions.get(type_name, 0)):
            raise Conflict(
                f"types.{type_name}: stored interactions use it. Set its weight to 0 instead."
            )
    return removed_types
