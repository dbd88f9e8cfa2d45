"""Keeps secrets out of imported records, and personal data out of their features."""

from typing import Any

from warmfm.files.records.type_inference import FieldTypeLookup
from warmfm.files.sensitive import is_personal, is_personal_value, is_secret, remove_secrets
from warmfm.files.staging_table import StagingTable


def sanitize_object(table: StagingTable, value: Any) -> Any:
    """Return the JSON `value` without secret keys, and notes each in `table`."""

    def add_note(key: str) -> None:
        if (note := f"The key {key!r} holds a secret, and is not imported.") not in table.notes:
            table.notes.append(note)

    return value if table.is_export else remove_secrets(value, table.options.subject, add_note)


def move_personal_features(
    record: dict[str, Any], subject: str, get_field_type: FieldTypeLookup, feature_columns: set[str]
) -> None:
    """Move the keys of a `features` object that identify a person to `attributes`."""
    features = record.get("features") or {}
    for name, value in list(features.items()):
        has_personal_value = subject == "users" and is_personal_value(value)
        if name in feature_columns or not (has_personal_value or is_personal(name, subject)):
            continue
        record.setdefault("attributes", {}).setdefault(name, features.pop(name))
        if get_field_type("features", name):
            features[name] = None


def list_stale_fields(
    table: StagingTable, imported_features: set[str], get_field_type: FieldTypeLookup
) -> list[tuple[str, str]]:
    """The sections and names under which an earlier import stored this file's sensitive columns."""
    subject = table.options.subject
    stale_fields = []
    for name in table.column_names:
        if name in imported_features:
            continue
        if (is_secret(name, subject) or is_personal(name, subject)) and get_field_type(
            "features", name
        ):
            stale_fields.append(("features", name))
        if is_secret(name, subject) and get_field_type("attributes", name):
            stale_fields.append(("attributes", name))
    return stale_fields
