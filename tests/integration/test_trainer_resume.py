"""Training that stops and resumes from Postgres alone."""

import numpy as np
import pytest
from warmfm.checkpoints import load_dataset
from warmfm.ingest import interactions, records
from warmfm.storage import event_log, lease, models, parameters
from warmfm.storage.connection import begin_snapshot, begin_transaction, create_database_engine
from warmfm.trainer.online_trainer import OnlineTrainer, ensure_initial_model

from tests.in_memory_service import make_events, make_items


def generate_batches():
    """Yield (items, events) batches. Each adds users, items and tags, and rewrites item a0."""
    events = [
        event | {"timestamp": 1.6e9 + index}
        for index, event in enumerate(make_events(users_per_group=30))
    ]
    for number in range(6):
        tags = {"tag": [f"tag{number}", f"tag{number // 2}", "a"]}
        items = [*make_items()[number::6], {"id": "a0", "features": tags}]
        yield items, events[100 * number : 100 * (number + 1)]


def train_and_read_tables(url, reload_each_step):
    engine = create_database_engine(url)
    with begin_transaction(engine) as conn:
        lease_epoch = lease.acquire_lease(conn)
        ensure_initial_model(conn)
    for number, (items, events) in enumerate(generate_batches()):
        records.replace_records(engine, "item", items)
        interactions.write_batch(engine, events)
        with begin_snapshot(engine) as conn:
            if reload_each_step or not number:
                dataset, cursor = load_dataset(conn)
                online_trainer = OnlineTrainer(conn, dataset, 0)
            else:
                batch = event_log.read_next_batch(conn, cursor, 10_000)
                online_trainer.apply_changes(dataset.apply_batch(batch))
                cursor = batch.cursor
        online_trainer.train_step(engine, lease_epoch, cursor.position)
    with begin_snapshot(engine) as conn:
        tables = [
            next(parameters.read_chunks(conn, 0, entity_type, with_accumulators=True))
            for entity_type in (0, 1)
        ]
        assert models.get_active_model(conn).cursor == event_log.get_head_position(conn)
    engine.dispose()
    return tables


def test_resumed_training_equals_uninterrupted_training_bit_for_bit(postgres):
    uninterrupted, resumed = (
        train_and_read_tables(postgres.create_database(), reload_each_step)
        for reload_each_step in (False, True)
    )
    for expected, actual in zip(uninterrupted, resumed, strict=True):
        assert expected.names == actual.names
        assert len(np.unique(expected.accumulators)) > 1000
        for field in "weights", "values", "accumulators":
            assert getattr(expected, field).tobytes() == getattr(actual, field).tobytes()


def test_a_step_that_has_lost_the_lease_commits_nothing(engine):
    with begin_transaction(engine) as conn:
        lease_epoch = lease.acquire_lease(conn)
        ensure_initial_model(conn)
        lease.release_lease(conn, lease_epoch)
        assert lease.acquire_lease(conn) == lease_epoch + 1
    interactions.write_batch(engine, make_events(users_per_group=2))
    with begin_snapshot(engine) as conn:
        dataset, cursor = load_dataset(conn)
        online_trainer = OnlineTrainer(conn, dataset, 0)
    with pytest.raises(lease.LeaseLostError):
        online_trainer.train_step(engine, lease_epoch, cursor.position)
    with begin_snapshot(engine) as conn:
        assert models.get_active_model(conn).cursor == 0
        assert list(parameters.read_chunks(conn, 0, 0)) == []
