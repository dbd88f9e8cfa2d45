"""Importing again: corrected options, rows of release 0.1.0, and items that return to a feed."""

import json

import pytest
from sqlalchemy import text
from warmfm.files.options import ImportOptions
from warmfm.ingest import file_import, records, settings, users
from warmfm.ingest.interactions import write_csv
from warmfm.storage import event_log, interactions
from warmfm.storage.connection import begin_snapshot, begin_transaction
from warmfm.storage.records import get_record

ORDERS_HEADER = (
    "Name,Email,Total,Created at,Lineitem quantity,Lineitem name,Lineitem price,Lineitem sku,"
    "Cancelled at\n"
)


@pytest.fixture
def import_text(engine, tmp_path):
    def write_and_import(content, subject="interactions", is_full=False, **options):
        (path := tmp_path / "input").write_text(content)
        with file_import.prepare_import(
            engine, path, ImportOptions(subject, **options)
        ) as prepared_import:
            if is_full:
                prepared_import.withdraw_missing(force=True)
            return prepared_import.store_rows(lambda row_count: None)

    return write_and_import


def list_rows(engine, *names):
    with begin_snapshot(engine) as conn:
        rows = interactions.read_interaction_page(conn, None, 1000, None)[0]
    return sorted(tuple(row.get(name) for name in names) for row in rows)


def list_times(engine):
    return [timestamp[5:16] for (timestamp,) in list_rows(engine, "timestamp")]


def read_record(engine, entity, id):
    with begin_snapshot(engine) as conn:
        return json.loads(get_record(conn, entity, id))


def list_available_ids(engine, ids):
    return "".join(id for id in ids if read_record(engine, "item", id)["available"])


@pytest.mark.parametrize("order_column", ["note", "order_id"])
def test_a_corrected_timezone_corrects_the_times(engine, import_text, order_column):
    """In Paris, the second row has the instant that the first has in UTC."""
    content = (
        f"user,item,time,{order_column}\n"
        "u,a,2024-01-10 10:00,x\nu,a,2024-01-10 11:00,y\nu,b,2024-07-10 10:00,z\n"
    )
    expected_times = {
        "UTC": ["01-10T10:00", "01-10T11:00", "07-10T10:00"],
        "Europe/Paris": ["01-10T09:00", "01-10T10:00", "07-10T08:00"],
        "Asia/Tokyo": ["01-10T01:00", "01-10T02:00", "07-10T01:00"],
    }
    for timezone in ("UTC", "Europe/Paris", "Asia/Tokyo", "UTC"):
        import_text(content, timezone=timezone)
        assert list_times(engine) == expected_times[timezone]
    import_text(content, timezone="Europe/Paris")
    result = import_text(content, timezone="Europe/Paris")
    assert (result.duplicate_count, result.superseded_count) == (3, 0)


def test_files_in_one_timezone_never_correct_each_other(engine, import_text):
    for hour in (11, 10, 12):
        import_text(f"user,item,time\nu,a,2024-01-10 {hour}:00\n", timezone="Europe/Paris")
    assert list_times(engine) == ["01-10T09:00", "01-10T10:00", "01-10T11:00"]


def test_a_correction_reaches_guests_merged_users_and_replicas(engine, import_text):
    content = "user,item,time\nvisitor,a,2024-01-10 10:00\n" + "guest,a,2024-01-10 10:00\n" * 2
    import_text(content)
    users.merge_users(engine, "visitor", "account")
    user_ids = list_rows(engine, "user_id")
    with begin_snapshot(engine) as conn:
        *_, last_batch = event_log.read_all_batches(conn)
    import_text(content, timezone="Europe/Paris")
    assert list_rows(engine, "user_id") == user_ids
    assert list_times(engine) == ["01-10T09:00"] * 3
    with begin_snapshot(engine) as conn:
        batch = event_log.read_next_batch(conn, last_batch.cursor, 100)
    assert batch.revised.positions.tolist() == last_batch.interactions.positions.tolist()
    assert batch.revised.current is None
    assert batch.interactions.times.tolist() == (last_batch.interactions.times - 3_600).tolist()


def test_reimport_does_not_revive_expired_rows(engine, import_text):
    settings.update_settings(engine, {"types": {"view": {"retention_days": 30}}})
    for _ in range(2):
        import_text("user,item,time\nu,old,2024-01-10 10:00\n")
        assert list_rows(engine, "item_id") == []


@pytest.mark.parametrize(
    ("stored_csv", "content", "expected"),
    [
        (
            "u,a,view,2023-11-14 22:13:20Z,file-1751B86DFA483F00-1,,\n",
            "user,item,time\nu,a,2023-11-14 22:13:20\n",
            [("u", "a", "view", None)],
        ),
        (
            "0,a,purchase,,17,,\n",
            "order_id,user,item\n17,0,a\n",
            [("guest-17", "a", "purchase", None)],
        ),
        (
            "u,a,view,,file-1-1,,\n",
            "user,item,overall,unixReviewTime\nu,a,2,1700000000\n",
            [("u", "a", "rating", 2)],
        ),
        (
            "u,a,view,2023-11-14 22:13:20Z,file-1-1,,\n",
            "user,item,label,timestamp\nu,a,0,1700000000\nu,b,1,1700000000\n",
            [("u", "b", "view", None)],
        ),
        (
            'u,a,view,,file-1-1,,"{""password"":""p""}"\n',
            '{"user_id":"u","item_id":"a","attributes":{"password":"p"}}\n',
            [("u", "a", "view", None)],
        ),
        (
            "u,a,purchase,2024-05-01 09:00Z,file-1-1,50,\n"
            "v,a,purchase,2024-05-02 09:00Z,file-2-1,,\n",
            ORDERS_HEADER + "#1,u,50,2024-05-01 09:00:00 +0000,1,A,10,a,\n"
            "#2,v,10,2024-05-02 09:00:00 +0000,1,A,10,a,2024-05-03\n",
            [("u", "a", "purchase", 10)],
        ),
    ],
    ids=["unchanged", "guest", "rating", "label", "secret", "shopify"],
)
def test_rows_stored_by_release_0_1_0_do_not_double(
    engine, import_text, stored_csv, content, expected
):
    write_csv(engine, stored_csv.replace("\n", ",,\n").encode())
    for _ in range(2):
        import_text(content)
        assert list_rows(engine, "user_id", "item_id", "type", "value") == expected
    with begin_transaction(engine) as conn:
        assert not conn.scalar(text("SELECT bool_or(attributes::text ~ 'pass') FROM interactions"))


def test_order_lines_without_a_sku_find_their_product_by_title(engine, import_text):
    import_text("Handle,Title,Variant SKU\nsun-hat,Sun - Hat,\n", "items")
    lines = [f"#1,u,,2024-05-01,1,{title},10,,\n" for title in ("Sun - Hat - Red / M", "Tip")]
    import_text(ORDERS_HEADER + "".join(lines))
    assert list_rows(engine, "item_id") == [("sun-hat",)]


def test_importing_again_removes_sensitive_features(engine, import_text):
    features = {"user_pass": "p", "street_address": "1 Main St", "city": "Lyon"}
    records.replace_records(engine, "user", [{"id": "u", "features": features}])
    import_text("id,user_pass,street_address,city\nu,p,1 Main St,Lyon\n", "users")
    record = read_record(engine, "user", "u")
    assert record["features"] == {"city": "Lyon"}
    assert record["attributes"] == {"street_address": "1 Main St"}


@pytest.mark.parametrize("bad_line", ["c,Shirt, blue,10", ",Shirt,10", "5.01E+12,Shirt,10"])
def test_nothing_is_withdrawn_while_an_id_is_unreadable(engine, import_text, bad_line):
    import_text("id\na\nb\nc\n", "items")
    import_text(f"id,title,price\na,Hat,5\n{bad_line}\n", "items", is_full=True)
    assert list_available_ids(engine, "abc") == "abc"
    assert read_record(engine, "item", "a")["title"] == "Hat"


def test_only_what_a_full_feed_withdrew_returns_with_it(engine, import_text):
    feed = "id\na\nb\nc\nd\ne\n"
    import_text(feed, "items")
    records.patch_records(engine, "item", [{"id": "c", "available": False}])
    import_text("id\na\n", "items", is_full=True)
    records.patch_records(engine, "item", [{"id": "d", "available": False}])
    records.replace_records(engine, "item", [{"id": "e", "title": "Still withdrawn"}])
    import_text("id,price\nb,5\n", "items")
    assert list_available_ids(engine, "abcde") == "a"
    import_text(feed, "items", is_full=True)
    assert list_available_ids(engine, "abcde") == "abe"


def test_a_returning_item_follows_the_availability_in_its_row(engine, import_text):
    import_text("id\na\nb\nc\n", "items")
    import_text("id\na\n", "items", is_full=True)
    import_text("id,available\na,\nb,false\nc,\n", "items", is_full=True)
    assert list_available_ids(engine, "abc") == "ac"


@pytest.mark.parametrize("order_column", ["note", "order_id"])
def test_importing_again_completes_rows_that_were_stored_without_quantity(
    engine, import_text, order_column
):
    lines = ["1,u,a,10,4,r1", "1,u,b,3,1,", "2,v,a,5,2,", "2,v,a,2.5,1,"]
    content = "\n".join([f"{order_column},user,item,total,qty,recommendation_id", *lines])
    import_text(content)
    # Release 0.1.0 stored the file's own value, and only an order's first line of an item.
    with begin_transaction(engine) as conn:
        conn.execute(
            text(
                "UPDATE interactions SET recommendation_id = NULL, quantity = NULL, "
                "value = value * CASE quantity WHEN 3 THEN 2 ELSE quantity END"
            )
        )
    users.merge_users(engine, "v", "account")
    assert import_text(content).superseded_count == 2
    assert import_text(content).superseded_count == 0
    rows = list_rows(engine, "item_id", "value", "quantity", "recommendation_id")
    assert len(rows) == (3 if order_column == "order_id" else 4)
    assert sum(value * quantity for _, value, quantity, _ in rows) == 20.5
    assert ("a", 2.5, 4, "r1") in rows


def test_a_generated_event_id_is_that_of_release_0_1_0(engine, import_text):
    """That release derived it from the file's value, and dropped the quantity."""
    import_text("user,item,total\nu,a,10\n", type="purchase")
    import_text("user,item,total,qty\nu,a,10,4\n")
    assert list_rows(engine, "value", "quantity") == [(2.5, 4)]


def test_a_cancelled_order_of_merged_lines_is_removed_and_guests_stay(engine, import_text):
    content = "order_id,user,item,qty,total,status\n1,u,a,2,8,{0}\n1,u,a,1,1,{0}\n"
    content += "2,,a,1,4,paid\n2,,b,1,3,paid\n"
    import_text(content.format("paid"))
    assert import_text(content.format("cancelled")).superseded_count == 1
    assert list_rows(engine, "user_id", "event_id") == [("guest-2", "2")] * 2


@pytest.mark.parametrize("order_column", ["note", "order_id"])
def test_a_later_file_with_the_return_removes_the_stored_purchase(
    engine, import_text, order_column
):
    content = f"{order_column},user,item,quantity,date\n1,u,a,5,2024-01-01\n1,u,b,5,2024-01-01\n"
    import_text(content)
    result = import_text(content + "2,u,a,-5,2024-01-02\n")
    assert result.superseded_count == 1
    assert list_rows(engine, "item_id") == [("b",)]
