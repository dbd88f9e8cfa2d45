"""The admin endpoints: jobs, models and purges."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from warmfm.cli import demo_data


@pytest.fixture(scope="module")
def seeded_service(service):
    data = demo_data.generate_demo_data(time.time(), item_count=60, user_count=60)
    service.client.add_items(data.items)
    service.client.add_interactions(data.interactions)
    return service


def test_rollback_is_served_before_response_returns(seeded_service):
    older, newer = (seeded_service.retrain(params={"epochs": 2}, force=True) for _ in range(2))
    assert older["request"] == {"params": {"epochs": 2}, "force": True}
    assert re.fullmatch(r"[\d-]+T[\d:.]+Z", older["finished_at"])
    assert {older["model"], newer["model"]} <= {
        model["id"] for model in seeded_service.client.models()
    }
    response = seeded_service.http.post(f"/v1/admin/models/{older['model']}/activate")
    assert (response.status_code, response.json()["state"]) == (200, "succeeded")
    assert seeded_service.get_status()["model"] == response.json()["model"] != newer["model"]


def test_job_can_be_listed_and_cancelled(seeded_service):
    response = seeded_service.http.post(
        "/v1/admin/retrain", json={"tune": True, "tune_seconds": 600}
    )
    id = response.json()["id"]
    assert response.status_code == 202
    assert id in [job["id"] for job in seeded_service.client.jobs()]
    assert seeded_service.client.cancel(id)["state"] == "cancelled"
    assert seeded_service.client.job(id)["state"] == "cancelled"


def test_status_command_lists_recent_jobs(seeded_service):
    client = seeded_service.client
    job = client.wait(client.purge(1_000_000_000, 1_000_000_001, dry_run=True))
    expected = {key: job[key] for key in ("id", "kind", "state", "progress", "model", "error")}
    assert expected in json.loads(seeded_service.run_command("status", "--json").stdout)["jobs"]
    table = seeded_service.run_command("status").stdout
    assert re.search(rf"{job['id']} +Purge dry run +succeeded", table)


def test_repeated_request_returns_the_same_job(seeded_service):
    def submit_tuning(_):
        return seeded_service.client.retrain(tune=True, tune_seconds=600)["id"]

    with ThreadPoolExecutor(4) as pool:
        [job_id] = set(pool.map(submit_tuning, range(4)))
    seeded_service.client.cancel(job_id)
    requested_jobs = [job for job in seeded_service.client.jobs() if not job["automatic"]]
    assert all(job["finished_at"] for job in requested_jobs)


def test_purge_of_entire_log_without_force_returns_409(seeded_service):
    window = {"received_from": "2001-01-01T00:00:00Z", "received_to": "2999-01-01T00:00:00Z"}
    interaction_count = seeded_service.get_status()["interactions"]
    response = seeded_service.http.post("/v1/admin/purges", json=window)
    assert response.status_code == 409
    assert "set force to true" in response.json()["detail"]
    assert seeded_service.get_status()["interactions"] == interaction_count


def test_purge_dry_run_deletes_nothing(seeded_service):
    interactions_before = list(seeded_service.client.interactions("u1"))
    job = seeded_service.client.wait(
        seeded_service.client.purge(1_000_000_000, time.time(), dry_run=True)
    )
    assert job["request"]["received_from"] == "2001-09-09T01:46:40Z"
    assert list(seeded_service.client.interactions("u1")) == interactions_before != []


def test_client_and_command_purge_by_timestamp(seeded_service):
    client = seeded_service.client
    client.add_interactions(
        {"user_id": "old", "item_id": "i", "timestamp": f"1999-0{month}-01"} for month in (1, 2, 3)
    )
    job = client.purge(timestamp_from="1999-01-01", timestamp_to="1999-04-01", dry_run=True)
    assert client.wait(job)["result"]["interactions"] == 3
    window = "--timestamp-from", "1999-01-01", "--timestamp-to", "1999-03-01"
    result = seeded_service.run_command("purge", *window, "--type", "view")
    assert "Deleted 2 of" in result.stdout
    assert [row["timestamp"] for row in client.interactions("old")] == ["1999-03-01T00:00:00Z"]


@pytest.mark.parametrize(
    ("path", "body", "status", "expected_text"),
    [
        ("retrain", {"params": {"epoch": 3}}, 422, "params.epoch"),
        ("retrain", {"params": {"no_components": 10**9}}, 422, "params.no_components"),
        ("evaluate", {"splits": ["unknown"]}, 422, "splits"),
        ("purges", {"received_to": "2026-01-01T00:00:00Z"}, 422, "received_from"),
        ("purges", {"received_from": 2 * 10**9, "received_to": 10**9}, 422, "received_to"),
        (
            "purges",
            {"timestamp_from": 10**9, "timestamp_to": 10**9, "type": "veiw", "force": True},
            422,
            "'veiw' is not a known",
        ),
        ("models/999999/activate", None, 404, "999999"),
    ],
)
def test_invalid_request_is_rejected_before_job_creation(
    service, path, body, status, expected_text
):
    response = service.http.post(f"/v1/admin/{path}", json=body)
    assert response.status_code == status
    assert expected_text in response.json()["detail"]
