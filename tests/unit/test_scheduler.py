"""Scheduling of automatic retrains."""

import time
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from warmfm.dataset.dataset import Dataset
from warmfm.features.metadata import ModelMetadata
from warmfm.schemas.settings import Settings
from warmfm.storage.retrain_baseline import RetrainBaseline
from warmfm.trainer.scheduler import RetrainScheduler, is_purge_retrain_due, is_retrain_due


def make_baseline(age_hours=None, **fields):
    recorded_at = datetime.fromtimestamp(
        0 if age_hours is None else time.time() - 3600 * age_hours, UTC
    )
    return replace(RetrainBaseline(0, recorded_at, "", False, 0), **fields)


def is_due(baseline, position, has_grown=False, age_hours=0, fingerprint=None, **retrain_settings):
    dataset = Dataset(Settings.model_validate({"retrain": retrain_settings}))
    fit_time = time.time() - 3600 * age_hours
    model = SimpleNamespace(id=1, cursor=10_000, fitted_position=10_000, created_at=fit_time)
    metadata = ModelMetadata(settings_fingerprint=fingerprint or dataset.settings_fingerprint)
    return is_retrain_due(dataset, model, metadata, baseline, position, has_grown)


@pytest.mark.parametrize(
    ("position", "options", "expected"),
    [
        (1_000_000, {}, False),
        (12_000, {"has_grown": True}, True),
        (12_000, {"has_grown": True, "automatic": False}, False),
        (10_001, {"age_hours": 25}, True),
        (10_001, {"age_hours": 25, "every_hours": None}, False),
        (10_000, {"age_hours": 25}, False),
    ],
)
def test_log_growth_or_model_age_triggers_retrain(position, options, expected):
    assert is_due(make_baseline(), position, **options) == expected


def test_failed_retrain_is_not_retried_immediately():
    baseline = make_baseline(age_hours=0, log_position=12_000)
    assert not is_due(baseline, 12_001, age_hours=25)
    assert is_due(baseline, 15_000, has_grown=True)


@pytest.mark.parametrize("options", [{"age_hours": 100}, {"fingerprint": "other"}])
def test_rollback_suspends_other_triggers_until_the_log_has_grown(options):
    baseline = make_baseline(age_hours=100, log_position=20_000, is_rollback=True)
    assert is_due(replace(baseline, is_rollback=False), 23_999, **options)
    assert not is_due(baseline, 23_999, **options)
    assert is_due(baseline, 24_000, has_grown=True, **options)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"log_position": 10_000}, True),
        ({"log_position": 10_500}, False),
        ({"log_position": 10_500, "age_hours": 2}, True),
        ({"log_position": 10_500, "age_hours": 2, "is_rollback": True}, False),
        ({"purge_position": 10_000}, False),
    ],
)
def test_retrain_after_purge_is_due_at_once_and_then_hourly(fields, expected):
    baseline = make_baseline(**{"age_hours": 0, "purge_position": 10_500} | fields)
    assert is_purge_retrain_due(SimpleNamespace(fitted_position=10_000), baseline) == expected


def test_scheduler_waits_for_idle_writes(monkeypatch):
    scheduler = RetrainScheduler()
    for now, position, expected in (100, 1, False), (102, 2, False), (106, 2, True):
        monkeypatch.setattr("warmfm.trainer.scheduler.time.monotonic", lambda now=now: now)
        assert scheduler.should_start(True, position, backlog=0) == expected
