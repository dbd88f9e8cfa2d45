"""The dashboard's chunked scan for similar features, against the API's similarity index."""

import asyncio

import pytest
from warmfm.dashboard import feature_neighbors
from warmfm.features.metadata import ITEMS

from tests.dashboard import make_untrained_service
from tests.in_memory_service import InMemoryService, make_events, make_items


def test_chunked_scan_matches_similarity_index(monkeypatch):
    monkeypatch.setattr(feature_neighbors, "_TOKEN_CHUNK_SIZE", 2)
    items = [
        item | {"title": "Lamp", "features": item["features"] | {"brand": f"b{index**2 % 7}"}}
        for index, item in enumerate(make_items(20))
    ]
    recommender = InMemoryService(items, make_events(20, 20, 3)).recommender
    token, neighbors = asyncio.run(
        feature_neighbors.find_feature_neighbors(recommender, "Tag:A", 10)
    )
    expected = recommender.find_similar_features(ITEMS, "tag:a", None, 10)
    assert token == recommender.find_feature_token(ITEMS, "tag:a")
    assert len(expected) == 5  # `tag:b` and four brands, without the title's word
    assert neighbors == [pytest.approx(entry, abs=1e-4) for entry in expected]


def test_feature_without_embedding_has_no_neighbors():
    recommender = make_untrained_service(make_items(2)).recommender
    _, neighbors = asyncio.run(feature_neighbors.find_feature_neighbors(recommender, "tag:a", 10))
    assert neighbors == []
