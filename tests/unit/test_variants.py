"""Every list holds at most one variant of each product."""

import pytest
from warmfm.schemas.requests import ItemListRequest
from warmfm.serving import batch_export

from tests.in_memory_service import InMemoryService

PRODUCT_COUNT = 12


@pytest.fixture(scope="module")
def variant_service():
    """Product 0 has 60 variants, more than one round of retrieval. Product 11 has none."""
    variant_counts = [60, *[3] * (PRODUCT_COUNT - 2)]
    items = [
        {
            "id": f"p{product}-{variant}",
            "features": {"tag": ["cup"], "brand": f"b{product % 4}"},
            "attributes": {"variant_of": product if product % 2 else f"p{product}"},
        }
        for product, variant_count in enumerate(variant_counts)
        for variant in range(variant_count)
    ]
    items.append({"id": "p11-0", "features": {"tag": ["cup"], "brand": "b3"}})
    events = [
        {"user_id": f"u{user}", "item_id": f"p0-{variant}"}
        for user in range(5)
        for variant in range(60)
    ]
    events.append({"user_id": "buyer", "item_id": "p2-1", "type": "purchase"})
    return InMemoryService(items, events, train=False)


def get_products(item_ids):
    products = [item_id.partition("-")[0] for item_id in item_ids]
    assert len(products) == len(set(products)), item_ids
    return set(products)


def get_ids(entries):
    return [entry["id"] for entry in entries]


@pytest.mark.parametrize(
    "options", [{}, {"user_id": "buyer"}, {"diversity": 0.5}, {"explore": 0.3}, {"explain": True}]
)
def test_recommendations_are_full_with_one_variant_of_each_product(variant_service, options):
    assert len(get_products(variant_service.recommend_ids(**options))) == 10


def test_pages_do_not_repeat_a_product(variant_service):
    item_ids = []
    cursor = None
    for _ in range(3):
        response = variant_service.get_response(n=5, cursor=cursor)
        item_ids += get_ids(response["items"])
        cursor = response["next"]
    assert len(get_products(item_ids)) == PRODUCT_COUNT
    assert cursor is None


def test_distinct_applies_together_with_variants(variant_service):
    products = get_products(variant_service.recommend_ids(distinct="brand"))
    assert sorted(int(product[1:]) % 4 for product in products) == [0, 1, 2, 3]


def test_variants_of_a_seen_item_are_excluded_with_it(variant_service):
    assert "p2" not in get_products(variant_service.recommend_ids(user_id="buyer", n=50))
    assert "p3" not in get_products(variant_service.recommend_ids(history=["p3-0"], n=50))
    assert "p2" in get_products(
        variant_service.recommend_ids(user_id="buyer", n=50, include_seen=True)
    )


def test_another_variant_replaces_an_excluded_one(variant_service):
    assert "p1-2" in variant_service.recommend_ids(exclude=["p1-0", "p1-1"], n=50)


def test_similar_items_are_other_products(variant_service):
    similar_items = variant_service.recommender.find_similar_items(
        "p0-1", ItemListRequest(), "buyer"
    )
    products = get_products(get_ids(similar_items))
    assert len(products) == 10
    assert not products & {"p0", "p2"}


def test_items_near_a_feature_hold_one_variant_of_each_product(variant_service):
    token = variant_service.dataset.items.tokens.find_index("tag:cup")
    items = variant_service.recommender.find_items_for_feature(token, ItemListRequest())
    assert len(get_products(get_ids(items))) == 10


def test_exports_hold_one_variant_of_each_product(variant_service):
    [block] = batch_export.export_recommendations(variant_service.recommender, ["buyer"], {})
    assert len(get_products(block["item_id"])) == 10
    [block] = batch_export.export_related_items(variant_service.recommender, 5)
    for start in range(0, len(block["item_id"]), 5):
        item_ids = [block["item_id"][start], *block["related_id"][start : start + 5]]
        assert len(get_products(item_ids)) == 6
