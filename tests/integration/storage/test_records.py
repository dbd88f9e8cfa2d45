import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from warmfm import limits
from warmfm.errors import Conflict, InvalidInput, NotFound
from warmfm.ingest import records, settings
from warmfm.schemas.settings import FieldDefinition
from warmfm.storage.connection import begin_snapshot
from warmfm.storage.records import read_record_page

from tests.integration.storage.queries import (
    get_head_cursor,
    list_ids,
    list_interactions,
    make_event,
    read_batch_since,
    read_record,
    write_events,
    write_records,
)


def get_item_field_types(engine):
    return settings.get_settings_document(engine)["fields"]["item"]["features"]


def test_record_replaces_previous_version_without_normalizing_text(engine):
    write_records(engine, "item", {"id": 7, "title": "old", "attributes": {"a": 1}})
    write_records(
        engine, "item", {"id": "7", "title": "x"}, {"id": 7, "features": {" Brand": "Aster "}}
    )
    assert read_record(engine, "item", "7") == {
        "id": "7",
        "title": None,
        "description": None,
        "features": {" Brand": "Aster "},
        "attributes": {},
        "available": True,
        "published_at": None,
        "expires_at": None,
    }


def test_concurrent_batches_in_opposite_orders_are_atomic_without_deadlock(engine):
    def write_batch(iteration):
        batch = [{"id": id, "title": str(iteration)} for id in range(100)]
        write_events(engine, *(make_event(item=id) for id in range(100)[:: (-1) ** iteration]))
        return write_records(engine, "item", *batch[:: (-1) ** iteration])

    with ThreadPoolExecutor(4) as pool:
        positions = list(pool.map(write_batch, range(12)))
    last_title = str(positions.index(max(positions)))
    assert {read_record(engine, "item", str(id))["title"] for id in (0, 50, 99)} == {last_title}


def test_write_without_available_keeps_item_unavailable(engine):
    write_records(engine, "item", {"id": "a"})
    write_records(
        engine, "item", {"id": "a", "available": False}, write_function=records.patch_records
    )
    write_records(engine, "item", {"id": "a", "title": "synced"})
    write_records(
        engine, "item", {"id": "a", "title": "from a file"}, write_function=records.overlay_records
    )
    assert read_record(engine, "item", "a")["available"] is False


def test_unchanged_record_does_not_advance_log(engine):
    position = write_records(engine, "user", {"id": "u", "features": {"a": "x", "b": True}})
    assert write_records(engine, "user", {"features": {"b": True, "a": "x"}, "id": "u"}) == position
    assert write_records(engine, "user", {"id": "u", "features": {"a": "x", "b": 1}}) > position


def test_a_patch_merges_and_a_file_replaces_field_by_field(engine):
    features = {"Color": "red", "style": {"boho": 0.8, "punk": 1}, "size": "M"}
    patch = {"features": {"color": "blue", "style": {"punk": None, "mod": 2}, "size": None}}
    write_records(
        engine, "item", *({"id": id, "title": "kept", "features": features} for id in "pf")
    )
    write_records(engine, "item", {"id": "p", **patch}, write_function=records.patch_records)
    write_records(engine, "item", {"id": "f", **patch}, write_function=records.overlay_records)
    patched = read_record(engine, "item", "p")
    overlaid = read_record(engine, "item", "f")
    assert patched["features"] == {"color": "blue", "style": {"boho": 0.8, "mod": 2}}
    assert overlaid["features"] == {"color": "blue", "style": {"mod": 2}}
    assert patched["title"] == overlaid["title"] == "kept"


def test_patch_of_unknown_id_rejects_batch(engine):
    write_events(engine, make_event(item="implicit"))
    with pytest.raises(NotFound, match=r"record 1 \(id 'b'\)"):
        write_records(
            engine,
            "item",
            {"id": "implicit", "title": "x"},
            {"id": "b"},
            write_function=records.patch_records,
        )
    assert read_record(engine, "item", "implicit")["title"] is None


def test_patches_cannot_grow_a_record_past_the_limits(engine):
    tags = [str(tag) for tag in range(limits.MAX_FEATURE_VALUES)]
    write_records(engine, "item", {"id": "a", "features": {"tag": tags}})
    with pytest.raises(InvalidInput, match=r"record 0 .* features: more than"):
        write_records(
            engine,
            "item",
            {"id": "a", "features": {"more": "x"}},
            write_function=records.patch_records,
        )
    texts = dict.fromkeys("abcdefghijkl", "x" * limits.MAX_TEXT_CHARACTERS)
    with pytest.raises(InvalidInput, match="larger than"):
        write_records(engine, "item", {"id": "a", "attributes": texts})


def test_only_new_record_restores_deleted_item(engine):
    write_events(engine, make_event())
    records.delete_item(engine, "i")
    write_events(engine, make_event())
    assert list_ids(engine, "item") == []
    assert len(list_interactions(engine)) == 2
    with pytest.raises(NotFound):
        write_records(engine, "item", {"id": "i"}, write_function=records.patch_records)
    with pytest.raises(NotFound):
        records.delete_item(engine, "never")
    write_records(engine, "item", {"id": "i"})
    assert list_ids(engine, "item") == ["i"]


@pytest.mark.parametrize("entity_type", ["item", "user"])
def test_pagination_lists_explicit_and_implicit_ids_once(engine, entity_type):
    write_records(engine, entity_type, *({"id": id} for id in "ac靴"))
    write_events(engine, *(make_event(id, id) for id in "bccde"))
    listed_ids = []
    cursor = None
    with begin_snapshot(engine) as conn:
        for _ in range(3):
            page, cursor = read_record_page(conn, entity_type, 2, cursor)
            listed_ids += [json.loads(record)["id"] for record in page]
        for invalid_cursor in ("!", "AA", "靴", "_w"):
            with pytest.raises(InvalidInput, match="cursor"):
                read_record_page(conn, entity_type, 2, invalid_cursor)
    assert (listed_ids, cursor) == (list("abcde靴"), None)


def test_field_types_are_inferred_from_first_batch(engine):
    first = {"Price": 9, "size": 42, "category_id": 3, "brandId": 1, "paid": 2, "new": True}
    write_records(
        engine, "item", {"id": 1, "features": first}, {"id": 2, "features": {"size": "M"}}
    )
    write_records(engine, "item", {"id": 1, "features": {"price": "12.5", "size": 40}}, {"id": 2})
    field_types = get_item_field_types(engine)
    assert [name for name, kind in field_types.items() if kind == "number"] == ["paid", "price"]
    assert len(field_types) == 6


def test_import_sets_types_of_new_fields_only(engine):
    write_records(engine, "item", {"id": 1, "features": {"price": 9}})
    inferred_fields = [
        FieldDefinition("item", "features", name, "category") for name in ("price", "size")
    ]
    records.overlay_records(
        engine, "item", [{"id": "2", "features": {"size": 42}}], inferred_fields
    )
    assert get_item_field_types(engine) == {"price": "number", "size": "category"}


def test_text_in_number_field_is_rejected_until_type_is_changed(engine):
    write_records(engine, "item", {"id": 1, "features": {"size": 42}})
    with pytest.raises(InvalidInput, match=r"record 0 .* features.size") as error_info:
        write_records(engine, "item", {"id": 2, "features": {"size": "M"}})
    settings.update_settings(engine, json.loads(str(error_info.value).partition(" with ")[2][:-1]))
    write_records(engine, "item", {"id": 2, "features": {"size": "M"}})
    assert get_item_field_types(engine) == {"size": "category"}


def test_the_number_of_fields_is_limited(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FIELDS", 2)
    with pytest.raises(InvalidInput, match="'c' exceeds"):
        write_records(engine, "item", *({"id": name, "attributes": {name: 1}} for name in "abc"))


def test_a_new_type_can_be_used_at_once_and_not_removed_once_used(engine):
    cursor = get_head_cursor(engine)
    current_settings, _ = settings.update_settings(
        engine, {"types": {"refund": {"weight": 0}, "click": None}}
    )
    assert current_settings["types"]["refund"] == {
        "weight": 0,
        "hides": "auto",
        "retention_days": None,
    }
    assert "click" not in current_settings["types"]
    assert write_events(engine, make_event(type="refund")).accepted_count == 1
    with pytest.raises(Conflict, match="refund"):
        settings.update_settings(engine, {"types": {"refund": None}})
    assert "refund" in read_batch_since(engine, cursor).settings.types


def test_writing_back_current_settings_does_not_advance_log(engine):
    write_records(engine, "item", {"id": 1, "features": {"size": 42}})
    current_settings, position = settings.update_settings(
        engine, {"retrain": {"every_hours": None}}
    )
    assert current_settings["retrain"]["every_hours"] is None
    settings.update_settings(engine, {"retrain": {"growth": 0.5}})
    current_settings = settings.get_settings_document(engine)
    assert current_settings["retrain"] == {"automatic": True, "growth": 0.5, "every_hours": None}
    assert settings.update_settings(engine, current_settings) == (current_settings, position + 1)


@pytest.mark.parametrize(
    "patch",
    [
        {"tpyes": {}},
        {"types": {"x": {"weight": float("nan")}}},
        {"types": {"x\0": {"weight": 1}}},
        {"rating": {"liked_from": 9}},
        {"fields": {"item": {"features": {"size": "text"}}}},
        {"fields": {"item": {"features": {"\0": "number"}}}},
    ],
)
def test_invalid_settings_are_rejected(engine, patch):
    with pytest.raises(InvalidInput, match=next(iter(patch))):
        settings.update_settings(engine, patch)
