"""Restored backups must serve their model and continue training it."""

import pytest
from warmfm.storage import schema

from tests.acceptance.faults.traffic import (
    ACTIVE_MODEL_CONDITION,
    TIMEOUT_SECONDS,
    TrafficGenerator,
    assert_converged,
)
from tests.integration.storage.queries import get_backup_path
from tests.postgres import execute_sql

pytestmark = pytest.mark.slow


def read_parameter_vector(url, name):
    return execute_sql(
        url, f"SELECT vector FROM parameters WHERE {ACTIVE_MODEL_CONDITION} AND name = %s", name
    )


def assert_trains_incrementally(service, url, user, items):
    """`user` must already have a parameter row in the restored model."""
    assert_converged(url, [service])
    previous_vector = read_parameter_vector(url, f":{user}")
    model = service.get_status()["model"]
    events = [{"user_id": id, "item_id": item} for id in (user, "new-user") for item in items]
    service.client.add_interactions(events)
    service.wait_until_trained(TIMEOUT_SECONDS)
    assert previous_vector and read_parameter_vector(url, f":{user}") != previous_vector
    assert read_parameter_vector(url, ":new-user")
    assert service.get_status()["model"] == model


def test_backup_under_load_restores_records_and_trainable_model(
    seeded_service, make_service, database_url, tmp_path
):
    with TrafficGenerator(seeded_service) as traffic:
        acknowledged = set(traffic.acknowledged)
        seeded_service.run_command("backup", tmp_path / "backup")
    restored_service = make_service(env={"WARMFM_DATABASE_URL": database_url})
    restored_service.run_command("restore", tmp_path / "backup")
    query = "SELECT * FROM interactions ORDER BY position"
    rows = execute_sql(database_url, query)
    assert rows == execute_sql(seeded_service.database_url, query)[: len(rows)]
    assert acknowledged <= set(
        execute_sql(database_url, "SELECT user_id, item_id FROM interactions")
    )
    for query in "SELECT * FROM items ORDER BY id", "SELECT * FROM users ORDER BY id":
        assert execute_sql(database_url, query) == execute_sql(seeded_service.database_url, query)
    assert_trains_incrementally(restored_service.start(), database_url, "ua0", ["b0", "b1"])
    assert restored_service.get_status()["model"] == seeded_service.get_status()["model"]


@pytest.mark.parametrize("format_version", range(1, int(schema.REVISION) + 1))
def test_model_in_every_backup_format_serves_and_trains(make_service, database_url, format_version):
    # A backup's `text_model` can name a directory that is missing here, and is not on the hub.
    service = make_service(env={"WARMFM_DATABASE_URL": database_url, "HF_HUB_OFFLINE": "1"})
    service.run_command("restore", get_backup_path(format_version))
    assert service.start().get_status()["model"] == 1
    unseen_items_by_user = {"0": {"item/8", "item/10"}, "1": {"item/9", "item/11"}}
    for user, expected_items in unseen_items_by_user.items():
        assert set(service.recommend_ids(user_id=user, n=2, signals={"model": 1})) == expected_items
    assert_trains_incrementally(service, database_url, "0", ["item/1", "item/3"])
