"""The next-item and next-order splits, and their count baselines."""

import numpy as np
import pytest
from warmfm.errors import InvalidInput
from warmfm.evaluation.baselines import fit_count_baselines
from warmfm.evaluation.report import run_evaluation
from warmfm.evaluation.sequential_splits import split_by_last_item, split_by_next_order
from warmfm.schemas.hyperparameters import Hyperparameters
from warmfm.schemas.jobs import EvaluationRequest
from warmfm.training.progress import Progress

from tests.in_memory_service import YEAR_2015, InMemoryService

SECONDS_PER_DAY = 86_400


def build_dataset(rows):
    """`rows` are a user id, an item id, a type and a time in days."""
    events = [
        {"user_id": u, "item_id": i, "type": type, "timestamp": YEAR_2015 + day * SECONDS_PER_DAY}
        for u, i, type, day in rows
    ]
    service = InMemoryService(train=False)
    service.add_batch(events=events, learn=False)
    return service.dataset


def list_pairs(dataset, events):
    return sorted(
        (dataset.users.ids.names[user], dataset.items.ids.names[item])
        for user, item in events[["user", "item"]].tolist()
    )


def evaluate_split(rows, name):
    request = EvaluationRequest(splits=[name], k=3)
    report = run_evaluation(build_dataset(rows), Hyperparameters(epochs=2), request, 1, Progress())
    methods = report["splits"][name]["methods"]
    return {method: metrics["ndcg"]["mean"] for method, metrics in methods.items()}


def test_next_item_split_holds_out_each_users_last_positive_by_time():
    dataset = build_dataset(
        [
            ("late arrival", "b", "view", 2),
            ("late arrival", "a", "view", 1),
            ("single", "a", "view", 1),
            *[("repeater", "milk", "purchase", day) for day in range(6)],
            ("repeater", "a", "dislike", 7),
        ]
    )
    split = split_by_last_item(dataset)
    assert list_pairs(dataset, split.test_events) == [("late arrival", "b"), ("repeater", "milk")]
    assert split.test_events["weight"].all()
    expected_pairs = [("late arrival", "a"), *[("repeater", "milk")] * 5, ("single", "a")]
    assert list_pairs(dataset, split.train_events) == expected_pairs


def test_next_order_split_keeps_the_first_later_order_of_returning_buyers():
    rows = [("buyer", f"old{index}", "purchase", index) for index in range(54)]
    rows += [
        ("buyer", "viewed", "view", 100),
        ("buyer", "old0", "purchase", 101),
        ("buyer", "new", "purchase", 101.001),
        ("buyer", "second order", "purchase", 102),
        ("first-time buyer", "old0", "purchase", 101),
        ("first-time buyer", "old1", "purchase", 103),
    ]
    dataset = build_dataset(rows)
    split = split_by_next_order(dataset)
    assert list_pairs(dataset, split.test_events) == [("buyer", "new"), ("buyer", "old0")]
    assert len(split.train_events) == 54


def test_count_baselines_count_purchases_and_transitions_within_users():
    dataset = build_dataset(
        [
            *[("u", item, "purchase", day) for day, item in enumerate("abab")],
            ("u", "c", "view", 5),
            ("v", "a", "view", 6),
        ]
    )
    items = np.array([dataset.items.ids.find_index(item) for item in "abc"])
    counts = {
        (name, user): baseline.score_items(dataset.users.ids.find_index(user), items).astype(int)
        for name, baseline in fit_count_baselines(dataset).items()
        for user in "uv"
    }
    assert {key: values.tolist() for key, values in counts.items()} == {
        ("most often bought by this user", "u"): [2, 2, 0],
        ("most often bought by this user", "v"): [0, 0, 0],
        ("follows the last item", "u"): [0, 0, 0],
        ("follows the last item", "v"): [0, 2, 0],
    }


def test_transition_baseline_is_exact_on_a_deterministic_sequence():
    rows = [
        (f"u{user}", f"i{(user + step) % 40}", "view", user + step / 10)
        for user in range(200)
        for step in range(6)
    ]
    scores = evaluate_split(rows, "next-item")
    assert scores["follows the last item"] == 1
    assert scores["popular"] < 0.2


def test_frequency_baseline_is_exact_on_repeated_orders():
    rows = [
        (f"u{user}", f"i{(user + line) % 40}", "purchase", 7 * week + user / 10)
        for week in range(8)
        for user in range(100)
        for line in range(3)
    ]
    scores = evaluate_split(rows, "next-order")
    assert scores["most often bought by this user"] == 1
    assert scores["popular"] < 0.3


@pytest.mark.parametrize("name", ["next-item", "next-order"])
def test_sequential_split_is_skipped_without_returning_users(name):
    rows = [(f"u{index}", f"i{index % 200}", "view", index) for index in range(1200)]
    with pytest.raises(InvalidInput, match=f"{name}: nothing that was held out"):
        evaluate_split(rows, name)
