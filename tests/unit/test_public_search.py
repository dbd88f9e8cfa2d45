"""A browser token's search reveals nothing about the features that its scenario does not list."""

import random

import numpy as np
import pytest
from warmfm.search.matching import match_query

from tests.in_memory_service import InMemoryService

WORDS = ["acme", "acne", "acmes", "tea", "cup", "teacup", "crème", "t-shirt", "绿茶", "candle", "7"]
QUERIES = [*WORDS, "acm", "candel", "tea cup", "tshirt", "creme tea", "茶", "organic", "recalled"]
PRIVATE_FIELDS = ("supplier", "brand:owner", "recalled")


def make_item(generator, index):
    def sample_text():
        return " ".join(generator.sample(WORDS, generator.randint(1, 2)))

    features = {"Brand": sample_text(), "organic": index % 3 == 0, "price": 7}
    features |= {"supplier": sample_text(), "brand:owner": sample_text(), "recalled": True}
    return {"id": f"item/{index}", "title": generator.choice(WORDS), "features": features}


def remove_features(item, names):
    features = {name: value for name, value in item["features"].items() if name not in names}
    return item | {"features": features}


@pytest.mark.parametrize("item_count", [1, 2, 5, 60])
@pytest.mark.parametrize(
    ("public_fields", "private_fields"),
    [
        (["title", "brand", "Organic", "price"], PRIVATE_FIELDS),
        ([], ["Brand", "organic", *PRIVATE_FIELDS]),
    ],
)
def test_levels_equal_those_of_a_catalog_without_private_features(
    item_count, public_fields, private_fields
):
    generator = random.Random(item_count)
    items = [make_item(generator, index) for index in range(item_count)]
    dataset = InMemoryService(items, train=False).dataset
    public_items = [remove_features(item, private_fields) for item in items]
    public_dataset = InMemoryService(public_items, train=False).dataset
    for query in QUERIES:
        levels = match_query(dataset, query, item_count, public_fields).levels
        expected_levels = match_query(public_dataset, query, item_count).levels
        np.testing.assert_array_equal(levels, expected_levels, query)
    assert np.isfinite(match_query(dataset, "recalled", item_count).levels).all()
