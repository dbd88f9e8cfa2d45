"""A retracted or deleted interaction stops affecting lists."""

import numpy as np
import pytest
from warmfm.dataset.changes import DatasetChanges
from warmfm.features.model_view import ModelView
from warmfm.ranking.model import get_input_columns
from warmfm.recommender.pipeline import Recommender
from warmfm.signals.popularity import PopularitySignal
from warmfm.training import factorization

from tests.in_memory_service import (
    YEAR_2015,
    InMemoryService,
    add_timestamps,
    count_with_prefix,
    make_events,
    make_items,
)

GROUP_A_ITEMS = [f"a{index}" for index in range(5)]
RETRACTIONS = {
    "low rating": {"type": "rating", "value": 1},
    "dislike": {"type": "dislike"},
    "deletion": None,
}


def retract_group_a(service, retraction):
    if fields := RETRACTIONS[retraction]:
        events = [{"user_id": "u", "item_id": item} | fields for item in GROUP_A_ITEMS]
        service.add_batch(events=events, learn=False)
    else:
        for item in GROUP_A_ITEMS:
            service.delete_pair("u", item, learn=False)


def make_ratings(items, user="u"):
    return [{"user_id": user, "item_id": item, "type": "rating", "value": 5} for item in items]


@pytest.mark.parametrize("retraction", RETRACTIONS)
def test_user_who_retracts_every_positive_gets_the_trending_list(retraction):
    service = InMemoryService(make_items(), make_events())
    service.add_batch(events=make_ratings(GROUP_A_ITEMS))
    assert count_with_prefix("a", service.recommend_ids(user_id="u")) >= 9
    retract_group_a(service, retraction)
    assert service.get_response(user_id="u", exclude=GROUP_A_ITEMS)["basis"] == "trending"
    trending_ids = service.recommend_ids(exclude=GROUP_A_ITEMS)
    assert service.recommend_ids(user_id="u", exclude=GROUP_A_ITEMS) == trending_ids


@pytest.mark.parametrize("retraction", RETRACTIONS)
def test_only_remaining_positives_affect_lists_before_and_after_the_next_step(retraction):
    service = InMemoryService(make_items(), make_events() + make_ratings([*GROUP_A_ITEMS, "b0"]))
    request = {"signals": {"model": 1}, "exclude": GROUP_A_ITEMS}
    assert count_with_prefix("a", service.recommend_ids(user_id="u", **request)) >= 8
    step_start = len(service.dataset.interactions.events)
    retract_group_a(service, retraction)
    service.add_batch(events=make_ratings(["b0"], user="control"), learn=False)
    control_ids = service.recommend_ids(user_id="control", **request)
    assert service.recommend_ids(user_id="u", **request) == control_ids
    service.add_batch(events=make_ratings(["b1"]), learn=False)
    model_updates = service.learner.generate_update(step_start, seed=0)
    service.recommender.apply_changes(DatasetChanges(), model_updates)
    assert count_with_prefix("b", service.recommend_ids(user_id="u", **request)) >= 8


def test_replay_retrains_a_discarded_embedding_on_the_whole_history(monkeypatch):
    history = [f"a{index}" for index in range(40)]
    service = InMemoryService(make_items(), make_events(users_per_group=10) + make_ratings(history))
    service.delete_pair("u", "a0")
    steps = []
    monkeypatch.setattr(factorization, "update_model", lambda _, data, *__: steps.append(data))
    service.add_batch(events=make_ratings([f"b{index}" for index in range(30)], "other"))
    assert np.bincount(steps[0].positives.row).max() == 39


@pytest.mark.parametrize("seed", range(5))
def test_counts_after_erasures_equal_those_of_a_fresh_replica(seed):
    rng = np.random.default_rng(seed)
    service = InMemoryService(make_items(60), add_timestamps(make_events(users_per_group=20)))
    for step in range(30):
        times = YEAR_2015 + 600 * (400 + 10 * step) + rng.integers(-5_000, 5_000, 10)
        users = [f"live{user}" for user in rng.integers(6, size=10)]
        items = [f"a{item}" for item in rng.integers(60, size=10)]
        events = [
            {"user_id": user, "item_id": item, "timestamp": timestamp}
            for user, item, timestamp in zip(users, items, times, strict=True)
        ]
        service.add_batch(events=events, learn=False)
        if step % 7 == 6:
            service.erase_user(users[0], learn=False)
        elif step % 5 == 4:
            service.delete_pair(users[0], items[0], learn=False)
    events = service.dataset.interactions.events
    fresh_dataset = service.dataset.with_events(events[events["user"] >= 0])
    fresh_view = ModelView(fresh_dataset, service.model_view.metadata)
    fresh = Recommender(fresh_view, service.trained_model.artifacts)
    expected, actual = (
        recommender.compute_signals(recommender.build_query(-1), np.arange(120, dtype=np.int32))
        for recommender in (fresh, service.recommender)
    )
    columns = [get_input_columns()[name] for name, *_ in PopularitySignal.inputs]
    assert actual[:, columns] == pytest.approx(expected[:, columns], abs=1e-5)
