"""The fraction of list slots that items without interactions get."""

import io

import numpy as np
import pytest
from warmfm.ranking.model import get_input_columns
from warmfm.recommender.artifacts import ModelArtifacts
from warmfm.schemas.requests import RecommendationRequest
from warmfm.schemas.timestamps import format_time
from warmfm.signals.popularity import UNSOLD_ITEM_OFFSET_ARTIFACT

from tests.in_memory_service import (
    YEAR_2015,
    InMemoryService,
    add_timestamps,
    make_events,
    make_items,
)

USERS = [f"u{group}{index}" for group in "ab" for index in range(50)]


def make_cold_items(count, prefix="cold"):
    return [{"id": f"{prefix}{i}", "features": {"tag": ["ab"[i % 2]]}} for i in range(count)]


def measure_slot_fraction(service, prefix="cold", users=USERS):
    lists = [service.recommend_ids(user_id=user) for user in users]
    return np.mean([item.startswith(prefix) for ids in lists for item in ids])


def generate_article_log(item_count=300, events_per_item=12):
    """An item is published every ten minutes, and readers prefer the newest in their section."""
    rng = np.random.default_rng(0)
    items = []
    events = []
    for index in range(item_count):
        published_at = YEAR_2015 + 600 * index
        features = {"tag": ["ab"[index % 2]]}
        items.append(
            {"id": f"n{index}", "features": features, "published_at": format_time(published_at)}
        )
        for offset in range(events_per_item):
            item = max(index - rng.geometric(0.15) + 1, 0)
            user = f"u{'ab'[item % 2]}{rng.integers(150)}"
            timestamp = published_at + 1 + 45 * offset
            events.append({"user_id": user, "item_id": f"n{item}", "timestamp": timestamp})
    return items, events


@pytest.mark.parametrize("catalog_arrives_first", [True, False])
def test_unsold_items_of_the_initial_load_are_not_new(catalog_arrives_first):
    items, events = generate_article_log()
    undated_items = [{"id": item["id"], "features": item["features"]} for item in items]
    writes = [{"items": undated_items + make_cold_items(30)}, {"events": events}]
    service = InMemoryService(train=False)
    for write in writes if catalog_arrives_first else reversed(writes):
        service.add_batch(**write)
    assert measure_slot_fraction(service) <= 0.05
    service.retrain()
    assert measure_slot_fraction(service) <= 0.01


@pytest.mark.parametrize(("seed", "cold_item_count"), [(0, 10), (1, 30), (2, 500)])
def test_items_written_after_a_retrain_do_not_take_over(seed, cold_item_count):
    service = InMemoryService(
        make_items(), add_timestamps(make_events(users_per_group=200, seed=seed))
    )
    service.add_batch(make_cold_items(cold_item_count))
    assert measure_slot_fraction(service) <= 0.12
    (item,) = service.get_response(user_id="ua0", candidates=["cold0"], explain=True)["items"]
    assert abs(item["because"]["signals"].get("age", 0)) < 1


def test_new_items_get_slots_where_they_sell_and_lose_them_unsold():
    items, events = generate_article_log()
    service = InMemoryService(items, events)
    service.add_batch(make_cold_items(4))
    assert 0.03 <= measure_slot_fraction(service) <= 0.25
    later_events = [event | {"timestamp": event["timestamp"] + 86_400} for event in events[-300:]]
    service.add_batch(
        events=[event | {"user_id": f"x{event['user_id']}"} for event in later_events]
    )
    assert measure_slot_fraction(service) <= 0.01


def test_unsold_items_are_raised_in_a_sparse_log_where_they_win_interactions():
    rng = np.random.default_rng(0)
    items = [{"id": f"i{index}", "features": {"tag": f"t{index % 20}"}} for index in range(4_000)]
    events = [
        {"user_id": f"u{user}", "item_id": f"i{20 * item + user % 20}"}
        for user in range(400)
        for item in rng.choice(200, 10, replace=False)
    ]
    service = InMemoryService(items, events)
    # With one interaction per item on average, 1 / e of the next ones go to a cold item.
    unsold_item = next(
        iter({item["id"] for item in items} - {event["item_id"] for event in events})
    )
    _, offset = service.trained_model.artifacts.signal_arrays[UNSOLD_ITEM_OFFSET_ARTIFACT]
    assert offset > 0.2
    service.add_batch([{"id": "new"}], learn=False)
    items = service.recommender.rank_items(
        RecommendationRequest(candidates=[unsold_item, "new"])
    ).items
    offsets = items.inputs[np.argsort(items.item_indices), get_input_columns()["cold_start_offset"]]
    exposure_offset = -np.log1p(4_000 / service.model_view.popularity.warm_item_count)
    assert offsets[0] - offsets[1] == pytest.approx(offset + exposure_offset, abs=1e-3)


def test_exposure_starts_at_a_scheduled_publication():
    service = InMemoryService(make_items(), add_timestamps(make_events()))
    launch = YEAR_2015 + 600 * 3_000
    scheduled = make_cold_items(1, "scheduled")[0] | {"published_at": format_time(launch)}
    service.add_batch([scheduled, *make_cold_items(1)])
    service.add_batch(events=add_timestamps(make_events(seed=1)[:900], start=launch - 600 * 900))
    items = service.recommender.rank_items(
        RecommendationRequest(candidates=["scheduled0", "cold0"])
    ).items
    offsets = items.inputs[np.argsort(items.item_indices), get_input_columns()["cold_start_offset"]]
    assert offsets[0] - offsets[1] == pytest.approx(np.log(1 + 900 / 100), abs=0.1)


def test_stored_ranking_model_does_not_extrapolate():
    service = InMemoryService(*generate_article_log(150))
    file = io.BytesIO(service.trained_model.artifacts.to_bytes())
    model = ModelArtifacts.from_file(file).ranking_model
    inputs = service.recommender.rank_items(
        RecommendationRequest(user_id="ua0", n=1)
    ).items.inputs.repeat(3, 0)
    inputs[1:, get_input_columns()["trending"]] = 100, 10_000
    original, large, larger = model.predict(inputs)
    assert original == pytest.approx(
        service.trained_model.artifacts.ranking_model.predict(inputs)[0]
    )
    assert large == pytest.approx(larger)
