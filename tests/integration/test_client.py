"""The Python client against a running service."""

import re
import subprocess
import sys
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

import httpx
import numpy as np
import pytest
from warmfm import Client
from warmfm.client import ApiError


class ResponseDroppingTransport(httpx.HTTPTransport):
    """Delivers every request, and raises a timeout instead of the first `drop_count` responses."""

    def __init__(self, drop_count):
        super().__init__()
        self.drop_count = drop_count
        self.request_count = 0

    def handle_request(self, request):
        response = super().handle_request(request)
        response.read()
        self.request_count += 1
        if self.request_count <= self.drop_count:
            raise httpx.ReadTimeout("lost", request=request)
        return response


@pytest.fixture
def make_client(service):
    clients = []

    def create_client(**options):
        clients.append(Client(service.url, service.key, trust_env=False, **options))
        return clients[-1]

    yield create_client
    for client in clients:
        client.close()


def test_retry_does_not_duplicate_event(make_client):
    transport = ResponseDroppingTransport(2)
    client = make_client(transport=transport)
    view = {"user_id": "client-retry", "item_id": "a"}
    client.add_interactions([view, view])
    assert transport.request_count == 3
    assert len(list(client.interactions("client-retry"))) == 2
    assert "event_id" not in view


def test_job_is_not_resubmitted_after_lost_response(make_client):
    transport = ResponseDroppingTransport(1)
    with pytest.raises(httpx.ReadTimeout):
        make_client(transport=transport).purge(1_000_000_000, 1_000_000_001, dry_run=True)
    assert transport.request_count == 1


def test_client_honors_retry_after_and_stops_at_retry_limit(monkeypatch):
    sleep_durations = []
    monkeypatch.setattr("time.sleep", sleep_durations.append)
    transport = httpx.MockTransport(lambda _: httpx.Response(503, headers={"Retry-After": "3"}))
    with pytest.raises(ApiError, match="503: Service Unavailable"):
        Client("http://127.0.0.1", "key", retries=2, transport=transport).status()
    assert len(sleep_durations) == 2
    assert min(sleep_durations) >= 3


def test_client_raises_last_transport_error_at_retry_limit(make_client, monkeypatch):
    transport = ResponseDroppingTransport(10)
    client = make_client(retries=3, transport=transport)
    sleep_durations = []
    monkeypatch.setattr("time.sleep", sleep_durations.append)
    with pytest.raises(httpx.ReadTimeout):
        client.status()
    assert transport.request_count == 4
    for duration, backoff_seconds in zip(sleep_durations, (0.1, 0.2, 0.4), strict=True):
        assert backoff_seconds <= duration <= 1.5 * backoff_seconds


def test_records_are_sent_in_batches_and_read_in_pages(make_client):
    transport = ResponseDroppingTransport(0)
    client = make_client(batch_size=10, transport=transport)
    events = ({"user_id": "client-pages", "item_id": number} for number in np.arange(25))
    assert client.add_interactions(events)["accepted"] == 25
    items = [row["item_id"] for row in client.interactions("client-pages")]
    assert items == [str(number) for number in range(25)]
    assert transport.request_count == 6


def test_rejected_batch_error_reports_stored_count(make_client):
    users = [{"id": f"client-{number}"} for number in range(4)] + [{"id": ""}]
    with pytest.raises(ApiError, match="The 4 records before") as error_info:
        make_client(batch_size=2).add_users(users)
    assert error_info.value.status == 422


@pytest.mark.parametrize("id", [".", "..", "../users/u", "50%", "a b+c", 12345])
def test_edge_case_ids_round_trip(service, id):
    published_at = datetime(2020, 1, 2, tzinfo=UTC)
    service.client.add_items([{"id": id, "published_at": published_at}])
    service.client.patch_item(id, {"title": "Coat"})
    item = service.client.item(id)
    assert (item["id"], item["title"]) == (str(id), "Coat")
    assert item["published_at"] == "2020-01-02T00:00:00Z"
    service.client.delete_item(id)
    assert str(id) not in [entry["id"] for entry in service.client.items()]


def test_read_methods_forward_options(service):
    client = service.client
    ids = [f"client-coat-{number}" for number in range(12)]
    item_filter = {"client_category": "coats"}
    items = [
        {"id": id, "features": item_filter | {"cut": "abc"[index % 3]}}
        for index, id in enumerate(ids)
    ]
    client.add_items(items)
    client.add_interactions(
        {"user_id": f"client-reader-{index}", "item_id": id}
        for index in range(3)
        for id in ids[index : index + 2]
    )
    service.retrain(params={"epochs": 2}, force=True)
    feed = client.feed("client-reader-0", n=3, filter=item_filter)
    assert sorted(item["id"] for item in islice(feed, 50)) == sorted(ids[2:])
    similar = client.similar_items(ids[0], n=20, filter=item_filter, exclude=ids[1:3])
    assert {item["id"] for item in similar} == set(ids[3:])
    assert len(client.feature_items("cut:a", n=2, filter=item_filter)) == 2
    assert len(client.similar_users("client-reader-0", n=2)) == 2
    other_features = {"cut:b", "cut:c"}
    assert {
        entry["id"] for entry in client.similar_features("cut:a", field="cut")
    } == other_features
    assert {entry["id"] for entry in client.suggest_features(ids[0], "cut")} == other_features
    assert len(client.recommend_features("client-reader-0", "cut")) == 3


def test_client_import_loads_no_heavy_dependencies():
    script = "import sys; from warmfm import Client; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numba", "numpy", "sqlalchemy", "fastapi"} & set(loaded_modules)


def test_documented_example_prints_documented_output(service):
    page = (Path(__file__).parents[2] / "docs/client.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    env = service.env | {"WARMFM_URL": service.url, "WARMFM_KEY": service.key}
    output = subprocess.check_output([sys.executable, "-c", example], env=env, text=True)
    assert example.endswith(f"# {output}")
