"""The sequence encoder's rows in Postgres, in deltas and in snapshots."""

import time

import numpy as np
import pytest
from warmfm.features.metadata import SEQUENCE
from warmfm.ingest import settings
from warmfm.schemas.requests import RecommendationRequest
from warmfm.serving.replica_state import ReplicaState
from warmfm.snapshots.builder import update_snapshot
from warmfm.storage import parameters
from warmfm.training import pipeline, sequence_learner, splits
from warmfm.training.sequence_learner import NETWORK_BLOCK_SIZE
from warmfm.training.sequence_selection import EncoderGain
from warmfm_kernels.sequence_encoder import NETWORK_ROW_COUNT

from tests.integration.replicas import catch_up, load_from_postgres, poll_once
from tests.integration.storage.queries import make_event, purge_rows, write_events
from tests.integration.trainer import test_replica_equivalence as equivalence
from tests.sequences import FAST_HYPERPARAMETERS, make_sequence_events


@pytest.fixture
def forced_encoder(monkeypatch):
    """Keep the encoder even for a log that is too small for it to help."""
    monkeypatch.setattr(pipeline, "MIN_POSITIVES_FOR_VALIDATION", 100)
    monkeypatch.setattr(splits, "has_time_order", lambda *_: True)
    monkeypatch.setattr(sequence_learner, "MIN_QUERY_COUNT", 1)
    monkeypatch.setattr(EncoderGain, "is_significant", True)


def read_stored_rows(trainer):
    model_id = trainer.get_active_model().id
    return trainer.query(
        lambda conn: next(parameters.read_chunks(conn, model_id, SEQUENCE, with_accumulators=True))
    )


def score_items(state):
    request = RecommendationRequest(
        history=["g0-0", "new0"], n=100, include_seen=True, signals={"sequence": 1}
    )
    items = state.recommender.recommend_items(request)["items"]
    return {item["id"]: item["score"] for item in items}


def test_steps_are_stored_resumed_and_replicated(trainer, forced_encoder):
    engine = trainer.engine
    settings.update_settings(engine, {"retrain": {"automatic": False}})
    purge_rows(engine, force=True, timestamp_from=time.time() - 3_600, timestamp_to=time.time())
    write_events(engine, *make_sequence_events(100))
    trainer.start_job("retrain", force=True, params=FAST_HYPERPARAMETERS)
    assert trainer.complete_job().result["sequence_encoder"]["status"] == "used"
    fitted = read_stored_rows(trainer)
    update_snapshot(engine, trainer.store)
    running = load_from_postgres(engine)

    for step, event_count in enumerate([3, NETWORK_BLOCK_SIZE, 3]):
        item_ids = [f"g0-{index % 12}" for index in range(event_count - 1)] + [f"new{step}"]
        events = [
            make_event(f"reader{step}", item_id, timestamp=1.6e9 + index)
            for index, item_id in enumerate(item_ids)
        ]
        write_events(engine, *events)
        trainer.run_iterations()
        assert poll_once(running).deltas
        stored = read_stored_rows(trainer)
        state = trainer.loop.state.active_trainer.learner.sequence_learner.export_state()
        np.testing.assert_array_equal(stored.values, state.values)
        np.testing.assert_array_equal(stored.accumulators, state.accumulators)
        trainer.restart()

    assert stored.names == [*fitted.names, ":new0", ":new1", ":new2"]
    accumulator_growth = stored.accumulators[: len(fitted.names)] - fitted.accumulators
    assert accumulator_growth.min() >= 0
    assert accumulator_growth[:NETWORK_ROW_COUNT].any()
    catch_up(running)
    expected_scores = score_items(load_from_postgres(engine))
    assert expected_scores["new1"] != 0
    assert score_items(running) == expected_scores
    assert score_items(ReplicaState(engine, trainer.store.load())) == expected_scores


@pytest.mark.slow
def test_replicas_with_an_encoder_agree_after_random_operations(
    trainer, forced_encoder, monkeypatch
):
    equivalence.test_running_restarted_and_fresh_replicas_give_the_same_lists(
        trainer, monkeypatch, seed=4
    )
    assert len(read_stored_rows(trainer).names) > NETWORK_ROW_COUNT
