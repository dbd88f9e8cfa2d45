"""Storing vendor events: sign-ins, cancellations and erasures, in any order of arrival."""

import random
from itertools import batched, permutations

import pytest
from sqlalchemy import text
from warmfm.errors import InvalidInput
from warmfm.files.options import ImportOptions
from warmfm.ingest import file_import, users
from warmfm.ingest.webhook_calls import write_call_batches
from warmfm.storage.connection import begin_snapshot, begin_transaction

from tests.integration.storage.queries import (
    list_interactions,
    list_user_items,
    make_event,
    write_events,
    write_records,
)
from tests.vendor_events import (
    format_json_lines,
    format_minute,
    make_call,
    make_ga4_row,
    make_order,
    make_track,
    make_view,
    mutate_event,
)


@pytest.fixture
def import_records(engine, tmp_path):
    def write_and_import(records, subject="interactions"):
        (path := tmp_path / "events.jsonl").write_text(format_json_lines(records))
        with file_import.prepare_import(engine, path, ImportOptions(subject)) as prepared:
            return prepared.store_rows(lambda row_count: None)

    return write_and_import


def post_calls(engine, *calls):
    return write_call_batches(engine, [calls])[0]


def post_each(engine, calls):
    for call in calls:
        assert not post_calls(engine, call)["invalid"]


def list_pairs(engine):
    return sorted((row["user_id"], row["item_id"]) for row in list_interactions(engine))


def count_rows(engine, table):
    with begin_snapshot(engine) as conn:
        return conn.scalar(text(f"SELECT count(*) FROM {table}"))


def clear_events(engine):
    with begin_transaction(engine) as conn:
        for table in ("interactions", "merges", "cancellations"):
            conn.execute(text(f"DELETE FROM {table}"))


@pytest.mark.parametrize("is_file_first", [True, False])
def test_call_from_a_file_and_from_the_webhook_counts_once(engine, import_records, is_file_first):
    calls = [
        make_view("a", 0, visitor="device"),
        make_view("b", 1, "u", "device") | {"messageId": None},
        make_order("Order Completed", 2, "u", "device", a=1, b=2),
    ]
    if is_file_first:
        assert import_records(calls).duplicate_count == 0
    else:
        post_each(engine, calls)
    stored_rows = list_interactions(engine)
    assert [
        (row["user_id"], row["type"], row["value"], row["quantity"]) for row in stored_rows
    ] == [
        *[("u", "view", None, 1)] * 2,
        ("u", "purchase", 2.5, 1),
        ("u", "purchase", 2.5, 2),
    ]
    assert import_records(calls).duplicate_count == post_calls(engine, *calls)["duplicates"] == 4
    assert list_interactions(engine) == stored_rows


def test_ga4_export_merges_and_refunds(engine, import_records):
    order = {"ecommerce": {"transaction_id": "o1"}}
    rows = [
        make_ga4_row("refund", 9, "u", items=[{"item_id": "c", "quantity": "1"}], **order),
        make_ga4_row("view_item", 10, items=[{"item_id": "later"}]),
        make_ga4_row("view_item", 0, items=[{"item_id": "a"}]),
        make_ga4_row("purchase", 1, items=[{"item_id": "b"}, {"item_id": "c"}], **order),
        make_ga4_row("login", 2, "u"),
    ]
    for expected_duplicate_count in (0, 3):
        result = import_records(rows)
        assert (result.duplicate_count, result.cancelled_count) == (expected_duplicate_count, 1)
        assert list_pairs(engine) == [("1.2", "later"), ("u", "a"), ("u", "b")]


def test_shared_device_in_every_order(engine):
    calls = [
        make_view("a", 0, visitor="device"),
        make_call("identify", 1, "first", "device"),
        make_view("b", 2, visitor="device"),
        make_call("alias", 3, "second", previousId="device"),
    ]
    for ordered_calls in permutations(calls):
        clear_events(engine)
        post_each(engine, [make_view("own", 0.5, "second"), *ordered_calls])
        assert list_pairs(engine) == [("first", "a"), ("second", "b"), ("second", "own")]


@pytest.mark.parametrize("seed", range(4))
def test_shuffled_and_repeated_calls_match_the_reference(engine, seed):
    generator = random.Random(seed)
    accounts = [None, None, None, "u1", "u2"]
    events = [(generator.choice(accounts), f"d{generator.randrange(3)}") for _ in range(60)]
    expected_pairs = []
    for index, (_, device) in enumerate(events):
        later_users = (user for user, other in events[index:] if user and other == device)
        expected_pairs.append((next(later_users, device), f"item-{index}"))
    calls = [make_view(f"item-{index}", 31 * index, *ids) for index, ids in enumerate(events)] * 2
    generator.shuffle(calls)
    for batch in batched(calls, 1 + 3 * seed, strict=False):
        post_calls(engine, *batch)
    assert list_pairs(engine) == sorted(expected_pairs)


def test_signed_in_session_stores_two_intervals(engine):
    post_each(engine, [make_call("page", minute, "u", "device") for minute in range(0, 60, 6)])
    post_calls(engine, make_view("a", 20, visitor="device"), make_view("b", 55, visitor="device"))
    assert count_rows(engine, "merges") == 2
    assert list_pairs(engine) == [("device", "b"), ("u", "a")]


def test_sign_in_moves_interactions_that_the_api_stored(engine):
    write_events(engine, make_event("device", "a", timestamp=format_minute(0)))
    post_calls(engine, make_call("identify", 1, "u", "device"))
    assert list_pairs(engine) == [("u", "a")]


def test_order_sent_by_browser_and_server_counts_once(engine):
    calls = [
        make_order("Order Completed", 0, visitor="device", a=1),
        make_order("Order Completed", 1, "u", a=1),
        make_call("identify", 2, "u", "device"),
    ]
    for ordered_calls in permutations(calls):
        clear_events(engine)
        post_each(engine, ordered_calls)
        assert list_pairs(engine) == [("u", "a")]


def test_account_is_not_merged_into_another(engine):
    write_records(engine, "user", {"id": "with-record"})
    post_each(engine, [make_view("a", 0, "signed-in", "device"), make_view("b", 1, "with-record")])
    post_calls(engine, make_call("alias", 5, "other", previousId="signed-in"))
    post_calls(engine, make_call("identify", 5, "other", "with-record"))
    assert list_pairs(engine) == [("signed-in", "a"), ("with-record", "b")]


@pytest.mark.parametrize("type_name", ["purchase", "like"])
def test_account_without_a_record_keeps_its_history(engine, type_name):
    write_events(engine, make_event("customer", "a", type=type_name, timestamp=format_minute(0)))
    post_calls(engine, make_call("identify", 1, "other", "customer"))
    assert list_pairs(engine) == [("customer", "a")]


def test_sign_in_follows_a_merge_of_its_account(engine):
    users.merge_users(engine, "old", "new")
    post_each(engine, [make_view("a", 0, visitor="d"), make_call("identify", 1, "old", "d")])
    assert list_pairs(engine) == [("new", "a")]


@pytest.mark.parametrize("stored_call_count", range(4))
def test_erased_user_is_not_restored(engine, import_records, stored_call_count):
    calls = [
        make_view("a", 0, visitor="device"),
        make_call("identify", 1, "u", "device"),
        make_view("b", 2, "u", "device"),
    ]
    post_each(engine, calls[:stored_call_count])
    users.erase_user(engine, "u")
    post_each(engine, calls)
    import_records(calls)
    assert (list_pairs(engine), count_rows(engine, "merges")) == ([], 0)
    post_calls(engine, make_view("c", user="u") | {"timestamp": None, "messageId": "new"})
    assert list_pairs(engine) == [("u", "c")]


@pytest.mark.parametrize(
    ("event", "quantities", "expected_items"),
    [
        ("Order Cancelled", {"a": 1}, []),
        ("Order Refunded", {}, []),
        ("Order Refunded", {"a": 1, "b": 1}, ["b"]),
    ],
)
def test_cancellation_in_every_order(engine, event, quantities, expected_items):
    calls = [
        make_order("Order Completed", 0, visitor="device", a=1, b=2),
        make_call("identify", 1, "u", "device"),
        make_order(event, 2, "u", **quantities),
    ]
    for ordered_calls in permutations(calls):
        clear_events(engine)
        other_order = make_order("Order Completed", 0, "u", order_id="o2", c=1)
        post_each(engine, [other_order, *ordered_calls, calls[0]])
        assert list_pairs(engine) == [("u", item_id) for item_id in [*expected_items, "c"]]


def test_cancellation_does_not_cover_a_later_order_with_its_id(engine):
    post_calls(engine, make_order("Order Cancelled", 0, "u"))
    assert post_calls(engine, make_order("Order Completed", 61, "u", a=1))["accepted"] == 1


def test_sku_replaces_a_product_id_that_is_not_in_the_catalog(engine):
    products = [{"product_id": "1", "sku": sku, "price": 2} for sku in ("red", "blue")]
    calls = [
        make_view("2", 0, "u", sku="green"),
        make_track("Order Completed", 1, "u", order_id="o1", products=products),
    ]
    post_calls(engine, *calls)
    stored_rows = list_interactions(engine)
    assert [(row["item_id"], row["quantity"]) for row in stored_rows] == [("2", 1), ("1", 2)]
    write_records(engine, "item", *({"id": id} for id in ("red", "blue", "green", "2")))
    for expected_count in (2, 0):
        assert post_calls(engine, *calls)["accepted"] == expected_count
        assert list_user_items(engine, "u") == ["2", "red", "blue"]


def test_batches_of_one_commit_are_counted_separately(engine):
    view = make_view("a", 0, "u")
    batches = [[view, 7], [make_call("page", 1, "u")], [view, make_view("b", 2, "u")]]
    counts = [
        [result[name] for name in ("accepted", "duplicates", "skipped", "invalid")]
        for result in write_call_batches(engine, batches)
    ]
    assert counts == [[1, 0, 0, 1], [0, 0, 1, 0], [1, 1, 0, 0]]


def test_no_mutated_call_fails_its_batch(engine):
    generator = random.Random(0)
    calls = [
        make_order("Order Completed", 0, "u", a=1, b=2),
        make_order("Order Refunded", 1, "u", a=1),
        make_view("a", 2, visitor="device", sku="b"),
        make_call("identify", 3, "u", "device"),
    ]
    batch = [mutate_event(generator, generator.choice(calls)) for _ in range(3_000)]
    result = post_calls(engine, *batch)
    assert min(result[name] for name in ("accepted", "duplicates", "skipped", "invalid")) > 10


def test_file_of_several_chunks_applies_a_late_sign_in(engine, import_records, monkeypatch):
    monkeypatch.setattr("warmfm.files.events.chunks._ROWS_PER_CHUNK", 2)
    views = [make_view(f"item-{minute}", minute, visitor="device") for minute in range(5)]
    import_records([*views, *(make_call("page", minute, "u", "device") for minute in (9, 5, 7))])
    assert list_pairs(engine) == [("u", f"item-{minute}") for minute in range(5)]


def test_calls_are_not_read_as_user_records(import_records):
    call = make_call("identify", 0, "u", traits={"email": "shopper@shop.example"})
    with pytest.raises(InvalidInput, match="use `warmfm import interactions`"):
        import_records([call], "users")


def test_account_is_not_merged_in_the_batch_that_first_names_it(engine):
    post_calls(
        engine, make_view("a", 0, "account", "device"), make_call("identify", 5, "other", "account")
    )
    assert list_pairs(engine) == [("account", "a")]
