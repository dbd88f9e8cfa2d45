import time

import pytest
from pydantic import TypeAdapter, ValidationError
from warmfm import limits
from warmfm.schemas.records import (
    Features,
    Id,
    Interaction,
    Item,
    apply_merge_patch,
    format_validation_error,
)
from warmfm.schemas.timestamps import format_time, parse_time
from warmfm.schemas.validators import format_category

INTERACTIONS_ADAPTER = TypeAdapter(list[Interaction])
ITEMS_ADAPTER = TypeAdapter(list[Item])


def make_nested_list(depth):
    return [make_nested_list(depth - 1)] if depth else 1


def get_validation_message(adapter, valid_record, fields):
    with pytest.raises(ValidationError) as error:
        adapter.validate_python([valid_record, valid_record | fields])
    return format_validation_error(error.value)


def test_integer_id_is_converted_to_decimal_string():
    assert [TypeAdapter(Id).validate_python(id) for id in (7, "7", "007")] == ["7", "7", "007"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("user_id", id) for id in ("", "a\0", "\ud800", "x" * 257, 10**300, True, 1.5, None)),
        *(("value", value) for value in (float("nan"), float("inf"), 1e39, 10**400, "5", True)),
        *(
            ("timestamp", value)
            for value in ("2099-01-01T00:00:00Z", "1899-01-01", float("nan"), 10**400)
        ),
        *(
            ("timestamp", value)
            for value in ("yesterday", "0001-01-01T00:00:00+23:00", True, "\ud800")
        ),
        ("type", "a\0"),
        ("attributes", {"a": make_nested_list(limits.MAX_NESTING_DEPTH + 1)}),
        ("attributes", {"a": {"\0": 1}}),
        ("attributes", {"a": [2**64]}),
        ("attributes", {"a": [[]] * (limits.MAX_ATTRIBUTE_VALUES + 1)}),
        ("colour", "red"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_invalid_interaction_error_names_record_and_field(field, value):
    valid_record = {"user_id": "u", "item_id": "i"}
    assert get_validation_message(INTERACTIONS_ADAPTER, valid_record, {field: value}).startswith(
        f"record 1: {field}: "
    )


@pytest.mark.parametrize(
    "value",
    [float("nan"), 1e39, 2**63, "a\0", "\udfff", [[1]], [None], {"t": 1e30}, {"t": -1}, {"t": "1"}],
    ids=ascii,
)
def test_invalid_feature_error_names_field(value):
    message = get_validation_message(ITEMS_ADAPTER, {"id": 1}, {"features": {"price": value}})
    assert message.startswith("record 1: features: field 'price': ")


def test_long_tag_lists_and_extreme_dates_are_accepted():
    item = {"id": "a", "features": {"tag": list(range(1_000))}, "published_at": "1605-01-16"}
    (valid,) = ITEMS_ADAPTER.validate_python([item | {"expires_at": "9999-12-31T23:59:59.999Z"}])
    assert valid["published_at"] == "1605-01-16T00:00:00Z"
    assert valid["expires_at"] == "9999-12-31T23:59:59Z"


def test_small_clock_skew_is_accepted():
    future_event = {"user_id": "u", "item_id": "i", "timestamp": time.time() + 3}
    assert INTERACTIONS_ADAPTER.validate_python([future_event]) == [future_event]


@pytest.mark.parametrize(
    "value",
    ["2024-01-04t10:00:00z", "2024-01-04 10:00", "1704362400", 1704362400e3, 1704362400 * 10**9],
)
def test_common_timestamp_formats_are_parsed(value):
    assert format_time(parse_time(value)) == "2024-01-04T10:00:00Z"


def test_null_features_are_dropped():
    assert TypeAdapter(Features).validate_python({"a": None, "b": {"x": None}}) == {"b": {}}


def test_equivalent_values_normalize_to_same_category():
    assert {format_category(value) for value in (42, 42.0, " 42")} == {"42"}
    assert format_category(True) == format_category("TRUE") == "true"
    assert format_category("Bo\u0308hm") == format_category("B\u00d6HM")


def test_merge_patch_does_not_mutate_target():
    target = {"a": {"b": 1, "c": [1]}, "d": 1}
    assert apply_merge_patch(target, {"a": {"b": None, "c": [2]}, "d": {"e": None}}) == {
        "a": {"c": [2]},
        "d": {},
    }
    assert target == {"a": {"b": 1, "c": [1]}, "d": 1}
