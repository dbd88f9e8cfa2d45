import time

import pytest
from warmfm.storage import jobs, migrations, models
from warmfm.storage.connection import begin_transaction, create_database_engine

from tests.in_memory_service import make_events


@pytest.mark.slow
def test_rollback_survives_a_restart_of_serve(make_service):
    service = make_service().start()
    events = make_events(users_per_group=20)
    service.client.add_interactions(events[:200])
    old_model = service.retrain(force=True)["model"]
    service.client.add_interactions(events[200:])
    service.retrain(force=True)
    rollback = service.client.wait(service.client.activate(old_model))
    service.stop()
    service.start()
    service.wait_until(
        lambda: len(service.get_log_events("trainer leading")) == 2, "the restarted trainer"
    )
    time.sleep(10)  # a due retrain would be queued 3 s after the trainer has loaded
    assert service.client.jobs()[0]["id"] == rollback["id"]
    assert service.get_status()["model"] == old_model


@pytest.mark.parametrize(("active_model", "expected"), [(1, True), (2, False)])
def test_rollback_made_under_format_0001_holds_after_the_upgrade(postgres, active_model, expected):
    engine = create_database_engine(postgres.create_database(migrated=False))
    with begin_transaction(engine) as conn:
        migrations.run_migrations(conn, "0001")
        conn.exec_driver_sql("UPDATE log SET position = 5000")
        for model_id in (1, 2):
            models.create_model(conn, {}, b"", 1000 * model_id, model_id)
            models.activate_model(conn, model_id, {})
        models.activate_model(conn, active_model, None)
        migrations.upgrade_schema(conn)
        assert jobs.is_rollback_held(conn) == expected
    engine.dispose()
