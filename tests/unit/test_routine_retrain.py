"""A routine retrain keeps an earlier validation run's results, but only while they apply."""

import time
from copy import deepcopy

import numpy as np
import pytest
from warmfm.features.metadata import ModelMetadata
from warmfm.schemas.hyperparameters import Hyperparameters
from warmfm.schemas.requests import RecommendationRequest
from warmfm.training import pipeline, validation_reuse
from warmfm.training.progress import Progress
from warmfm.training.retraining import retrain_model
from warmfm.training.validation_reuse import ActivePipeline

from tests.in_memory_service import (
    YEAR_2015,
    InMemoryService,
    add_timestamps,
    count_with_prefix,
    make_events,
    make_items,
)

EVENTS = add_timestamps(make_events())
LATER = YEAR_2015 + 600 * len(EVENTS)


class ValidationStartedError(Exception):
    pass


@pytest.fixture(scope="module")
def validated_service():
    return InMemoryService(make_items(), EVENTS)


@pytest.fixture
def service(validated_service, monkeypatch):
    def raise_error(*_):
        raise ValidationStartedError

    monkeypatch.setattr(pipeline, "_run_validation", raise_error)
    monkeypatch.setattr(validation_reuse, "MIN_INTERACTION_COUNT", len(EVENTS))
    return deepcopy(validated_service)


def read_pipeline(trained_model):
    """Return the pipeline as a later job reads it from the stored JSON."""
    stored_json = trained_model.data_builder.model_view.metadata.model_dump_json()
    return ActivePipeline.from_model(
        ModelMetadata.model_validate_json(stored_json), trained_model.artifacts
    )


def run_retrain(service, request=None, active=None):
    active = active or read_pipeline(service.trained_model)
    return retrain_model(service.dataset, Hyperparameters(), request or {}, 1, Progress(), active)


def add_events(service, count):
    """Add copies of some users, whose ids end in "-new"."""
    events = sorted(EVENTS, key=lambda event: event["user_id"])[:count]
    events = [event | {"user_id": event["user_id"] + "-new"} for event in events]
    service.add_batch(events=add_timestamps(events, LATER), learn=False)


def test_routine_retrain_fits_new_events_and_keeps_the_choices(service):
    add_events(service, 150)
    before = service.trained_model
    trained_model, result = run_retrain(service)
    assert result["likes"] == before.summary["likes"] + 150
    assert (result["params"], result["blend"]) == (
        before.summary["params"],
        before.summary["blend"],
    )
    assert "validated_at" in result
    assert trained_model.artifacts.ranking_model is before.artifacts.ranking_model
    assert trained_model.artifacts.signal_arrays.keys() == before.artifacts.signal_arrays.keys()
    recommender = trained_model.data_builder.build_recommender(
        trained_model.model, trained_model.artifacts
    )
    new_user_id = "ua0-new"
    assert recommender.build_query(service.dataset.get_user_index(new_user_id)).has_embedding
    items = recommender.recommend_items(RecommendationRequest(user_id=new_user_id))["items"]
    assert count_with_prefix("a", [item["id"] for item in items]) >= 9


def test_growth_is_counted_from_the_validation_run_and_not_from_the_last_retrain(service):
    add_events(service, 150)
    refitted = read_pipeline(run_retrain(service)[0])
    add_events(service, 150)
    with pytest.raises(ValidationStartedError):
        run_retrain(service, active=refitted)


def test_routine_retrain_fits_an_encoder_if_the_validation_run_kept_one(service, monkeypatch):
    monkeypatch.setattr("warmfm.training.sequence_learner.MIN_QUERY_COUNT", 100)
    active = read_pipeline(service.trained_model)
    assert not run_retrain(service, active=active)[0].data_builder.sequence_learner
    active.record.summary["sequence_encoder"] = {"status": "used"}
    learner = run_retrain(service, active=active)[0].data_builder.sequence_learner
    assert len(learner) and np.isfinite(learner.export_state().values).all()


@pytest.mark.parametrize("request_body", [{"force": True}, {"params": {"epochs": 3}}])
def test_request_with_options_is_validated(service, request_body):
    with pytest.raises(ValidationStartedError):
        run_retrain(service, request_body)


@pytest.mark.parametrize(
    "changed_items",
    [
        pytest.param(make_items(items_per_group=80), id="items"),
        pytest.param([item | {"title": "tea cup"} for item in make_items()], id="features"),
        pytest.param([make_items()[0] | {"vectors": {"image": [1, 2]}}], id="vectors"),
    ],
)
def test_changed_catalog_is_validated(service, changed_items):
    service.add_batch(changed_items, learn=False)
    with pytest.raises(ValidationStartedError):
        run_retrain(service)


@pytest.mark.parametrize(
    "update",
    [
        pytest.param({"time": time.time() - validation_reuse.MAX_AGE_SECONDS}, id="expired"),
        pytest.param({"has_time_order": False}, id="order"),
        pytest.param({"sizes": {"interactions": len(EVENTS) - 1}}, id="small"),
    ],
)
def test_record_that_does_not_apply_is_not_reused(service, update):
    active = read_pipeline(service.trained_model)
    with pytest.raises(ValidationStartedError):
        run_retrain(service, active=active._replace(record=active.record.model_copy(update=update)))


def test_log_that_has_shrunk_is_validated(service):
    record = read_pipeline(service.trained_model).record
    assert validation_reuse.is_validation_reusable(record, service.dataset)
    sizes = record.sizes | {"interactions": 2 * len(EVENTS)}
    larger_record = record.model_copy(update={"sizes": sizes})
    assert not validation_reuse.is_validation_reusable(larger_record, service.dataset)
