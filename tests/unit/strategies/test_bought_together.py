import pickle

import numpy as np
import pytest
from warmfm.recommender.pipeline import Recommender
from warmfm.schemas.requests import RecommendationRequest
from warmfm.strategies.co_purchases import CoPurchases, Cutoff
from warmfm.strategies.order_model import load_order_model
from warmfm_kernels.interactions import EXPIRED

from tests.in_memory_service import YEAR_2015, InMemoryService, make_events, make_items

HOUR = 3_600
NEWEST_TIME = YEAR_2015 + 2_000 * HOUR


def make_order(user_id, item_ids, timestamp=NEWEST_TIME, **fields):
    line = {"user_id": user_id, "type": "purchase", "timestamp": timestamp}
    line["event_id"] = f"{user_id}-{timestamp}"
    return [line | {"item_id": item_id} | fields for item_id in item_ids]


def make_orders(item_ids, order_count, prefix="buyer"):
    return [line for n in range(order_count) for line in make_order(f"{prefix}{n}", item_ids)]


def make_random_orders(order_count, seed=0):
    """Return orders of 2 to 5 of 60 items, which are independent but differ in popularity."""
    rng = np.random.default_rng(seed)
    probabilities = 1 / np.arange(2, 62)
    probabilities /= probabilities.sum()
    events = []
    for number in range(order_count):
        items = rng.choice(60, rng.integers(2, 6), replace=False, p=probabilities)
        timestamp = YEAR_2015 + number * HOUR
        events += make_order(f"u{rng.integers(400)}", [f"i{item}" for item in items], timestamp)
    return events


def create_service(events, items=()):
    return InMemoryService(items, events, train=False)


def get_response(service, *item_ids, **options):
    return service.get_response(strategy="bought_together", item_ids=list(item_ids), **options)


def list_ids(service, *item_ids, **options):
    return [item["id"] for item in get_response(service, *item_ids, **options)["items"]]


def get_shared_weights(service, item_id, until=np.inf):
    basket = np.array([service.dataset.get_item_index(item_id)], np.int32)
    evidence = CoPurchases(service.model_view, basket, Cutoff(until, 0))
    names = service.dataset.items.ids.get_names(evidence.item_indices)
    weights = zip(names, evidence.shared_weights.tolist(), strict=True)
    return {name: weight for name, weight in weights if weight}


@pytest.mark.parametrize(
    ("event_ids", "minutes", "expected"),
    [
        ([1, 1, 2, 2], [0, 0, 0, 0], "b"),
        ([1, 2, 1, 2], [0, 0, 0, 0], "c"),
        ([1, 2, 2, 2], [0, 0, 0, 0], ""),
        ([1, 1, 1, 2], [0, 0, 5_000, 5_000], "bc"),
        ([None] * 4, [0, 20, 40, 100], "bc"),
        ([1, 2, 3, 4], [0, 20, 40, 100], "bc"),
        ([1, 1, 2, 2], [np.nan] * 4, "b"),
        ([None] * 4, [np.nan] * 4, "bcd"),
    ],
    ids=[
        *("two orders", "interleaved", "single line", "late line"),
        *("visit", "an id for each line", "undated", "undated without ids"),
    ],
)
def test_an_order_shares_an_event_id_or_a_visit(event_ids, minutes, expected):
    events = [
        make_order("u", [item_id], YEAR_2015 + 60 * minute, event_id=event_id)[0]
        for item_id, event_id, minute in zip("abcd", event_ids, minutes, strict=True)
    ]
    view = events[0] | {"item_id": "viewed", "type": "view"}
    service = create_service([events[0], view, *events[1:]])
    assert sorted(get_shared_weights(service, "a")) == list(expected)
    assert np.isfinite([item["score"] for item in get_response(service, "a")["items"]]).all()


@pytest.mark.parametrize("until", [np.inf, YEAR_2015 + 100 * HOUR])
def test_shared_weights_match_a_reference(until):
    events = make_random_orders(300)
    orders = {}
    for event in events:
        orders.setdefault((event["timestamp"], event["user_id"]), []).append(event["item_id"])
    keys = sorted((key for key in orders if "i0" in orders[key] and key[0] < until), reverse=True)
    expected = {}
    for index, (timestamp, user_id) in enumerate(keys):
        item_ids = orders[timestamp, user_id]
        rank = sum(key[1] == user_id for key in keys[: index + 1])
        decay = 0.1 + 0.5 ** ((keys[0][0] - timestamp) / (90 * 24 * HOUR))
        for item_id in set(item_ids) - {"i0"}:
            expected[item_id] = expected.get(item_id, 0) + decay / rank / len(item_ids) ** 0.75
    total = 1 + sum(expected.values())
    service = create_service(events)
    assert get_shared_weights(service, "i0", until) == pytest.approx(
        {item_id: weight / total for item_id, weight in expected.items()}, rel=1e-4
    )
    assert not service.dataset.interactions.arrays.item_scratch.any()


def test_index_and_lists_do_not_depend_on_batches_merges_or_erasures():
    rng = np.random.default_rng(1)
    events = make_random_orders(400)
    events[::9] = [event | {"is_expired": True} for event in events[::9]]
    service = create_service([])
    for batch in np.array_split(rng.permutation(len(events)), 12):
        service.add_batch(events=[events[index] for index in batch], learn=False)
        service.erase_user(events[batch[0]]["user_id"], learn=False)
        service.merge_users(events[batch[1]]["user_id"], events[batch[2]]["user_id"], learn=False)
    service.erase_user(events[-1]["user_id"], learn=False)
    dataset = service.dataset
    stored = dataset.interactions.events
    is_indexed = (stored["user"] >= 0) & (stored["flags"] & EXPIRED == 0)
    entries, segments = dataset.purchases.get_arrays(len(dataset.items))
    for item_index, (start, length, _) in enumerate(segments):
        indices = np.flatnonzero(is_indexed & (stored["item"] == item_index))
        expected = zip(stored["time"][indices], indices, stored["user"][indices], strict=True)
        assert entries[start : start + length].tolist() == sorted(expected)
    assert dataset.purchases.newest_time == stored["time"][is_indexed].max()
    assert dataset.purchases.purchase_count == is_indexed.sum()
    request = RecommendationRequest(strategy="bought_together", item_ids=["i3", "i7"])
    copies = [dataset.compact(), pickle.loads(pickle.dumps(dataset))]
    expected_response = Recommender.create_untrained(dataset).recommend_items(request)
    for copy in copies:
        assert Recommender.create_untrained(copy).recommend_items(request) == expected_response


def test_an_erased_order_leaves_at_once():
    service = create_service([*make_orders("ab", 2), *make_order("erased", ["a", "secret"])])
    assert list_ids(service, "a")[:2] == ["b", "secret"]
    service.erase_user("erased")
    assert list(get_shared_weights(service, "a")) == ["b"]


def test_neither_a_bot_nor_wholesale_orders_dominate():
    events = make_orders("ab", 6)
    for number in range(3_000):
        events += make_order("bot", ["a", "spam"], NEWEST_TIME + number * HOUR // 100)
    events += make_order("repeater", ["a", *["spam"] * 90], event_id=None)
    events += make_orders(["a", *(f"bulk{n}" for n in range(500))], 20, "wholesaler")
    assert list_ids(create_service(events), "a")[0] == "b"


def test_a_basket_gets_the_complements_of_each_item_and_explains_them():
    events = make_random_orders(200) + make_orders(["tent", "pegs"], 8, "camper")
    events += make_orders(["stove", "gas"], 8, "cook") + make_orders(["tent", "stove"], 3)
    items = get_response(create_service(events), "tent", "stove", "tent", explain=True)["items"]
    reasons = {item["id"]: [basket["id"] for basket in item["because"]["items"]] for item in items}
    assert {item["id"] for item in items[:2]} == {"pegs", "gas"}
    assert (reasons["pegs"], reasons["gas"], reasons[items[2]["id"]]) == (["tent"], ["stove"], [])
    assert not reasons.keys() & {"tent", "stove"}
    for item in items:
        assert sum(item["because"]["signals"].values()) == pytest.approx(item["score"], abs=1e-3)


def test_basis_says_what_a_padded_list_rests_on():
    items = [{"id": item_id, "features": {"tag": ["tent"]}} for item_id in ("tent", "new tent")]
    items += [{"id": "lonely"}, {"id": "i5", "features": {"tag": ["other"]}}]
    events = make_random_orders(100) + make_orders(["tent", "pegs"], 8)
    service = InMemoryService(items, events)
    for item_id, options, expected_basis in (
        ("tent", {}, "bought_together"),
        ("new tent", {}, "similar"),
        ("unknown", {}, "trending"),
        ("tent", {"exclude": ["pegs"]}, "trending"),
    ):
        response = get_response(service, item_id, **options)
        assert (response["basis"], len(response["items"])) == (expected_basis, 10)
    assert get_response(service, "lonely")["basis"] != "bought_together"
    assert list_ids(service, "new tent")[0] == "pegs"
    boost = [{"filter": {"tag": "other"}, "factor": 1e6}]
    assert list_ids(service, "tent", boost=boost)[0] == "i5"


def test_a_site_without_purchases_gets_similar_items():
    service = InMemoryService(make_items(), make_events())
    for group in "ab":
        response = get_response(service, f"{group}0")
        assert response["basis"] == "similar"
        assert [item["id"][0] for item in response["items"]] == [group] * 10


def test_padding_is_not_one_visitors_latest_items():
    events = make_random_orders(300)
    events += make_order("visitor", ["x", "y"], NEWEST_TIME, type="view")
    service = InMemoryService(events=events)
    assert not {"x", "y"} & set(list_ids(service, "unknown"))


def test_personal_score_only_breaks_ties_and_a_seen_complement_stays():
    events = make_orders("ab", 9) + make_orders("ac", 3, "other") + make_orders("ad", 3, "third")
    events += [{"user_id": "fan", "item_id": item_id, "type": "like"} for item_id in "bc"]
    events += [{"user_id": "fan", "item_id": "d", "type": "dislike"}]
    service = InMemoryService(events=events)
    assert list_ids(service, "a", user_id="fan") == ["b", "c"]
    assert list_ids(service, "a", user_id="fan", include_seen=False) == []


def test_a_model_fitted_on_noise_still_learns_new_complements():
    service = InMemoryService(events=make_random_orders(1_500))
    assert len(load_order_model(service.trained_model.artifacts.signal_arrays).output_weights)
    planted = make_orders(["new", "i59"], 5) + make_orders(["i40", "accessory"], 15, "other")
    service.add_batch(events=planted)
    assert list_ids(service, "new")[0] == "i59"
    assert list_ids(service, "i59")[0] == "new"
    assert list_ids(service, "i40")[0] == "accessory"


def test_boost_lifts_an_item_without_evidence_into_a_full_list():
    service = create_service(make_orders("ab", 3), [{"id": "unsold"}])
    boost = [{"filter": {"id": "unsold"}, "factor": 1e9}]
    assert list_ids(service, "a", n=1) == ["b"]
    assert list_ids(service, "a", n=1, boost=boost) == ["unsold"]
