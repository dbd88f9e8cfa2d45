"""Ranking behaviour on synthetic data with two planted user groups."""

import numpy as np
import pytest
from warmfm.features.metadata import ITEMS, USERS

from tests.in_memory_service import (
    YEAR_2015,
    InMemoryService,
    add_timestamps,
    count_with_prefix,
    make_events,
    make_items,
)


def make_user_events(user, items, **fields):
    return [{"user_id": user, "item_id": item, **fields} for item in items]


@pytest.fixture(scope="module")
def trained_service():
    return InMemoryService(make_items(), make_events())


def test_users_get_items_of_their_own_group(trained_service):
    for group in "ab":
        rankings = [trained_service.recommend_ids(user_id=f"u{group}{user}") for user in range(20)]
        assert min(count_with_prefix(group, ids) for ids in rankings) >= 9


def test_request_history_personalizes_without_storing_data(trained_service):
    before = trained_service.dataset.sizes
    response = trained_service.get_response(history=["a1", "nothing", "a2", "a3"])
    ids = [item["id"] for item in response["items"]]
    assert response["basis"] == "personal"
    assert count_with_prefix("a", ids) >= 8
    assert not {"a1", "a2", "a3"} & set(ids)
    assert trained_service.dataset.sizes == before


def test_first_interaction_personalizes_before_training():
    service = InMemoryService(make_items(), make_events())
    assert service.get_response(user_id="new")["basis"] == "trending"
    service.add_batch(events=make_user_events("new", ["b7"]), learn=False)
    assert service.get_response(user_id="new")["basis"] == "personal"
    assert count_with_prefix("b", service.recommend_ids(user_id="new")) >= 8


def test_the_first_model_learns_without_any_retrain():
    service = InMemoryService(make_items(), make_events(), train=False)
    assert count_with_prefix("a", service.recommend_ids(user_id="ua0")) >= 8


def test_popular_items_do_not_dominate_rankings():
    popular_items = ["hit0", "hit1", "hit2"]
    user_ids = [f"u{group}{user}" for group in "ab" for user in range(20, 100)]
    events = make_events()
    for user_id in user_ids:
        events += make_user_events(user_id, popular_items, type="like")
    service = InMemoryService(make_items(), events)
    for user in range(10):
        group_a_ids = service.recommend_ids(user_id=f"ua{user}")
        group_b_ids = service.recommend_ids(user_id=f"ub{user}")
        assert len({*group_a_ids} & {*group_b_ids}) <= 4


@pytest.mark.parametrize("before_training", [True, False])
def test_cold_items_of_own_group_outrank_warm_items_of_other_group(before_training):
    cold_items = [{"id": f"a-new{i}", "features": {"tag": ["a"]}} for i in range(500)]
    service = InMemoryService(make_items() + cold_items * before_training, make_events())
    service.add_batch(cold_items)
    for user in range(10):
        assert count_with_prefix("a", service.recommend_ids(user_id=f"ua{user}", n=540)) >= 535


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_preference_drift_affects_ranking_within_twenty_interactions(has_timestamps):
    long_history = make_user_events("loyal", [f"a{i % 100}" for i in range(10_000)])
    events = make_events(items_per_group=200, positives_per_user=20)
    events = long_history + events
    service = InMemoryService(make_items(200), add_timestamps(events) if has_timestamps else events)
    assert count_with_prefix("a", service.recommend_ids(user_id="loyal")) >= 8
    for item in range(20):
        service.add_batch(events=make_user_events("loyal", [f"b{item}"]))
    assert count_with_prefix("b", service.recommend_ids(user_id="loyal")) >= 6


def test_backfilled_events_do_not_override_recent_preferences():
    service = InMemoryService(make_items(), add_timestamps(make_events()))
    service.add_batch(events=make_user_events("u", [f"a{i}" for i in range(10)]))
    backfilled_events = make_user_events("u", [f"b{i}" for i in range(10)], timestamp=YEAR_2015)
    service.add_batch(events=backfilled_events)
    assert count_with_prefix("a", service.recommend_ids(user_id="u")) >= 7


def test_one_recent_interaction_does_not_reset_trending():
    service = InMemoryService(make_items(), add_timestamps(make_events()))
    before = service.recommend_ids()
    service.add_batch(events=make_user_events("visitor", ["a1"]))
    assert len({*before} & {*service.recommend_ids()}) >= 8


def test_repeating_a_view_has_a_bounded_effect():
    service = InMemoryService(make_items(), add_timestamps(make_events()))
    last_item = service.recommend_ids(n=100)[-1]
    item_index = service.dataset.items.ids.find_index(last_item)
    before = service.model_view.popularity.totals[item_index]
    repeated_views = make_user_events("repeater", [last_item] * 1000)
    start_time = YEAR_2015 + 2000 * 600
    service.add_batch(events=add_timestamps(repeated_views, start_time, interval_seconds=1))
    assert service.model_view.popularity.totals[item_index] - before < 2
    assert last_item not in service.recommend_ids()


def test_single_interaction_bot_traffic_does_not_change_known_users_rankings():
    events = add_timestamps(make_events(users_per_group=300, positives_per_user=10))
    service = InMemoryService(make_items(), events)
    users = [f"u{group}{user}" for group in "ab" for user in range(10)]
    before = [service.recommend_ids(user_id=user) for user in users]
    bot_events = [{"user_id": f"bot{i}", "item_id": "a0"} for i in range(100_000)]
    bot_events = add_timestamps(bot_events, 1.6e9, 0.1)
    for start in range(0, len(bot_events), 5000):
        service.add_batch(events=bot_events[start : start + 5000])
    for user, ids in zip(users, before, strict=True):
        assert len({*ids} & {*service.recommend_ids(user_id=user)}) >= 8
    ranking_weights = service.trained_model.summary["blend"]
    service.retrain()
    assert service.trained_model.summary["blend"] == pytest.approx(ranking_weights, abs=0.1)
    for user in users:
        assert count_with_prefix(user[1], service.recommend_ids(user_id=user)) == 10


def test_cold_user_is_personalized_by_features():
    users = [{"id": f"u{g}{u}", "features": {"club": g}} for g in "ab" for u in range(100)]
    service = InMemoryService(make_items(), make_events(), users)
    service.add_batch(users=[{"id": "new", "features": {"club": "b"}}])
    assert service.get_response(features={"Club": "A"})["basis"] == "features"
    assert count_with_prefix("a", service.recommend_ids(features={"club": "a"})) >= 9
    assert count_with_prefix("b", service.recommend_ids(user_id="new")) >= 9
    assert service.get_response(features={"club": "unheard of"})["basis"] == "trending"


def test_numeric_feature_is_scale_invariant_and_does_not_dominate():
    prices = np.random.default_rng(0).integers(500, 50_000, 100).tolist()

    def get_top_item_sets(unit):
        items = [
            {"id": item["id"], "features": {"color": item["id"][0], "price": price / unit}}
            for item, price in zip(make_items(), prices, strict=True)
        ]
        service = InMemoryService(items, make_events())
        service.add_batch(
            [{"id": f"{c}-new", "features": {"color": c, "price": 19999 / unit}} for c in "ab"]
        )
        ranked_ids = service.recommend_ids(user_id="ub0", candidates=["a-new", "b-new"])
        assert ranked_ids == ["b-new", "a-new"]
        return [set(service.recommend_ids(user_id=f"ua{user}")) for user in range(10)]

    overlap_counts = [
        len(cents & dollars)
        for cents, dollars in zip(get_top_item_sets(1), get_top_item_sets(100), strict=True)
    ]
    assert np.mean(overlap_counts) >= 8


def test_an_id_and_equal_values_of_two_fields_are_three_features():
    items = [{"id": id, "features": {"size": "42", "brand": "42"}} for id in ("42", "43")]
    service = InMemoryService(items, make_user_events("u", ["42"]), train=False)
    row_names = service.model_view.item_encoder.get_row_names(0).names
    assert {":42", "size:42", "brand:42"} <= set(row_names)


def test_incremental_step_adds_new_rows_and_preserves_untouched_rows():
    service = InMemoryService(make_items(), make_events())
    old_rows = np.arange(len(service.learner.model.users))
    before = service.learner.model.users.read(old_rows)[0]
    new_items = [{"id": "c0", "features": {"tag": ["c"]}}]
    service.add_batch(new_items, make_user_events("newcomer", ["c0"]))
    assert service.model_view.item_encoder.get_row_names(102).names == ["tag:c", ":c0"]
    assert service.model_view.user_encoder.get_row_names(200).names == [":newcomer"]
    unchanged = (service.learner.model.users.read(old_rows)[0] == before).all(axis=1)
    assert unchanged.sum() >= 180  # all but the users whose interactions were replayed


def test_incremental_step_excludes_past_positives_from_negatives(monkeypatch):
    events = make_events(items_per_group=10, positives_per_user=9)
    service = InMemoryService(make_items(10), events)
    captured_data = []
    monkeypatch.setattr(
        "warmfm.training.factorization.update_model",
        lambda _, training_data, *__: captured_data.append(training_data),
    )
    positives = {f":{event['item_id']}" for event in events if event["user_id"] == "ua0"}
    service.add_batch(events=make_user_events("ua0", ["b0"]))
    training_data = captured_data[0]
    row_names = service.model_view.item_encoder.get_row_names(0).names
    column_names = [row_names[parameter_row] for parameter_row in training_data.items.id_rows]
    known_names = {column_names[column] for column in training_data.known_positives[0].indices}
    assert known_names == (positives | {":b0"}) & {*column_names}
    assert len(positives & {*column_names}) > 5


def test_dislike_excludes_item_until_later_positive_and_is_not_trained_on():
    service = InMemoryService(make_items(), make_events())
    like = make_user_events("u", ["a1"], type="like")
    dislike = make_user_events("u", ["a1"], type="dislike")
    service.add_batch(events=add_timestamps(like + dislike))
    service.add_batch(events=make_user_events("u", ["a1", "a2"]))
    assert "a1" not in service.recommend_ids(user_id="u", n=100, include_seen=True)
    service.retrain()
    user_index = service.dataset.users.ids.find_index("u")
    positives = service.trained_model.data_builder.positives[user_index].indices
    assert positives.tolist() == [service.dataset.items.ids.find_index("a2")]
    service.add_batch(events=make_user_events("u", ["a1"], type="purchase"))
    assert "a1" in service.recommend_ids(user_id="u", n=100, include_seen=True)


def test_low_rating_is_seen_but_not_positive():
    service = InMemoryService(make_items(), make_events())
    low_rating = make_user_events("u", ["a1"], type="rating", value=2)
    service.add_batch(events=make_user_events("u", ["a1"]) + low_rating)
    assert service.get_response(user_id="u")["basis"] == "trending"
    assert "a1" not in service.recommend_ids(user_id="u", n=100)
    assert "a1" in service.recommend_ids(user_id="u", n=100, include_seen=True)


def test_include_seen_takes_types():
    service = InMemoryService(make_items(), make_events())
    purchases = make_user_events("u", ["a2"] * 30, type="purchase")
    service.add_batch(events=make_user_events("u", ["a1"]) + purchases)
    ids = service.recommend_ids(user_id="u", n=100, include_seen=["view"])
    assert "a1" in ids
    assert "a2" not in ids
    assert "a2" in service.recommend_ids(user_id="u", include_seen=True)


def test_user_merge_transfers_positives_and_dislikes():
    service = InMemoryService(make_items(), make_events())
    dislike = make_user_events("visitor", ["b3"], type="dislike")
    service.add_batch(events=make_user_events("visitor", ["b1", "b2"]) + dislike)
    service.merge_users("visitor", "account")
    assert count_with_prefix("b", service.recommend_ids(user_id="account")) >= 8
    assert "b3" not in service.recommend_ids(user_id="account", n=100, include_seen=True)
    assert service.get_response(user_id="visitor")["basis"] == "trending"


def test_result_length_is_limited_by_eligible_items():
    items = [{"id": str(i)} for i in range(5)]
    events = make_user_events("u", "0123") + make_user_events("crawler", "01234")
    service = InMemoryService(items, events)
    assert service.recommend_ids(user_id="u") == ["4"]
    service.add_batch(events=make_user_events("crawler", "01234"))
    assert service.recommend_ids(user_id="crawler") == []
    assert InMemoryService().recommend_ids() == []


def test_the_model_signal_alone_ranks_by_the_lightfm_score(trained_service):
    user = trained_service.dataset.users.ids.find_index("ua3")
    users = trained_service.recommender.compute_embeddings(USERS, np.array([user]))
    items = trained_service.recommender.compute_embeddings(ITEMS, np.arange(100))
    scores = items[:, :-1] @ users[0, :-1] + items[:, -1]
    item_ids = trained_service.dataset.items.ids.names
    expected_ids = [item_ids[item_index] for item_index in np.argsort(-scores)[:10]]
    ids = trained_service.recommend_ids(user_id="ua3", signals={"model": 1}, include_seen=True)
    assert ids == expected_ids


def test_a_score_does_not_depend_on_the_other_candidates(trained_service):
    (single_item,) = trained_service.get_response(user_id="ua1", candidates=["b5"])["items"]
    all_items = trained_service.get_response(user_id="ua1", n=100)["items"]
    scores_by_id = {item["id"]: item["score"] for item in all_items}
    assert scores_by_id["b5"] == pytest.approx(single_item["score"], abs=1e-4)


def test_explanation_sums_to_score_and_cites_history(trained_service):
    boost = [{"filter": {"tag": "a"}, "factor": 2}]
    response = trained_service.get_response(history=["a1", "a2"], explain=True, boost=boost)
    for item in response["items"]:
        explanation = item["because"]
        assert sum(explanation["signals"].values()) == pytest.approx(item["score"], abs=1e-3)
        assert {entry["id"] for entry in explanation["items"]} == {"a1", "a2"}
        assert [entry["id"] for entry in explanation["features"]] == ["tag:a"]
