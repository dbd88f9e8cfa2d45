"""Resolves the name of an item field: a feature, an attribute, or a dotted path in an attribute."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rapidfuzz import process

from warmfm import limits
from warmfm.dataset.attribute_index import AVAILABILITY_TIME_FIELDS, VALUE_TYPES, ColumnKey, Section
from warmfm.dataset.catalog import ItemCatalog
from warmfm.dataset.tokenizer import Record
from warmfm.errors import InvalidInput
from warmfm.schemas.scenarios import StoredValue
from warmfm.schemas.validators import normalize_text

ID_KEY = ColumnKey("item", "id", "text")  # it has no column: ids are in the catalog's vocabulary
RECORD_KEYS = ("id", "title", "description", "available", *AVAILABILITY_TIME_FIELDS)
_MAX_SUGGESTIONS = 5


class UnknownField(InvalidInput):
    def __init__(self, name: str, json_path: str, catalog: ItemCatalog) -> None:
        name = name[:200]
        known_names = sorted({known for _, known in catalog.field_types})
        matches = process.extract(normalize_text(name), known_names, limit=_MAX_SUGGESTIONS)
        suggestions = ", ".join(repr(known) for known, _, _ in matches)
        hint = f"; the closest names are {suggestions}" if suggestions else ""
        super().__init__(f"{json_path}: no item has ever had the field {name!r}{hint}")


def find_column_keys(catalog: ItemCatalog, name: str) -> list[ColumnKey]:
    """Return the keys of everything that `name` can denote, or none if it is unknown.

    A dotted path is known if it starts with a known attribute.
    """
    keys = [ColumnKey("item", name, "time")] if name in AVAILABILITY_TIME_FIELDS else []
    feature_name = normalize_text(name)
    if kind := catalog.field_types.get(("features", feature_name)):
        keys.append(ColumnKey("features", feature_name, "number" if kind == "number" else "text"))
    if ("attributes", name) in catalog.field_types:
        keys += [ColumnKey("attributes", name, value_type) for value_type in VALUE_TYPES]
    if "." in name and any(
        character == "." and ("attributes", name[:index]) in catalog.field_types
        for index, character in enumerate(name[: limits.MAX_NAME_CHARACTERS + 1])
    ):
        keys += [ColumnKey("nested", name, value_type) for value_type in VALUE_TYPES]
    return keys


def check_record_fields(catalog: ItemCatalog, names: Collection[str], json_path: str) -> None:
    """Raise InvalidInput unless each of `names` is a field that a record can hold."""
    for name in names:
        if name not in RECORD_KEYS and not find_column_keys(catalog, name):
            raise UnknownField(name, json_path, catalog)


def iterate_field_values(record: Record, name: str) -> Iterator[tuple[Section, Any]]:
    """Yield the section and the JSON value of each part of `record` that `name` denotes."""
    if name in RECORD_KEYS and record.get(name) is not None:
        yield "item", record[name]
    feature_name = normalize_text(name)
    for key, value in (record.get("features") or {}).items():
        if normalize_text(key) == feature_name:
            yield "features", value
    for value in _iterate_path_values(record.get("attributes"), name):
        yield "attributes", value


def _iterate_path_values(container: Any, path: str) -> Iterator[Any]:
    if isinstance(container, list):
        for element in container:
            yield from _iterate_path_values(element, path)
    elif isinstance(container, dict):
        for key, value in container.items():
            if key == path:
                yield value
            elif path.startswith(f"{key}."):
                yield from _iterate_path_values(value, path[len(key) + 1 :])


class FieldSelector:
    """Reduces records to the fields `names`, each at its original position."""

    def __init__(self, catalog: ItemCatalog, names: Collection[str]) -> None:
        if not isinstance(names, StoredValue):
            check_record_fields(catalog, names, "fields")
        self._names = set(names)
        self._feature_names = set(map(normalize_text, names))
        self._parent_paths = {
            name[:index] for name in names for index in range(len(name)) if name[index] == "."
        }

    def select_fields(self, record: Mapping[str, Any]) -> dict[str, Any]:
        selected = {key: record[key] for key in RECORD_KEYS if key in self._names and key in record}
        features = {
            key: value
            for key, value in (record.get("features") or {}).items()
            if normalize_text(key) in self._feature_names
        }
        attributes = self._select_paths(record.get("attributes") or {}, "")
        return selected | {"features": features, "attributes": attributes}

    def _select_paths(self, container: Any, prefix: str) -> Any:
        if isinstance(container, list):
            return list(filter(None, (self._select_paths(entry, prefix) for entry in container)))
        selected = {}
        for key, value in container.items() if isinstance(container, dict) else ():
            if (path := prefix + key) in self._names:
                selected[key] = value
            elif path in self._parent_paths and (part := self._select_paths(value, f"{path}.")):
                selected[key] = part
        return selected
