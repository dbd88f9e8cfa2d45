"""The converters of public datasets, on invented files in each publisher's format."""

import json

from tests.benchmarks.public_datasets import CONVERTERS, read_dataset, write_dataset


def convert_texts(directory, name, *texts):
    paths = [directory / f"input{index}" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    write_dataset(CONVERTERS[name](*paths), directory / "output")
    return read_dataset(directory / "output")


def list_user_items(events, user):
    return [event["item_id"] for event in events if event["user_id"] == user]


def test_ml1m_drops_rare_items_and_keeps_each_users_order(tmp_path):
    lines = [f"{user}::{item}::1::{100 - item}" for user in range(5) for item in (7, 8, 9)]
    dataset = convert_texts(tmp_path, "ml1m", "\n".join([*lines, "0::1::5::100"]))
    assert [item["id"] for item in dataset.items] == ["7", "8", "9"]
    assert all(list_user_items(dataset.events, user) == ["9", "8", "7"] for user in "01234")


def test_diginetica_tests_every_prefix_of_the_last_weeks_sessions(tmp_path):
    lines = ["sessionId;userId;itemId;timeframe;eventdate"]
    for session in range(5):
        lines += [f"{session};NA;{item};{900 - item};2016-05-01" for item in (1, 2, 10 + session)]
    lines += [f"7;NA;{item};{item};2016-05-25" for item in (1, 2)]  # on the day of the split
    lines += [f"8;NA;{item};{time};2016-06-01" for time, item in enumerate((1, 99, 2, 1))]
    dataset = convert_texts(tmp_path, "diginetica", "\n".join(lines))
    assert len(dataset.events) == 10
    assert list_user_items(dataset.events, "0") == ["2", "1"]
    expected_cases = [{"history": ["1"], "target": "2"}, {"history": ["1", "2"], "target": "1"}]
    assert dataset.test_cases == expected_cases


def test_retail_drops_guests_fees_cancellations_and_duplicate_lines(tmp_path):
    text = """InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID,Country
        1,10A,RED MUG ,2,2011-01-01 00:00:00,1.5,77,France
        1,10A,RED MUG,1,2011-01-01 00:00:00,1.5,77,France
        1,POST,POSTAGE,1,2011-01-01 00:00:00,9,77,France
        C2,10A,RED MUG,-1,2011-01-02 00:00:00,1.5,77,France
        3,10A,RED MUG,1,2011-01-03 00:00:00,1.5,,France"""
    dataset = convert_texts(tmp_path, "retail", text)
    assert dataset.items == [{"id": "10A", "title": "RED MUG", "features": {"price": 1.5}}]
    assert [list(event.values()) for event in dataset.events] == [
        ["77", "10A", 1_293_840_000, "purchase", "1"]
    ]


def test_beauty_joins_reviews_with_metadata(tmp_path):
    reviews = [
        {"reviewerID": "u", "asin": asin, "unixReviewTime": time}
        for asin, time in (("B1", 2), ("B2", 1))
    ]
    products = [
        {"asin": "B1", "title": "Soap &amp; dish", "price": 3.5, "categories": [["Bath", "Soap"]]},
        {"asin": "unreviewed"},
    ]
    texts = "\n".join(map(json.dumps, reviews)), "\n".join(map(repr, products))
    dataset = convert_texts(tmp_path, "beauty", *texts)
    assert list_user_items(dataset.events, "u") == ["B2", "B1"]
    features = {"price": 3.5, "category": ["Bath", "Soap"]}
    soap = {"id": "B1", "title": "Soap & dish", "description": "", "features": features}
    assert dataset.items == [soap, {"id": "B2"}]


def test_gowalla_keeps_the_published_split(tmp_path):
    dataset = convert_texts(tmp_path, "gowalla", "0 5 6\n1 6\n", "0 7\n1\n")
    assert list_user_items(dataset.events, "0") == ["5", "6"]
    assert dataset.test_events == [{"user_id": "0", "item_id": "7"}]
    assert len(dataset.items) == 3
