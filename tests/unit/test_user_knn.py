"""User-kNN: against a reference, between retrains, and in lists."""

import numpy as np
import pytest
from warmfm.signals import user_knn
from warmfm.signals.user_knn import UserKnnSignal
from warmfm_kernels.user_knn import MAX_EVENTS_PER_ITEM, NEIGHBOR_COUNT

from tests.in_memory_service import InMemoryService, compute_signal_inputs, make_events


def make_likes(histories):
    return [
        {"user_id": user_id, "item_id": item_id, "type": "like"}
        for user_id, item_ids in histories.items()
        for item_id in item_ids
    ]


def test_inputs_match_a_reference():
    # Distinct history lengths avoid ties between similarities.
    rng = np.random.default_rng(0)
    histories = {
        f"u{length}": [f"i{item}" for item in rng.choice(40, length, replace=False)]
        for length in range(2, NEIGHBOR_COUNT + 7)
    }
    service = InMemoryService(events=make_likes(histories))
    matrix = np.zeros((len(histories), len(service.dataset.items)))
    for row, item_ids in enumerate(histories.values()):
        matrix[row, service.dataset.items.ids.find_known_indices(item_ids)] = 1
    lengths = matrix.sum(axis=1)
    for row in 0, 5, len(histories) - 1:
        overlaps = matrix @ (matrix[row] / np.sqrt(matrix.sum(axis=0) + 1))
        similarities = overlaps / np.sqrt(lengths * lengths[row])
        similarities[row] = 0
        similarities[np.argsort(-similarities)[NEIGHBOR_COUNT:]] = 0
        expected = [
            np.log1p(1e5 * similarities**2 @ matrix),
            np.log1p(1e7 * similarities**3 @ matrix),
            np.sqrt((similarities[:, None] * matrix).max(axis=0)),
            np.sqrt(similarities**2 @ matrix / (similarities**2).sum()),
            np.full(matrix.shape[1], np.log1p(1e3 * similarities.max())),
        ]
        actual = compute_signal_inputs(UserKnnSignal, service.recommender, list(histories)[row])
        assert actual == pytest.approx(np.array(expected).T, abs=1e-4)


def test_new_neighbor_counts_at_once_and_an_erased_one_does_not():
    service = InMemoryService(events=make_events(users_per_group=10))
    service.add_batch(events=make_likes({"me": ["rare"], "other": ["rare", "gem"]}), learn=False)
    gem = service.dataset.items.ids.find_index("gem")
    assert compute_signal_inputs(UserKnnSignal, service.recommender, "me")[gem].all()
    service.erase_user("other", learn=False)
    assert not compute_signal_inputs(UserKnnSignal, service.recommender, "me").any()


@pytest.mark.parametrize("seed", range(3))
def test_running_lists_equal_freshly_loaded_ones(seed, monkeypatch):
    monkeypatch.setattr(user_knn, "_EVENTS_PER_SLICE", 7)
    monkeypatch.setattr(user_knn, "MAX_INITIAL_EVENTS", 400)
    rng = np.random.default_rng(seed)
    user_ids = [f"u{user}" for user in range(MAX_EVENTS_PER_ITEM + 30)]
    histories = {user_id: ["popular", *map(str, rng.integers(9, size=2))] for user_id in user_ids}
    service = InMemoryService(events=make_likes(histories))
    data_builder, model, artifacts, _ = service.trained_model
    for _ in range(25):
        user_id, other_id = rng.choice(user_ids, 2, replace=False).tolist()
        match rng.integers(4):
            case 0:
                service.merge_users(user_id, other_id, learn=False)
            case 1:
                service.erase_user(user_id, learn=False)
            case 2:
                service.delete_pair(user_id, "popular", learn=False)
            case _:
                event = {"user_id": user_id, "item_id": str(rng.integers(12))}
                service.add_batch(events=[event | {"type": "dislike"}, event], learn=False)
        fresh_recommender = data_builder.build_recommender(model, artifacts)
        for user_id in user_ids[::40]:
            running = compute_signal_inputs(UserKnnSignal, service.recommender, user_id)
            assert np.array_equal(
                running, compute_signal_inputs(UserKnnSignal, fresh_recommender, user_id)
            )


def test_first_event_of_the_log_finds_a_neighbor():
    likes = make_likes({"other": ["rare", "gem"], "me": ["rare"]})
    service = InMemoryService(events=likes + make_events(users_per_group=10))
    gem = service.dataset.items.ids.find_index("gem")
    assert compute_signal_inputs(UserKnnSignal, service.recommender, "me")[gem].all()
