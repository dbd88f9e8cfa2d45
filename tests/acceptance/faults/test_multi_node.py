"""Three replicas behind nginx and two trainers, on one Postgres behind PgBouncer."""

import os
import signal
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.acceptance.faults.cluster import run_pooled_cluster
from tests.acceptance.faults.traffic import (
    TIMEOUT_SECONDS,
    TrafficGenerator,
    find_leader,
    seed_service,
)
from tests.dashboard import sign_in
from tests.service import Service

pytestmark = pytest.mark.slow

_OUTAGE_EVENT = {"user_id": "outage", "item_id": "a0", "event_id": "outage"}


@pytest.fixture(scope="module")
def deployment():
    """All but the third replica start at once, on an empty database."""
    with ExitStack() as stack:
        cluster = stack.enter_context(run_pooled_cluster())
        env = {"WARMFM_DATABASE_URL": cluster.pooled_url}
        first_replica = Service("--no-trainer", env=env)
        replicas = [
            first_replica,
            *(Service("--no-trainer", env=env, key=first_replica.key) for _ in range(2)),
        ]
        trainers = [Service(command="trainer", env=env) for _ in range(2)]
        for service in replicas + trainers:
            stack.callback(service.close)
        for service in replicas[:2] + trainers:
            service.start(wait=False)
        for replica in replicas[:2]:
            replica.wait_until(replica.is_ready, "readiness", TIMEOUT_SECONDS)
        seed_service(replicas[0])
        url = stack.enter_context(cluster.run_nginx(replicas))
        yield SimpleNamespace(cluster=cluster, replicas=replicas, trainers=trainers, url=url)


@pytest.fixture(scope="module")
def scale_out_traffic(deployment):
    """Start the third replica under load, and return that load's traffic generator."""
    with TrafficGenerator(deployment.replicas[0], deployment.url, with_readers=True) as traffic:
        deployment.replicas[2].start()
    return traffic


def test_replica_joins_under_load_and_rankings_converge(deployment, scale_out_traffic):
    scale_out_traffic.assert_consistent(deployment.cluster.direct_url, deployment.replicas)


def test_after_parameter_gives_read_your_writes_on_any_replica(deployment, scale_out_traffic):
    for number in range(30):
        writer = deployment.replicas[number % 3]
        reader = deployment.replicas[(number + 1) % 3]
        id = f"new-{number}"
        position = writer.request_json("POST", "/v1/items", [{"id": id}])["position"]
        assert reader.recommend_ids(candidates=[id], after=position) == [id]
    future_position_response = reader.http.get(f"/v1/recommendations?after={position + 1}")
    assert future_position_response.status_code == 422


def test_pagination_across_replicas_has_no_duplicates(deployment, scale_out_traffic):
    served_ids = []
    query = {"user_id": "ua0", "n": 4}
    with TrafficGenerator(deployment.replicas[0], deployment.url):
        for replica in deployment.replicas * 2:
            page = replica.request_json("GET", "/v1/recommendations", **query)
            served_ids += [item["id"] for item in page["items"]]
            query["cursor"] = page["next"]
    assert len(set(served_ids)) == 24


def test_a_revoked_key_stops_working_on_every_replica(deployment, scale_out_traffic):
    first_replica = deployment.replicas[0]
    key = first_replica.create_key("read")

    def get_status_codes():
        with first_replica.create_http_client(key) as http:
            return {
                http.get(f"{replica.url}/v1/recommendations").status_code
                for replica in deployment.replicas
            }

    assert get_status_codes() == {200}
    first_replica.run_command("keys", "revoke", "--", key)
    first_replica.wait_until(lambda: get_status_codes() == {401}, "the revocation")


def test_dashboard_session_through_nginx_starts_and_ends_on_every_replica(
    deployment, scale_out_traffic
):
    first_replica = deployment.replicas[0]
    with first_replica.create_http_client(None) as http:
        http.base_url = deployment.url
        assert sign_in(http, first_replica.key, Origin=deployment.url).status_code == 303
        headers = {"Cookie": f"warmfm_session={http.cookies['warmfm_session']}"}
        urls = [f"{replica.url}/dashboard/explorer" for replica in deployment.replicas]
        assert [http.get(url, headers=headers).status_code for url in urls] == [200] * 3
        assert (
            http.post("/dashboard/sign-out", headers={"Origin": deployment.url}).status_code == 303
        )
        assert [http.get(url, headers=headers).status_code for url in urls] == [401] * 3


def test_standby_trainer_takes_over_and_retrains(deployment, scale_out_traffic):
    old_leader = find_leader(deployment.trainers)
    first_replica = deployment.replicas[0]
    with TrafficGenerator(first_replica, deployment.url, with_readers=True) as traffic:
        os.killpg(old_leader.process.pid, signal.SIGKILL)
        job = first_replica.retrain(force=True)
    traffic.assert_consistent(deployment.cluster.direct_url, deployment.replicas)
    assert all(trainer.get_log_events("trainer leading") for trainer in deployment.trainers)
    assert {replica.get_status()["model"] for replica in deployment.replicas} == {job["model"]}


def test_reads_succeed_and_writes_are_rejected_during_postgres_outage(
    deployment, scale_out_traffic
):
    with TrafficGenerator(deployment.replicas[0], deployment.url, with_readers=True) as traffic:
        deployment.cluster.stop_postgres()
        time.sleep(60)
        assert all(replica.is_ready() for replica in deployment.replicas)
        for replica in deployment.replicas:  # a write that waited for Postgres would time out
            response = replica.http.post("/v1/interactions", json=[_OUTAGE_EVENT])
            assert response.status_code == 503
        assert len(traffic.error_responses) >= 10
        deployment.cluster.start_postgres()
    traffic.assert_consistent(deployment.cluster.direct_url, deployment.replicas)
    for response in traffic.error_responses:
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    output_texts = [response.text for response in traffic.error_responses]
    output_texts += [service.read_logs() for service in deployment.replicas + deployment.trainers]
    assert not any(
        deployment.cluster.password in text or deployment.replicas[0].key in text
        for text in output_texts
    )
