"""Pins and caps against a reference, the option `fields`, and the merging of stored options."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from warmfm.errors import InvalidInput
from warmfm.schemas.requests import RecommendationRequest
from warmfm.schemas.scenarios import apply_options, compile_options, merge_options

from tests.in_memory_service import InMemoryService

ITEM_COUNT = 40
CAP_FIELDS = ("brand", "tag", "seller.country")


def make_item(rng, index):
    features = {"tag": [tag for tag in "wxyz" if rng.random() < 0.25], "price": index}
    attributes = {"seller": {"country": int(rng.integers(4)), "address": "private"}}
    if rng.random() < 0.9:
        features["brand"] = "abcde"[rng.integers(5)]
    if rng.random() < 0.3:
        attributes["variant_of"] = f"product-{rng.integers(4)}"
    return {"id": str(index), "title": "Title", "features": features, "attributes": attributes}


@pytest.fixture(scope="module")
def items():
    rng = np.random.default_rng(0)
    return {str(index): make_item(rng, index) for index in range(ITEM_COUNT)}


@pytest.fixture(scope="module")
def catalog_service(items):
    """By the signal `counts`, the items rank in the order of their ids."""
    events = [
        {"user_id": f"u{user}", "item_id": str(index)}
        for index in range(ITEM_COUNT)
        for user in range(ITEM_COUNT - index)
    ]
    return InMemoryService(items.values(), events, train=False)


@pytest.fixture(scope="module")
def plain_service():
    service = InMemoryService(train=False)
    service.add_batch(
        [{"id": id, "features": {"tag": id}} for id in ("a", "b", "c", "seen", "disliked")]
        + [{"id": "sold-out", "available": False}],
        [
            {"user_id": "u", "item_id": "seen"},
            {"user_id": "u", "item_id": "disliked", "type": "dislike"},
        ],
    )
    return service


def get_capped_values(item, caps):
    values = {
        "brand": [item["features"].get("brand")],
        "tag": item["features"]["tag"],
        "seller.country": [item["attributes"]["seller"]["country"]],
        "variant_of": [item["attributes"].get("variant_of")],
    }
    return [(field, value) for field in caps for value in values[field] if value is not None]


def select_within_caps(ids, items, caps, counted_ids=()):
    counts = Counter(value for id in counted_ids for value in get_capped_values(items[id], caps))
    selected = []
    for id in ids:
        values = get_capped_values(items[id], caps)
        if all(counts[field, value] < caps[field] for field, value in values):
            counts.update(values)
            selected.append(id)
    return selected


def build_expected_list(items, caps, ranks_by_id, max_price):
    eligible_ids = [id for id in items if int(id) <= max_price]
    pinned_ids = sorted(ranks_by_id.keys() & eligible_ids, key=ranks_by_id.get)
    pinned_ids = select_within_caps(pinned_ids, items, {"variant_of": 1})
    other_ids = [id for id in eligible_ids if id not in pinned_ids]
    expected = select_within_caps(other_ids, items, caps | {"variant_of": 1}, pinned_ids)
    for id in pinned_ids:
        expected.insert(ranks_by_id[id] - 1, id)
    return expected


def make_pins(ranks_by_id):
    return [{"item_id": id, "rank": rank} for id, rank in ranks_by_id.items()]


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    caps=st.dictionaries(st.sampled_from(CAP_FIELDS), st.integers(1, 5)),
    pins=st.lists(
        st.tuples(st.integers(0, ITEM_COUNT + 2).map(str), st.integers(1, 20)),
        max_size=6,
        unique_by=(lambda pin: pin[0], lambda pin: pin[1]),
    ),
    max_price=st.integers(0, ITEM_COUNT) | st.just(ITEM_COUNT),
    page_size=st.integers(1, 12),
)
def test_pages_agree_with_reference_for_pins_and_caps(
    catalog_service, items, caps, pins, max_price, page_size
):
    request = {
        "n": page_size,
        "distinct": caps,
        "pins": make_pins(dict(pins)),
        "filter": {"price": {"$lte": max_price}},
        "signals": {"counts": 1},
    }
    pages = [catalog_service.get_response(**request)]
    while pages[-1]["next"]:
        pages.append(catalog_service.get_response(**request, cursor=pages[-1]["next"]))
    ids = [item["id"] for page in pages for item in page["items"]]
    assert ids == build_expected_list(items, caps, dict(pins), max_price)
    for page in pages:
        scores = [item["score"] for item in page["items"]]
        assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(
    ("item_id", "options"),
    [
        ("sold-out", {}),
        ("disliked", {"include_seen": True}),
        ("unknown", {}),
        ("a", {"exclude": ["a"]}),
        ("a", {"item_ids": ["a"]}),
        ("a", {"candidates": ["b", "c"]}),
        ("a", {"filter": {"tag": {"$ne": "a"}}}),
    ],
)
def test_ineligible_item_is_not_pinned(plain_service, item_id, options):
    request = {"user_id": "u", **options}
    ids = plain_service.recommend_ids(pins=make_pins({item_id: 1}), **request)
    assert ids == plain_service.recommend_ids(**request)
    assert item_id not in ids


@pytest.mark.parametrize("options", [{}, {"diversity": 0.5, "explore": 0.5}, {"n": 2}])
def test_seen_item_is_pinned_and_explained(plain_service, options):
    request = {"user_id": "u", "explain": True, **options}
    assert "seen" not in plain_service.recommend_ids(**request)
    entries = plain_service.get_response(pins=make_pins({"seen": 2}), **request)["items"]
    assert [entry["id"] for entry in entries if "pinned" in entry["because"]] == ["seen"]
    assert entries[1]["id"] == "seen"
    for entry in entries:
        assert sum(entry["because"]["signals"].values()) == pytest.approx(entry["score"], abs=1e-3)


def test_list_of_only_pins_is_explained(plain_service):
    request = {"candidates": ["a"], "pins": make_pins({"a": 5}), "explain": True}
    [entry] = plain_service.get_response(**request)["items"]
    assert (entry["id"], entry["because"]["pinned"]) == ("a", True)


@pytest.mark.parametrize(
    ("second_pin", "expected_text"),
    [({"item_id": "b", "rank": 1}, "rank 1"), ({"item_id": "a", "rank": 2}, "item_id 'a'")],
)
def test_duplicate_pin_is_rejected(second_pin, expected_text):
    with pytest.raises(ValidationError, match=expected_text):
        RecommendationRequest(pins=[{"item_id": "a", "rank": 1}, second_pin])


def test_fields_limit_details(catalog_service, items):
    request = {"candidates": ["3"], "fields": ["title", "PRICE", "seller.country"]}
    [entry] = catalog_service.get_response(**request)["items"]
    assert entry == {
        "id": "3",
        "score": entry["score"],
        "title": "Title",
        "features": {"price": 3},
        "attributes": {"seller": {"country": items["3"]["attributes"]["seller"]["country"]}},
    }
    [entry] = catalog_service.get_response(**request, details=False)["items"]
    assert entry.keys() == {"id", "score"}


def recommend_with_scenario(service, options, **request):
    merged = apply_options(compile_options(options), RecommendationRequest(**request))
    return service.recommender.recommend_items(merged)["items"]


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({"filter": {"gone": 1}}, 0),
        ({"filter": {"gone": {"$ne": 1}, "gone.eu": {"$exists": False}}}, 5),
        ({"filter": {"$or": [{"tag": {"$lt": 3}}, {"tag": "b"}]}}, 1),
        ({"boost": [{"filter": {"gone": {"$gt": 1}}, "factor": 2}]}, 5),
        ({"distinct": "gone"}, 5),
        ({"distinct": {"tag": 1, "gone": 1}}, 5),
        ({"fields": ["gone"]}, 5),
        ({"include_seen": ["gone"]}, 5),
    ],
)
def test_missing_field_is_an_error_only_in_the_requests_own_options(
    plain_service, options, expected_count
):
    assert len(recommend_with_scenario(plain_service, options)) == expected_count
    with pytest.raises(InvalidInput, match=r"gone|no order"):
        recommend_with_scenario(plain_service, options, **options)


def test_filters_are_joined_and_boosts_add_up(plain_service):
    boost = [{"filter": {"tag": "a"}, "factor": 10}]
    options = {"n": 1, "filter": {"tag": {"$in": ["a", "b", "c"]}}, "boost": boost}
    entries = recommend_with_scenario(
        plain_service, options, n=9, filter={"tag": {"$ne": "c"}}, boost=boost, explain=True
    )
    assert [entry["id"] for entry in entries] == ["a", "b"]
    assert entries[0]["because"]["signals"]["boost"] == pytest.approx(np.log(100), abs=1e-4)
    assert len(recommend_with_scenario(plain_service, options, n=9, filter=None)) == 3


def test_upper_layer_removes_options_by_null_and_by_strategy():
    lower = {"strategy": "popular", "window_days": 3, "n": 5, "distinct": "brand"}
    upper = {"strategy": "personal", "distinct": None}
    assert merge_options(lower, upper) == {"strategy": "personal", "n": 5}
    compiled = merge_options(compile_options(lower), compile_options(upper))
    assert compiled == {"strategy": "personal", "n": 5}


def test_pin_whose_rank_has_been_served_is_not_moved_to_the_next_page(plain_service):
    options = {"user_id": "u", "n": 2, "pins": make_pins({"seen": 2})}
    cursor = plain_service.get_response(exclude=["seen"], **options)["next"]
    assert "seen" not in plain_service.recommend_ids(cursor=cursor, **options)


def test_any_share_of_exploration_lists_a_new_item():
    events = [{"user_id": f"u{user}", "item_id": id} for user in range(9) for id in "abc"]
    service = InMemoryService([{"id": "new"}], events, train=False)
    options = {"n": 3, "signals": {"counts": 1}}
    assert "new" not in service.recommend_ids(**options)
    assert "new" in service.recommend_ids(explore=0.01, **options)
