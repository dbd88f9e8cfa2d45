"""A small installation whose log counts as long enough for a snapshot."""

import pytest
from warmfm.ingest import settings
from warmfm.snapshots import builder, schedule
from warmfm.snapshots.store import SnapshotStore
from warmfm.storage import lease
from warmfm.storage.connection import begin_transaction
from warmfm.trainer.job_runner import JobRunner
from warmfm.trainer.loop import TrainingLoop

from tests.in_memory_service import make_events, make_items
from tests.integration.storage.queries import write_events, write_records


@pytest.fixture
def train_model(engine, tmp_path):
    """Return a function that trains model 0 up to the head of the log."""
    with begin_transaction(engine) as conn:
        lease_epoch = lease.acquire_lease(conn)
    unused_store = SnapshotStore(tmp_path / "unused", engine.url, read_only=True)
    job_runner = JobRunner(engine, unused_store.data_dir, lease_epoch, None)
    settings.update_settings(engine, {"retrain": {"automatic": False}})
    return TrainingLoop(engine, unused_store, lease_epoch, job_runner).run_iteration


@pytest.fixture
def store(engine, train_model, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "MIN_LOG_POSITIONS", 100)
    monkeypatch.setattr(schedule, "MIN_LOG_POSITIONS", 100)
    write_records(engine, "item", *make_items())
    write_events(engine, *make_events(users_per_group=10))
    train_model()
    return SnapshotStore(tmp_path, engine.url)
