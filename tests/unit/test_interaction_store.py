"""The interaction store's incremental updates, against a slow reference."""

import numpy as np
import pytest
from warmfm.dataset.interaction_types import InteractionTypeTable
from warmfm.dataset.interactions import InteractionStore
from warmfm.schemas.settings import Settings
from warmfm_kernels.interactions import EVENT_DTYPE, EXPIRED

from tests.in_memory_service import InMemoryService, make_items

TYPE_TABLE = InteractionTypeTable(Settings())
TYPE_NAMES = {index: name for name, index in TYPE_TABLE.indices.items()}


def make_event_array(rng, count, first_position, user_count=4, item_count=6):
    events = np.zeros(count, EVENT_DTYPE)
    events["user"] = rng.integers(user_count, size=count)
    events["item"] = rng.integers(item_count, size=count)
    events["type"] = rng.choice(list(TYPE_NAMES), count)
    events["value"] = rng.integers(1, 6, count)
    events["time"] = rng.integers(50, size=count)
    events["position"] = np.arange(count) + first_position
    is_expired = rng.random(count) < 0.1
    events["flags"] = TYPE_TABLE.compute_flags(events["type"], events["value"], is_expired)
    return events


def create_store(user_count=4, item_count=6):
    store = InteractionStore(TYPE_TABLE.weights)
    store.ensure_capacity(user_count, item_count)
    return store


def compute_reference_weights(events):
    weights = np.zeros(len(events))
    for user, item in {(event["user"], event["item"]) for event in events if event["user"] >= 0}:
        indices = np.flatnonzero((events["user"] == user) & (events["item"] == item))
        indices = sorted(indices, key=lambda index: events["time"][index])
        is_overruled = False
        for event in events[indices]:
            name = TYPE_NAMES[event["type"]]
            if name in ("dislike", "like", "purchase", "rating"):
                is_overruled = name == "dislike" or (name == "rating" and event["value"] < 4)
        max_weight = 0
        repeat_count = 0
        for index in [] if is_overruled else indices:
            event = events[index]
            name = TYPE_NAMES[event["type"]]
            is_negative = name == "dislike" or (name == "rating" and event["value"] < 4)
            if is_negative or event["flags"] & EXPIRED:
                continue
            weight = TYPE_TABLE.weights[event["type"]]
            if weight > max_weight:
                weights[index] = weight - max_weight
                max_weight = weight
            else:
                repeat_count += 1
                weights[index] = weight / 2**repeat_count if repeat_count <= 3 else 0
    return weights


@pytest.mark.parametrize("seed", range(3))
def test_weights_order_and_counts_match_the_reference_after_random_changes(seed):
    rng = np.random.default_rng(seed)
    store = create_store()
    summed_deltas = np.zeros(1_000)
    for step in range(60):
        if step % 3 < 2:
            store.append_events(make_event_array(rng, rng.integers(1, 12), len(store.events) + 1))
            weight_deltas = [store.index_new_events()]
        else:
            event_indices = store.find_events(
                np.unique(rng.integers(len(store.events) + 9, size=8))
            )
            replacements = store.events[event_indices]
            replacements["user"] = rng.integers(-1, 4, len(replacements))
            replacements["time"] += rng.integers(2, size=len(replacements))
            weight_deltas = store.replace_events(event_indices, replacements)
        for event_indices, deltas in weight_deltas:
            np.add.at(summed_deltas, event_indices, deltas)
        events = store.events
        assert events["weight"].tolist() == compute_reference_weights(events).tolist()
        assert summed_deltas[: len(events)].tolist() == events["weight"].tolist()
        is_live = events["user"] >= 0
        expected_order = np.lexsort((events["time"], events["user"]))[(~is_live).sum() :]
        assert store.get_user_events(np.arange(4))[0].tolist() == expected_order.tolist()
        starts = np.arange(len(events) + 1)
        expected_counts = [is_live[start:].sum() for start in starts]
        assert store.count_events_from(starts).tolist() == expected_counts
        assert store.expired_count == (events["flags"] & EXPIRED > 0).sum()


def test_late_event_of_a_heavy_user_recomputes_only_the_events_on_its_item():
    rng = np.random.default_rng(0)
    store = create_store(1, 1_000)
    store.append_events(make_event_array(rng, 200_000, 1, user_count=1, item_count=1_000))
    store.index_new_events()
    late_event = make_event_array(rng, 1, 200_001, user_count=1, item_count=1_000)
    is_other_item = store.events["item"] != late_event["item"]
    store.events["weight"][is_other_item] = -1  # which a recomputation would repair
    store.append_events(late_event)
    store.index_new_events()
    assert (store.events["weight"][:-1][is_other_item] == -1).all()
    event_indices, _ = store.get_user_events(np.zeros(1))
    assert np.array_equal(event_indices, np.argsort(store.events["time"], kind="stable"))


def test_expired_purchase_and_dislike_hide_their_items_and_count_for_nothing():
    events = [
        {"user_id": "u", "item_id": "a0", "type": "purchase", "is_expired": True},
        {"user_id": "u", "item_id": "a1", "type": "dislike", "is_expired": True},
    ]
    service = InMemoryService(make_items(2), events, train=False)
    response = service.get_response(user_id="u")
    assert {item["id"] for item in response["items"]} == {"b0", "b1"}
    assert response["basis"] == "trending"
    assert set(service.recommend_ids(user_id="u", include_seen=True)) == {"a0", "b0", "b1"}
    assert service.dataset.sizes["interactions"] == 0
