"""Repeat signals, `hides: "auto"`, and the queries that train the ranking model for them."""

import math

import numpy as np
import pytest
from warmfm.features.returns import find_return_types
from warmfm.ranking.model import get_input_columns
from warmfm.recommender.artifacts import ModelArtifacts
from warmfm.schemas.hyperparameters import Hyperparameters
from warmfm.schemas.settings import Settings
from warmfm.signals.repeats import RepeatSignal
from warmfm.training import splits
from warmfm.training.factorization import create_model
from warmfm.training.incremental import IncrementalLearner
from warmfm.training.next_event_queries import (
    GROUP_RELEVANCE,
    _EventGroups,
    generate_next_event_queries,
)
from warmfm.training.training_data import TrainingDataBuilder
from warmfm_kernels.interactions import EVENT_DTYPE

from tests.in_memory_service import YEAR_2015, InMemoryService, add_timestamps, make_events

DAY = 86_400
LAST_DAY = 100


def make_event(user, item, day, type="purchase"):
    return {"user_id": user, "item_id": item, "type": type, "timestamp": YEAR_2015 + day * DAY}


def make_orders():
    """User u<n> orders the item i<n> and a random one every 10 days, and likes another once."""
    rng = np.random.default_rng(0)
    events = [make_event(f"u{user}", f"liked{user % 5}", 0, "like") for user in range(40)]
    for day in range(0, LAST_DAY, 10):
        for user in range(40):
            items = f"i{user}", f"i{rng.integers(40, 240)}"
            events += [make_event(f"u{user}", item, day + user / 5) for item in items]
    return events


def compute_inputs(service, user_id, item_id):
    dataset = service.dataset
    query = service.recommender.build_query(dataset.users.ids.find_index(user_id))
    candidates = dataset.items.ids.find_known_indices([item_id])
    (inputs,) = service.recommender.compute_signals(query, candidates)
    return dict(zip(get_input_columns(), inputs.tolist(), strict=True))


@pytest.fixture(scope="module")
def shop():
    return InMemoryService(events=make_orders())


def test_regular_purchase_leads_and_is_explained(shop):
    for user in range(0, 40, 4):
        assert shop.recommend_ids(user_id=f"u{user}", n=1) == [f"i{user}"]
    (entry,) = shop.get_response(user_id="u3", n=1, explain=True)["items"]
    assert entry["because"]["signals"]["repeats"] > 0
    assert entry["because"]["items"][0]["id"] == "i3"


def test_auto_shows_only_the_types_that_users_return_with(shop):
    hiding = shop.recommender.get_hiding_by_type()
    assert [name for name, hides in hiding.items() if not hides] == ["purchase"]
    candidates = ["i3", "liked3"]
    assert shop.recommend_ids(user_id="u3", candidates=candidates) == ["i3"]
    assert shop.recommend_ids(user_id="u3", candidates=candidates, include_seen=False) == []
    assert len(shop.recommend_ids(user_id="u3", candidates=candidates, include_seen=["like"])) == 2
    assert shop.recommend_ids(history=["i3"], candidates=["i3"]) == []


def test_explicit_hides_overrides_the_log(shop):
    types = {"purchase": {"weight": 5, "hides": True}, "like": {"weight": 3, "hides": False}}
    shop.dataset.interaction_types.apply_settings(Settings(types=Settings().types | types))
    request = {"user_id": "u3", "candidates": ["i3", "liked3"]}
    results = shop.recommend_ids(**request), shop.recommend_ids(**request, include_seen=False)
    shop.dataset.interaction_types.apply_settings(Settings())
    assert results == (["liked3"], [])


def test_inputs_match_their_definitions(shop):
    events = [
        make_event("new", "i0", LAST_DAY + 1),
        make_event("new", "i1", LAST_DAY + 1),
        make_event("new", "i1", LAST_DAY + 2),
        make_event("new", "i0", LAST_DAY + 10, "view"),
        make_event("new", "i0", LAST_DAY + 10.01, "cart"),
        make_event("new", "i2", LAST_DAY + 12, "click"),
        make_event("other", "i2", LAST_DAY + 14.01),
    ]
    shop.add_batch(events=events, learn=False)
    inputs = compute_inputs(shop, "new", "i0")
    expected = {
        "repeats": math.log1p(3),
        "is_own_item": 1,
        "is_last_item": 0,
        "decayed_repeat_count": 0.7 + 0.7**2 + 0.7**5,
        "decayed_session_share": (0.85 + 0.85**3) / (1 + 0.85 + 0.85**2 + 0.85**3),
        "session_share_since_first": 2 / 5,
        "log_sessions_since_last": math.log1p(1),
        "log_time_since_last": math.log1p(4 * 48),
        "elapsed_interval_fraction": 4 / (9 + 1),
        "log_last_type_weight": math.log(4),
        "user_repeat_rate": 3 / 7,
        "log_session_count": math.log1p(4),
        "log_session_length": math.log1p(1),
        "log_time_since_session": math.log(2.01 * 48),
        "log_newest_type_weight": math.log(2),
    }
    assert {name: inputs[name] for name in expected} == pytest.approx(expected, abs=2e-3)
    assert inputs["item_repeat_lift"] > 0
    other_inputs = compute_inputs(shop, "new", "i3")
    assert not any(other_inputs[name] for name, *_ in RepeatSignal.inputs)


def test_log_without_repeats_hides_everything_and_has_no_repeat_inputs():
    events = add_timestamps(make_events(users_per_group=20))
    service = InMemoryService(events=events)
    assert all(service.recommender.get_hiding_by_type().values())
    inputs = compute_inputs(service, events[0]["user_id"], events[0]["item_id"])
    assert not any(inputs[name] for name, *_ in RepeatSignal.inputs)


@pytest.mark.parametrize(
    ("user_count", "gap_days", "second_type", "expected"),
    [
        (20, 1, "view", ["view"]),
        (20, 0.01, "view", []),  # the same visit, across midnight
        (20, 1, "purchase", []),
        (2, 1, "view", []),
    ],
)
def test_a_return_needs_a_later_day_the_same_type_and_several_users(
    user_count, gap_days, second_type, expected
):
    events = [
        make_event(f"u{pair % user_count}", f"i{pair}", day, type)
        for pair in range(100)
        for day, type in ((0.995, "view"), (0.995 + gap_days, second_type))
    ]
    dataset = InMemoryService(events=events, train=False).dataset
    assert find_return_types(dataset, -np.inf) == expected


def test_training_query_sees_all_earlier_events_and_none_of_its_order():
    dataset = InMemoryService(events=make_orders()[:400], train=False).dataset
    split = splits.split_by_time(dataset, 0.3)
    builder = TrainingDataBuilder(dataset.with_events(split.train_events), Hyperparameters(), True)
    model = create_model(Hyperparameters(), 0)
    recommender = builder.build_recommender(model, ModelArtifacts.create_default())
    learner = IncrementalLearner(builder.model_view, model)
    no_users = np.zeros(len(dataset.users), bool)
    query_count = 0
    for query in generate_next_event_queries(recommender, learner, split, 30, float, no_users):
        events = dataset.interactions.events[dataset.interactions.events["user"] == query.user]
        sequence = recommender.build_query(query.user).sequence
        assert sequence.item_indices.tolist() == events["item"][: len(sequence.times)].tolist()
        next_time = events["time"][len(sequence.times)]
        assert next_time > sequence.times[-1]
        next_order = events["item"][events["time"] == next_time]
        available_items = next_order[query.availability_mask[next_order] == 0]
        assert set(query.relevant_items[query.relevance == 1]) == set(available_items)
        query_count += 1
    assert query_count == 30


def test_scores_are_finite_while_a_weight_of_zero_is_being_applied(shop):
    shop.dataset.interaction_types.weights[:] = 0
    items = shop.get_response(user_id="u3")["items"]
    shop.dataset.interaction_types.apply_settings(Settings())
    assert len(items) == 10
    assert np.isfinite([item["score"] for item in items]).all()


def test_relevance_of_a_last_order_omits_the_next_users_items():
    events = np.zeros(3, EVENT_DTYPE)
    events["user"], events["item"], events["time"] = [0, 0, 1], [0, 1, 2], [1, 2, 3]
    relevance = _EventGroups(events).compute_relevance(0, np.zeros(3))
    assert relevance == {0: GROUP_RELEVANCE[0], 1: GROUP_RELEVANCE[1]}
