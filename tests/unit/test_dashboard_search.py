"""The dashboard's search, and its editing of filter conditions."""

import asyncio
import unicodedata

import pytest
from warmfm.dashboard import search
from warmfm.dashboard.conditions import join_conditions, split_conditions
from warmfm.dashboard.statistics import get_entity_features

from tests.in_memory_service import InMemoryService, make_events, make_items

ITEMS = [
    {"id": "SKU-1", "title": "Linen dress", "features": {"Tags": ["Summer", "ratio 16:9"]}},
    {"id": "tea", "title": "绿茶礼盒"},
    {"id": "cat", "title": "猫 mug"},
    {"id": "book", "title": "Guide", "description": "子猫の本"},
    {"id": "decomposed", "title": unicodedata.normalize("NFD", "ガラス")},
]


@pytest.fixture(scope="module")
def trained_service():
    priced_items = [
        item | {"features": item["features"] | {"price": index}}
        for index, item in enumerate(make_items(20))
    ]
    events = [*make_events(20, 20, 3), {"user_id": "u", "item_id": "book"}]
    return InMemoryService(ITEMS + priced_items, events)


def find_items(trained_service, text):
    return asyncio.run(search.find_items(trained_service.recommender, text, 100))


@pytest.mark.parametrize(
    ("text", "expected_feature"),
    [
        ("tags: summer", "tags:summer"),
        (" TAGS : Summer\u00a0", "tags:summer"),
        ("summer ", "tags:summer"),
        ("tags: ratio 16:9", "tags:ratio 16:9"),
        ("ratio 16:9", "tags:ratio 16:9"),
        ("word: linen", "#word:linen"),
    ],
)
def test_chip_text_finds_feature_and_its_items(trained_service, text, expected_feature):
    assert search.find_features(trained_service.model_view.item_encoder, text) == [expected_feature]
    assert find_items(trained_service, text) == ["SKU-1"]


def test_numeric_bucket_chip_finds_its_items(trained_service):
    encoder = trained_service.model_view.item_encoder
    [bucket] = [name for name in get_entity_features(encoder, "a7") if name.startswith("price:")]
    expected = {
        item["id"] for item in make_items(20) if bucket in get_entity_features(encoder, item["id"])
    }
    assert set(find_items(trained_service, bucket.replace(":", ": "))) == expected


@pytest.mark.parametrize(
    ("text", "expected_ids"),
    [
        ("SKU-1 ", ["SKU-1"]),
        ("\tSKU-1\n", ["SKU-1"]),
        ("茶", ["tea"]),
        ("盒\u3000", ["tea"]),
        ("猫", ["cat", "book"]),
        ("猫 本", ["book"]),
        ("mug 猫", ["cat"]),
        ("mug 茶", []),
        ("ガ", ["decomposed"]),
        ("犬", []),
    ],
)
def test_padded_ids_and_single_character_words_are_found(trained_service, text, expected_ids):
    assert find_items(trained_service, text) == expected_ids


def test_whitespace_query_equals_empty_query(trained_service):
    assert find_items(trained_service, " ") == find_items(trained_service, "") != []


@pytest.mark.parametrize(
    "filter",
    [
        {"tag": "a"},
        {"tag": {"$ne": "a"}},
        {"price": {"$gte": 3, "$lt": 30}},
        {"$or": [{"tag": "b"}, {"price": {"$lt": 4}}]},
        {"$and": [{"price": {"$lt": 35}}, {"$not": {"tag": "a"}}, {"$not": {"price": 22}}]},
    ],
)
@pytest.mark.parametrize("condition", [{"tag": {"$ne": "b"}}, {"price": {"$lt": 33}}])
def test_joined_conditions_equal_their_conjunction(trained_service, filter, condition):
    joined = join_conditions([*split_conditions(filter), condition])
    expected_ids = trained_service.recommend_ids(filter={"$and": [filter, condition]}, n=100)
    assert trained_service.recommend_ids(filter=joined, n=100) == expected_ids
