"""A replica loads a model beside its dataset, at a cost that does not depend on the log."""

import numpy as np
import pytest
from warmfm import checkpoints
from warmfm.features.metadata import USERS
from warmfm.features.popularity import PopularityCounters
from warmfm.ingest import interactions, users
from warmfm.storage import event_log

from tests.integration.replicas import catch_up, load_from_postgres, poll_once


def retrain(trainer):
    trainer.start_job("retrain", force=True)
    assert trainer.complete_job().state == "succeeded"


def get_id_row(state, user_id):
    user_index = state.dataset.users.ids.find_index(user_id)
    return state.recommender.get_encoder(USERS).id_rows.array[user_index]


def test_switch_counts_only_the_interactions_since_the_fit(trainer, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_EVENTS_FOR_STORED_COUNTERS", 100)
    state = load_from_postgres(trainer.engine)
    retrain(trainer)
    trainer.add_events(7)
    poll_once(state)
    item_indices = np.arange(len(state.dataset.items))
    expected_totals = state.recommender.get_item_popularity(item_indices)
    counted_lengths = []
    add_weights = PopularityCounters._add_weights

    def record_length(counters, item_indices, *arguments):
        counted_lengths.append(len(item_indices))
        add_weights(counters, item_indices, *arguments)

    monkeypatch.setattr(PopularityCounters, "_add_weights", record_length)
    monkeypatch.delattr(event_log, "read_all_batches")
    state.begin_model_switch()
    fetched_model = state.fetch_active_model()
    for _ in state.load_model(fetched_model):
        pass
    state.activate_model(fetched_model)
    assert state.model == trainer.get_active_model()
    assert sum(counted_lengths) == 7
    assert state.recommender.get_item_popularity(item_indices) == pytest.approx(expected_totals)


def test_embeddings_discarded_after_the_model_was_read_are_not_served(trainer):
    engine = trainer.engine
    state = load_from_postgres(engine)
    retrain(trainer)
    state.begin_model_switch()
    fetched_model = state.fetch_active_model()
    erased_row = fetched_model.stored_model.rows[0].names.split(b"\0").index(b":u2")
    interactions.delete_pair(engine, "u1", "i1")
    users.erase_user(engine, "u2")
    poll_once(state)
    for _ in state.load_model(fetched_model):
        pass
    state.activate_model(fetched_model)
    assert get_id_row(state, "u1") == -1
    assert get_id_row(state, "u3") >= 0
    assert state.dataset.users.ids.find_index("u2") == -1
    assert not state.recommender.get_parameters(USERS, np.array([erased_row])).any()
    catch_up(state)
    assert state.model == trainer.get_active_model()
