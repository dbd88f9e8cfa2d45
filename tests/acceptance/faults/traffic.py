"""Background writers that retry with event ids, and the invariants to check afterwards."""

import itertools
import os
import signal
import threading
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
import psycopg
import pytest

from tests.in_memory_service import make_events, make_items
from tests.postgres import execute_sql

TIMEOUT_SECONDS = 300  # long enough for a loaded machine
ACTIVE_MODEL_CONDITION = "model_id = (SELECT id FROM models WHERE active)"
SAMPLE_USER_IDS = ["ua0", "ua1", "ub0", "ub1", "unknown user"]


def seed_service(service):
    """Disable automatic retrains and add too few positives for a holdout, so retrains are fast."""
    service.request_json("PATCH", "/v1/admin/settings", {"retrain": {"automatic": False}})
    service.client.add_items(make_items(20))
    service.client.add_interactions(
        make_events(users_per_group=20, items_per_group=20, positives_per_user=6)
    )
    service.wait_until_trained(TIMEOUT_SECONDS)


def get_rss_megabytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


@contextmanager
def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def wait_for_blocked_statement(service, url, prefix):
    """Wait until a statement starting with `prefix` is blocked, and return its transaction id."""
    query = """
        SELECT backend_xid::text FROM pg_stat_activity
        WHERE wait_event_type = 'Lock' AND starts_with(ltrim(query, chr(10)), %s)
    """
    rows = service.wait_until(lambda: execute_sql(url, query, prefix), prefix, TIMEOUT_SECONDS)
    return rows[0][0]


@contextmanager
def block_retrain(service, url):
    """Start a retrain, block it with a table lock while it saves its model, and yield the job."""
    with psycopg.connect(url) as conn:
        conn.execute("LOCK model_parts IN SHARE MODE")
        job = service.request_json(
            "POST", "/v1/admin/retrain", {"force": True, "params": {"epochs": 3}}
        )
        wait_for_blocked_statement(service, url, "INSERT INTO model_parts")
        # On a loaded machine, it may already have starved and been restarted.
        yield service.client.job(job["id"])


def find_leader(services):
    """Return the service whose trainer acquired the lease most recently."""

    def get_last_election_time(service):
        return max(
            (event["timestamp"] for event in service.get_log_events("trainer leading")), default=""
        )

    services[0].wait_until(
        lambda: any(map(get_last_election_time, services)), "a trainer", TIMEOUT_SECONDS
    )
    return max(services, key=get_last_election_time)


class TrafficGenerator:
    """Writes batches of two views by a new user, and retries each until it is acknowledged."""

    def __init__(self, service, *urls, with_readers=False):
        self.user_prefix = uuid.uuid4().hex[:8]
        self._service = service
        self.acknowledged = []
        self.error_responses = []
        self.read_successes = []
        self._batch_counter = itertools.count()
        self._stop_event = threading.Event()
        self._deadline = 0.0
        operations = [self._write_batch, self._write_batch]
        if with_readers:
            operations.append(self._read_recommendations)
        self._threads = [
            threading.Thread(target=self._run_worker, args=(operation, url))
            for url in urls or [service.url]
            for operation in operations
        ]

    def __enter__(self):
        self._deadline = time.time() + 3 * TIMEOUT_SECONDS
        for thread in self._threads:
            thread.start()
        self.wait_for_writes()
        return self

    def __exit__(self, exception_type, *_):
        try:
            if not exception_type:
                self.wait_for_writes()
        finally:
            self._deadline = time.time() + (0 if exception_type else TIMEOUT_SECONDS)
            self._stop_event.set()
            for thread in self._threads:
                thread.join()

    def wait_for_writes(self):
        """Wait until 10 more interactions are acknowledged."""
        target_count = len(self.acknowledged) + 10
        self._service.wait_until(
            lambda: len(self.acknowledged) >= target_count, "writes", TIMEOUT_SECONDS
        )

    def _run_worker(self, operation, url):
        with self._service.create_http_client(self._service.key) as http:
            while not self._stop_event.wait(0.2) and time.time() < self._deadline:
                operation(http, url)

    def _write_batch(self, http, url):
        number = next(self._batch_counter)
        user = f"{self.user_prefix}-{number}"
        items = [f"a{(number + step) % 20}" for step in (0, 7)]
        batch = [{"user_id": user, "item_id": item, "event_id": user} for item in items]
        while time.time() < self._deadline:
            try:
                response = http.post(f"{url}/v1/interactions", json=batch)
                if response.is_success:
                    self.acknowledged.extend((user, item) for item in items)
                    return
                self.error_responses.append(response)
            except httpx.TransportError:
                pass
            time.sleep(0.2)

    def _read_recommendations(self, http, url):
        try:
            response = http.post(f"{url}/v1/recommendations", json={"user_id": "ua0"})
            self.read_successes.append(response.is_success and len(response.json()["items"]) == 10)
        except httpx.TransportError:
            self.read_successes.append(False)

    def assert_consistent(self, url, replicas):
        query = "SELECT user_id, item_id FROM interactions WHERE starts_with(user_id, %s)"
        assert sorted(execute_sql(url, query, self.user_prefix)) == sorted(self.acknowledged)
        # nginx returns 502
        assert {response.status_code for response in self.error_responses} <= {502, 503}
        assert all(self.read_successes)
        assert_converged(url, replicas)
        self._assert_trained_exactly_once(url)

    def _assert_trained_exactly_once(self, url):
        """Assert that every log position was trained on exactly once.

        A skipped position leaves its user without a parameter row. A repeated one shows as a
        decreasing cursor or a duplicate row.
        """
        names_query = (
            f"SELECT name FROM parameters WHERE {ACTIVE_MODEL_CONDITION} AND starts_with(name, %s)"
        )
        rows = [name[1:] for (name,) in execute_sql(url, names_query, f":{self.user_prefix}")]
        assert sorted(rows) == sorted({user for user, _ in self.acknowledged})
        steps = execute_sql(
            url, f"SELECT step, cursor FROM deltas WHERE {ACTIVE_MODEL_CONDITION} ORDER BY step"
        )
        for (step, cursor), (next_step, next_cursor) in itertools.pairwise(steps):
            assert next_step == step + 1 and next_cursor >= cursor


def get_recommendations(service, users=SAMPLE_USER_IDS):
    responses = {
        user: service.request_json("GET", "/v1/recommendations", user_id=user) for user in users
    }
    return [
        (user, item["id"], item["score"]) for user in users for item in responses[user]["items"]
    ]


def are_rankings_close(actual, expected):
    """Compare two lists of (user id, item id, score)."""
    has_same_order = [entry[:2] for entry in actual] == [entry[:2] for entry in expected]
    expected_scores = pytest.approx([entry[2] for entry in expected], abs=1e-3)
    return has_same_order and [entry[2] for entry in actual] == expected_scores


def assert_converged(url, replicas):
    """Assert that all `replicas` reach the log's head on the active model, with equal rankings."""
    count_query = "SELECT count(*) FROM interactions WHERE NOT is_expired"
    query = f"SELECT models.id, position, ({count_query}) FROM models, log WHERE active"

    def is_current(replica):
        status = replica.get_status()
        actual = status["model"], status["trained_position"], status["interactions"]
        return [actual] == execute_sql(url, query)

    for replica in replicas:
        replica.wait_until(replica.is_ready, "a replica", TIMEOUT_SECONDS)
        replica.wait_until(lambda replica=replica: is_current(replica), "training", TIMEOUT_SECONDS)
        failures = replica.get_log_events("replica failed") + replica.get_log_events("child failed")
        assert not failures, failures
    first, *others = replicas
    deadline = time.monotonic() + 20  # for the embedding cache's incremental refresh
    while not all(
        are_rankings_close(get_recommendations(first), get_recommendations(other))
        for other in others
    ):
        assert time.monotonic() < deadline, [get_recommendations(replica) for replica in replicas]
        time.sleep(0.2)
