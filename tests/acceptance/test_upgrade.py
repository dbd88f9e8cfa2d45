"""A server of this release on an installation of 0.1.0, compared with that release's responses."""

import json

import pytest

from tests.fixtures.record_installation import BACKUP_PATH, RECORDING_PATH, send_request
from tests.integration.storage.queries import load_format_0001, make_event
from tests.service import Service

RECORDING = json.loads(RECORDING_PATH.read_text())


def select_recorded_fields(actual, recorded):
    """Return `actual` without the fields that later releases added, and with equal floats where
    they differ by rounding only."""
    if isinstance(actual, dict) and isinstance(recorded, dict):
        names = actual.keys() & recorded.keys()
        return {name: select_recorded_fields(actual[name], recorded[name]) for name in names}
    if isinstance(actual, list) and isinstance(recorded, list) and len(actual) == len(recorded):
        return list(map(select_recorded_fields, actual, recorded, strict=True))
    is_close = isinstance(recorded, float) and actual == pytest.approx(recorded, abs=2e-4)
    return recorded if is_close else actual


def get_expected_responses():
    """Apply the changelog's one change of stored settings to the recording."""
    text = json.dumps([entry["response"] for entry in RECORDING["responses"]])
    return json.loads(text.replace('"hides": true', '"hides": "auto"'))


def replay_requests(service):
    return [
        select_recorded_fields(
            send_request(service, RECORDING["keys"][entry["key"]], entry["path"]), entry["response"]
        )
        for entry in RECORDING["responses"]
    ]


def assert_old_model_learns_new_writes(service):
    model_id = service.get_status()["model"]
    retried_event = make_event("buyer", "item/7", type="dislike", event_id="order-77")
    events = [retried_event, make_event("visitor-2", "item/1", type="purchase", quantity=2)]
    result = service.client.add_interactions(events)
    assert (result["accepted"], result["duplicates"]) == (1, 1)
    service.client.merge_users("visitor-2", "account-2")
    service.client.add_items([{"id": "new", "features": {"tag": ["odd"]}}])
    service.wait_until_trained()
    response = service.client.recommend("account-2", n=100)
    assert (response["model"], response["basis"]) == (model_id, "personal")
    assert {"new", "item/1"} & {item["id"] for item in response["items"]} == {"new"}


def test_installation_of_0_1_0_upgrades_in_place_and_from_its_backup(postgres):
    url = postgres.create_database(migrated=False)
    load_format_0001(url, BACKUP_PATH)
    with Service(env={"WARMFM_DATABASE_URL": url}) as service:
        assert "Migrating the database from format 0001" in service.read_logs()
        assert replay_requests(service) == get_expected_responses()
        assert_old_model_learns_new_writes(service)

        service.run_command("restore", BACKUP_PATH, "--overwrite")
        service.wait_until(
            lambda: replay_requests(service) == get_expected_responses(), "the restored state", 300
        )
        assert_old_model_learns_new_writes(service)

        old_model_id = service.get_status()["model"]
        assert service.retrain(force=True)["model"] > old_model_id
        service.client.wait(service.client.activate(old_model_id))
        service.wait_until(lambda: service.get_status()["model"] == old_model_id, "the rollback")
    postgres.drop_database(url)
