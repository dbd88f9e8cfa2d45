"""Erasures and purges, against a running trainer."""

import subprocess
from datetime import timedelta

import psycopg
import pytest
from warmfm.config import Config
from warmfm.embedded_postgres import binaries

from tests.acceptance.faults.traffic import (
    TIMEOUT_SECONDS,
    are_rankings_close,
    assert_converged,
    block_retrain,
    get_recommendations,
    wait_for_blocked_statement,
)
from tests.postgres import execute_sql

pytestmark = pytest.mark.slow


def add_trained_user(service, name):
    """Add and train a user whose id, merged visitor id and features all contain `name`."""
    for club in "former", "present":
        features = {"club": f"{club}{name}", "plan": "free"}
        service.client.add_users([{"id": name, "description": f"word{name}", "features": features}])
        ids = name, f"visitor-{name}"
        service.client.add_interactions(
            [{"user_id": id, "item_id": f"a{n}"} for id in ids for n in range(3)]
        )
        service.wait_until_trained(TIMEOUT_SECONDS)
    service.request_json("POST", "/v1/user-merges", {"from_id": f"visitor-{name}", "into_id": name})
    service.wait_until_trained(TIMEOUT_SECONDS)


def find_occurrences(service, name):
    """Return the lines of a database dump and of the logs that contain `name`, plain or in hex."""
    assert_converged(service.database_url, [service])
    command = [binaries.get_bin_directory(Config()) / "pg_dump", service.database_url]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = (dump + service.read_logs()).splitlines()
    return [line[:200] for line in lines if name in line or name.encode().hex() in line]


def activate_model(service, model):
    job = service.wait_for_job(service.request_json("POST", f"/v1/admin/models/{model}/activate"))
    assert job["state"] == "succeeded"
    service.wait_until(
        lambda: service.get_status()["model"] == model, "the rollback", TIMEOUT_SECONDS
    )


def test_rollback_and_reimport_do_not_restore_erased_user(seeded_service, tmp_path):
    name = "quillfeather"
    old_model = seeded_service.get_status()["model"]
    add_trained_user(seeded_service, name)
    seeded_service.run_command("export", "interactions", tmp_path / "old.csv")
    new_model = seeded_service.retrain(force=True)["model"]
    activate_model(seeded_service, old_model)
    assert sum(f":{name}" in line for line in find_occurrences(seeded_service, name)) >= 2

    seeded_service.request_json("DELETE", f"/v1/users/{name}")
    assert find_occurrences(seeded_service, name) == []
    activate_model(seeded_service, new_model)
    seeded_service.run_command("import", "interactions", tmp_path / "old.csv")
    assert find_occurrences(seeded_service, name) == []
    response = seeded_service.request_json("GET", "/v1/recommendations", user_id=name)
    assert response["basis"] == "trending"
    unknown_user_ranking = get_recommendations(seeded_service, ["unknown"])
    expected = [(name, item_id, score) for _, item_id, score in unknown_user_ranking]
    assert are_rankings_close(get_recommendations(seeded_service, [name]), expected)


def test_erasure_removes_feature_value_from_older_model(seeded_service):
    name = "fernwhistle"
    add_trained_user(seeded_service, name)
    seeded_service.retrain(force=True)
    assert any(f"club:former{name}" in line for line in find_occurrences(seeded_service, name))
    seeded_service.request_json("DELETE", f"/v1/users/{name}")
    assert find_occurrences(seeded_service, name) == []


def test_in_flight_retrain_does_not_restore_erased_users(seeded_service):
    """The second user returns under the same id, and must not inherit the old embedding."""
    erased_user = "marrowind"
    returning_user = "thistledown"
    add_trained_user(seeded_service, erased_user)
    add_trained_user(seeded_service, returning_user)
    with block_retrain(seeded_service, seeded_service.database_url) as job:
        for name in erased_user, returning_user:
            seeded_service.request_json("DELETE", f"/v1/users/{name}")
        seeded_service.client.add_interactions(
            [{"user_id": returning_user, "item_id": "b0", "type": "dislike"}]
        )
    assert seeded_service.wait_for_job(job)["state"] == "succeeded"
    assert find_occurrences(seeded_service, erased_user) == []
    [line] = find_occurrences(seeded_service, returning_user)
    assert line.count("\tdislike\t") == 1


def test_in_flight_training_step_does_not_restore_erased_user(seeded_service):
    name = "brackenholt"
    with psycopg.connect(seeded_service.database_url) as conn:
        conn.execute("SELECT FROM models WHERE active FOR NO KEY UPDATE")
        seeded_service.client.add_interactions(
            [{"user_id": name, "item_id": f"a{n}"} for n in range(3)]
        )
        wait_for_blocked_statement(seeded_service, seeded_service.database_url, "UPDATE models")
        seeded_service.request_json("DELETE", f"/v1/users/{name}")
    assert find_occurrences(seeded_service, name) == []


def test_purge_restores_previous_counts_and_rankings(seeded_service):
    def get_database_time():
        return execute_sql(seeded_service.database_url, "SELECT now()")[0][0]

    def get_counts_and_rankings():
        assert_converged(seeded_service.database_url, [seeded_service])
        similar = seeded_service.request_json("GET", "/v1/similar/items", item_id="a0")["items"]
        counts = {
            name: seeded_service.get_status()[name] for name in ("users", "items", "interactions")
        }
        return counts, get_recommendations(seeded_service) + [
            ("a0", item["id"], item["score"]) for item in similar
        ]

    seeded_service.retrain(force=True)
    counts, rankings = get_counts_and_rankings()
    start_time = get_database_time()
    users = [f"bot{n}" for n in range(20)] + ["ua0", "ua1"]
    spam_events = [
        {"user_id": user, "item_id": item} for user in users for item in ("a0", "b19", "spam")
    ]
    seeded_service.client.add_interactions(spam_events)
    assert not are_rankings_close(get_counts_and_rankings()[1], rankings)

    time_window = {
        "received_from": start_time,
        "received_to": get_database_time() + timedelta(milliseconds=1),
    }
    request = {name: time.isoformat() for name, time in time_window.items()} | {"force": True}
    job = seeded_service.request_json("POST", "/v1/admin/purges", request)
    assert seeded_service.wait_for_job(job)["result"]["interactions"] == len(spam_events)
    purged_counts, purged_rankings = get_counts_and_rankings()
    assert purged_counts == counts
    assert are_rankings_close(purged_rankings, rankings), (purged_rankings, rankings)
