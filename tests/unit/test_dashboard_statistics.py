"""The statistics, data quality checks and search that the dashboard computes from a replica."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from warmfm.dashboard import charts, search, throttling
from warmfm.dashboard.data_quality import run_data_checks
from warmfm.dashboard.embedding_projection import compute_tsne
from warmfm.dashboard.rendering import build_item_card
from warmfm.dashboard.statistics import (
    SECONDS_BY_TIME_UNIT,
    SECONDS_PER_DAY,
    get_interaction_histogram,
)

from tests.dashboard import make_untrained_service

NOW = 1_700_000_000


def make_event(user, item, **fields):
    return {"user_id": user, "item_id": item, "timestamp": NOW} | fields


@pytest.mark.parametrize(("days", "unit"), [(2, "hour"), (90, "day"), (700, "week")])
def test_timeline_counts_each_interaction_once_in_any_order(days, unit):
    times = (NOW - np.random.default_rng(0).integers(days * SECONDS_PER_DAY, size=600)).tolist()
    service = make_untrained_service()
    for start in range(0, len(times), 200):
        service.add_batch(
            events=[make_event("u", "i", timestamp=t) for t in times[start:][:200]], learn=False
        )
        timeline = asyncio.run(get_interaction_histogram(service.dataset)).build_timeline()
    expected = Counter(time - time % SECONDS_BY_TIME_UNIT[unit] for time in times)
    assert timeline.unit == unit
    assert Counter(dict(zip(timeline.start_times, timeline.counts, strict=True))) == expected


def test_histogram_counts_types_and_excludes_erased_events():
    events = [
        make_event("u", "i", type="like"),
        make_event("v", "i", type="purchase", timestamp=np.nan),
    ]
    service = make_untrained_service(events=events)
    histogram = asyncio.run(get_interaction_histogram(service.dataset))
    assert (histogram.type_counts, histogram.undated_count) == ({"like": 1, "purchase": 1}, 1)
    service.delete_pair("u", "i", learn=False)
    histogram = asyncio.run(get_interaction_histogram(service.dataset))
    assert (histogram.type_counts, histogram.build_timeline()) == ({"purchase": 1}, None)


def test_data_quality_checks_report_exactly_the_planted_defects():
    items = [
        {"id": f"i{n}", "features": {"shop": "main", "ean": f"e{n}", "size": "SML"[n % 3]}}
        for n in range(99)
    ]
    events = [make_event(f"u{n}", f"i{n % 90}") for n in range(200) for _ in "ab"]
    events += [make_event("once", "ghost"), *[make_event("crawler", "i1")] * 1_500]
    users = [{"id": f"u{n}", "features": {"country": "DE"}} for n in range(5)]
    service = make_untrained_service([*items, {"id": "bare", "title": "Only words"}], events, users)
    results = asyncio.run(run_data_checks(service.recommender))
    assert {
        name: (entry.match_count, entry.total_count, entry.examples[:2])
        for name, entry in results.items()
    } == {
        "users with one event": (1, 202, ["once"]),
        "possible crawlers or shared ids": (1, 202, ["crawler"]),
        "items without a record": (1, 101, ["ghost"]),
        "items without features": (2, 101, ["bare", "ghost"]),
        "items without interactions": (10, 101, ["i90", "i91"]),
        "constant item features": (1, 3, ["shop:main"]),
        "constant user features": (1, 1, ["country:de"]),
        "id-like item features": (1, 3, ["ean"]),
        "id-like user features": (0, 1, []),
    }


def test_search_requires_all_words_and_ranks_by_id_match_then_popularity():
    titles = {"1": "Short red dress", "2": "Long RED dress", "3": "Red hat", "dress": "Gown"}
    items = [{"id": id, "title": title, "features": {"tag": id}} for id, title in titles.items()]
    service = make_untrained_service(items, [make_event("u", "2")])

    def search_items(text):
        return asyncio.run(search.find_items(service.recommender, text, 9))

    assert search_items("dress red") == ["2", "1"]
    assert search_items("dress") == ["dress", "2", "1"]
    assert search_items("red coat") == []
    assert search.find_features(service.model_view.item_encoder, "Dress") == ["tag:dress"]
    service.add_batch([{"id": "2", "title": "Blue dress"}], learn=False)
    assert search_items("dress red") == ["1"]


def test_projection_preserves_clusters():
    rng = np.random.default_rng(0)
    groups = np.arange(200) % 10
    points = compute_tsne(rng.normal(size=(10, 32))[groups] + rng.normal(0, 0.5, (200, 32)))
    distances = np.linalg.norm(points[:, None] - points, axis=2) + np.eye(200)
    assert (groups[distances.argmin(axis=1)] == groups).all()


@pytest.mark.parametrize("shape", [(3, 1), (40, 8)])
def test_projection_of_identical_vectors_is_within_unit_square(shape):
    points = compute_tsne(np.ones(shape))
    assert points.shape == (shape[0], 2)
    assert ((points >= 0) & (points <= 1)).all()


def test_cache_throttles_only_expensive_computations(monkeypatch):
    class FakeReplicaState:
        cursor = 0
        model = 0
        compute_seconds = 0

    async def compute_value(replica_state):
        clock.now += replica_state.compute_seconds
        return replica_state.cursor

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(throttling, "time", clock)
    replica_state = FakeReplicaState()
    cache = throttling.ThrottledCache(compute_value)
    results = []
    for compute_seconds, elapsed_seconds in (0, 0), (1, 0), (1, 0), (1, 60):
        replica_state.cursor += 1
        replica_state.compute_seconds = compute_seconds
        clock.now += elapsed_seconds
        results.append(asyncio.run(cache.get_value(replica_state)))
    assert results == [1, 2, 2, 4]


@pytest.mark.parametrize("image", ["javascript:alert(1)", "/v1/status", "data:text/html,x", 7, []])
def test_only_image_urls_are_rendered_as_images(image):
    images = {"bad": image, "good": ["https://shop.example/1.jpg", "2.jpg"]}
    service = make_untrained_service(
        [{"id": id, "attributes": {"image": entry}} for id, entry in images.items()]
    )
    image_urls = [build_item_card(service.dataset.items, id).image_url for id in images]
    assert image_urls == [None, "https://shop.example/1.jpg"]


@pytest.mark.parametrize("scores", [[0.0], [0.3, 0.3], [0.1, None, 0.1234, -2.0]])
def test_curve_points_stay_within_chart_bounds(scores):
    chart = charts.build_score_chart("check", scores)
    assert len(chart.points) == len([score for score in scores if score is not None])
    assert all(0 <= point.x <= 100 and 0 <= point.y <= 100 for point in chart.points)
