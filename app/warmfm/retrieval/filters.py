"""The filter language, evaluated on attribute columns into a mask of items."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import orjson

from warmfm import limits
from warmfm.dataset.attribute_index import AttributeColumn, ColumnKey
from warmfm.dataset.catalog import ItemCatalog
from warmfm.dataset.tokenizer import Record
from warmfm.errors import InvalidInput
from warmfm.retrieval import filter_values
from warmfm.retrieval.fields import ID_KEY, UnknownField, find_column_keys, iterate_field_values
from warmfm.retrieval.filter_values import TypeMismatch
from warmfm.retrieval.masks import ItemMask
from warmfm.schemas.scenarios import FilterConjunction, StoredValue

_RANGE_OPERATORS = ("$lt", "$lte", "$gt", "$gte")
_OPERATORS = ("$eq", "$ne", "$in", "$nin", "$all", *_RANGE_OPERATORS, "$exists", "$not")


class _Field(NamedTuple):
    """`columns` holds those of `keys` for which some item has a value."""

    keys: list[ColumnKey]
    columns: dict[ColumnKey, AttributeColumn]


class _ContextValue(NamedTuple):
    """A value of the context item. One of the wrong type is no error, and matches nothing."""

    value: str | float


class FilterEvaluator:
    """Evaluates the filters of one request, which share the limits on conditions and values.

    `$item` refers to the first of `item_ids`. If `is_stored`, a comparison with an unknown field
    or with a field of another type is no error, and matches nothing.
    """

    def __init__(
        self, catalog: ItemCatalog, item_ids: Sequence[str] | None = None, is_stored: bool = False
    ) -> None:
        self._catalog = catalog
        self._item_ids = item_ids
        self._is_stored = is_stored
        self._condition_count = 0
        self._value_count = 0

    def evaluate_filter(self, filter: Any, json_path: str = "filter", depth: int = 1) -> ItemMask:
        """Return the items that match. `json_path` prefixes error messages."""
        if isinstance(filter, FilterConjunction):
            layers = (self.evaluate_filter(layer, json_path, depth) for layer in filter["$and"])
            return self._intersect_masks(layers)
        if isinstance(filter, StoredValue) and not self._is_stored:
            evaluator = FilterEvaluator(self._catalog, self._item_ids, is_stored=True)
            return evaluator.evaluate_filter(filter, json_path)
        if not isinstance(filter, dict):
            raise InvalidInput(f"{json_path}: a filter is an object")
        return self._intersect_masks(
            self._evaluate_entry(name, operand, json_path, depth)
            for name, operand in filter.items()
        )

    def _evaluate_entry(self, name: str, operand: Any, json_path: str, depth: int) -> ItemMask:
        self._check_limits(json_path, depth)
        json_path = f"{json_path}.{name[: limits.MAX_NAME_CHARACTERS]}"
        if name == "$not":
            return ~self.evaluate_filter(operand, json_path, depth + 1)
        if name in ("$and", "$or"):
            masks = (
                self._evaluate_branch(element, json_path, depth + 1)
                for element in _require_list(operand, json_path)
            )
            if name == "$and":
                return self._intersect_masks(masks)
            return ~self._intersect_masks(~mask for mask in masks)
        if name.startswith("$"):
            raise InvalidInput(f"{json_path}: expected a field, $and, $or or $not")
        keys = self._resolve_keys(name, json_path)
        field = _Field(keys, self._catalog.attribute_index.find_columns(keys))
        return self._evaluate_field(field, operand, json_path, depth)

    def _evaluate_branch(self, filter: Any, json_path: str, depth: int) -> ItemMask:
        if not filter:
            self._check_limits(json_path, depth)
        return self.evaluate_filter(filter, json_path, depth)

    def _resolve_keys(self, name: str, json_path: str) -> list[ColumnKey]:
        keys = find_column_keys(self._catalog, name) + [ID_KEY] * (name == "id")
        if not keys and not self._is_stored:
            raise UnknownField(name, json_path, self._catalog)
        return keys

    def _evaluate_field(self, field: _Field, operand: Any, json_path: str, depth: int) -> ItemMask:
        if not isinstance(operand, dict) or _is_item_reference(operand):
            return self._match_values(field, self._expand_values([operand], json_path), json_path)
        if not operand:
            raise InvalidInput(f"{json_path}: expected a value, or one of {' '.join(_OPERATORS)}")
        return self._intersect_masks(
            self._evaluate_operator(field, name, value, f"{json_path}.{name}", depth)
            for name, value in operand.items()
        )

    def _evaluate_operator(
        self, field: _Field, name: str, operand: Any, json_path: str, depth: int
    ) -> ItemMask:
        if name == "$exists":
            if not isinstance(operand, bool):
                raise InvalidInput(f"{json_path}: expected true or false")
            return self._match_present(field) if operand else ~self._match_present(field)
        if name == "$not":
            self._check_limits(json_path, depth + 1)
            return ~self._evaluate_field(field, operand, json_path, depth + 1)
        if name not in _OPERATORS:
            raise InvalidInput(
                f"{json_path[:300]}: unknown operator; use one of {' '.join(_OPERATORS)}"
            )
        takes_list = name in ("$in", "$nin", "$all") and not _is_item_reference(operand)
        operands = _require_list(operand, json_path) if takes_list else [operand]
        values = self._expand_values(operands, json_path)
        if name in _RANGE_OPERATORS:
            return self._match_range(field, name, values, json_path)
        if name == "$all":
            self._check_limits(json_path, depth, len(values))
            masks = (self._match_values(field, [value], json_path) for value in values)
            return self._intersect_masks(masks) if values else ItemMask.create_empty(self._catalog)
        mask = self._match_values(field, values, json_path)
        return ~mask if name in ("$ne", "$nin") else mask

    def _expand_values(self, operands: list[Any], json_path: str) -> list[Any]:
        """Return `operands`, with each `$item` replaced by all of that field's values."""
        values: list[Any] = []
        for operand in operands:
            if _is_item_reference(operand):
                self._check_limits(json_path, 1)
                expansion = self._read_context_values(operand["$item"], f"{json_path}.$item")
            else:
                expansion = [operand]
            values += expansion
            self._value_count += len(expansion)
            if self._value_count > limits.MAX_FILTER_VALUES:
                raise InvalidInput(f"{json_path}: more than {limits.MAX_FILTER_VALUES:,} values")
        return values

    def _read_context_values(self, name: Any, json_path: str) -> list[_ContextValue]:
        if not isinstance(name, str):
            raise InvalidInput(f"{json_path}: expected the name of a field")
        keys = self._resolve_keys(name, json_path)
        if not self._item_ids:
            raise InvalidInput(f"item_ids: required by {json_path}")
        return [
            _ContextValue(value)
            for section, field_value in iterate_field_values(self._context_record, name)
            if section != "item" or any(key.section == "item" for key in keys)
            for value in _list_scalars(field_value, has_weights=section == "features")
        ]

    @cached_property
    def _context_record(self) -> Record:
        item_id = self._item_ids[0] if self._item_ids else None
        item_index = self._catalog.ids.find_index(item_id)
        record = self._catalog.get_record(item_index) if item_index >= 0 else None
        return dict(orjson.loads(record or b"{}"), id=item_id)

    def _match_values(self, field: _Field, values: list[Any], json_path: str) -> ItemMask:
        mask = ItemMask.create_empty(self._catalog)
        if None in values:
            mask = ~self._match_present(field)
        ids = []
        values_by_key: dict[ColumnKey, list[float]] = {}
        for operand in values:
            value = operand.value if isinstance(operand, _ContextValue) else operand
            if value is None:
                continue
            if not isinstance(value, str | int | float):
                raise InvalidInput(
                    f"{json_path}: expected a text, number or boolean; lists go in $in or $all"
                )
            try:
                encoded = filter_values.encode_for_columns(field.keys, value, json_path)
            except TypeMismatch:
                if self._is_mismatch_allowed(operand):
                    continue
                raise
            for key, encoded_value in encoded:
                if key in field.columns:
                    values_by_key.setdefault(key, []).append(encoded_value)
                elif key is ID_KEY:
                    ids.append(filter_values.format_exact_text(value))
        for key, encoded_values in values_by_key.items():
            field.columns[key].match_values(encoded_values, mask.values)
        return mask.add_items(self._catalog.ids.find_known_indices(ids)) if ids else mask

    def _match_range(self, field: _Field, name: str, values: list[Any], json_path: str) -> ItemMask:
        if not self._is_stored and all(key.value_type == "text" for key in field.keys):
            raise InvalidInput(f"{json_path}: this field holds categories, which have no order")
        bounds_by_key: dict[ColumnKey, list[float]] = {}
        for operand in values:
            value = operand.value if isinstance(operand, _ContextValue) else operand
            try:
                bounds = filter_values.encode_bounds(field.keys, [*field.columns], value, json_path)
            except TypeMismatch:
                if self._is_mismatch_allowed(operand):
                    continue
                raise
            for key, bound in bounds:
                bounds_by_key.setdefault(key, []).append(bound)
        mask = ItemMask.create_empty(self._catalog)
        for key in bounds_by_key.keys() & field.columns.keys():
            low, high = filter_values.convert_to_interval(name, bounds_by_key[key])
            field.columns[key].match_range(low, high, mask.values)
        return mask

    def _is_mismatch_allowed(self, operand: Any) -> bool:
        return self._is_stored or isinstance(operand, _ContextValue)

    def _match_present(self, field: _Field) -> ItemMask:
        mask = ItemMask.create_empty(self._catalog)
        if ID_KEY in field.keys:
            return ~mask
        for column in field.columns.values():
            column.match_range(-math.inf, math.inf, mask.values)
        return mask

    def _intersect_masks(self, masks: Iterator[ItemMask]) -> ItemMask:
        if (first_mask := next(masks, None)) is None:
            return ~ItemMask.create_empty(self._catalog)
        return reduce(operator.and_, masks, first_mask)

    def _check_limits(self, json_path: str, depth: int, condition_count: int = 1) -> None:
        self._condition_count += condition_count
        if depth > limits.MAX_FILTER_DEPTH:
            raise InvalidInput(f"{json_path}: nested more than {limits.MAX_FILTER_DEPTH} deep")
        if self._condition_count > limits.MAX_FILTER_CONDITIONS:
            raise InvalidInput(f"{json_path}: more than {limits.MAX_FILTER_CONDITIONS} conditions")


def _is_item_reference(operand: Any) -> bool:
    return isinstance(operand, dict) and operand.keys() == {"$item"}


def _list_scalars(value: Any, has_weights: bool) -> list[str | float]:
    """Return what a filter can match in a field: a scalar, a list's scalars or an object's keys."""
    if isinstance(value, dict):
        return [key for key, weight in value.items() if weight or not has_weights]
    elements = value if isinstance(value, list) else [value]
    return [element for element in elements if isinstance(element, str | int | float)]


def _require_list(operand: Any, json_path: str) -> list[Any]:
    if not isinstance(operand, list):
        raise InvalidInput(f"{json_path}: expected a list")
    return operand
