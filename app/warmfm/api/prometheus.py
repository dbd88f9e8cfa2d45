"""Prometheus gauges of the service's state. Each reports the worst value among live workers."""

import asyncio
import os
import time
from collections import Counter, deque
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NoReturn, get_args

from prometheus_client import CollectorRegistry, Gauge, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from sqlalchemy import Engine

from warmfm.errors import Unavailable
from warmfm.schemas.responses import JobKind, JobState
from warmfm.serving.replica import Replica
from warmfm.storage import jobs
from warmfm.storage.connection import begin_snapshot

_SAMPLE_INTERVAL_SECONDS = 1.0
_MAX_LAG_SAMPLES = 86_400
_RECENT_JOB_COUNT = 200

_GAUGES_BY_STATUS_KEY = {
    status_key: Gauge(metric_name, description, multiprocess_mode="livemin")
    for status_key, metric_name, description in (
        ("log_position", "warmfm_log_position", "Last position read from the log"),
        ("trained_position", "warmfm_trained_position", "Last position trained into the model"),
        ("model", "warmfm_model", "Id of the served model"),
        ("users", "warmfm_users", "Users in memory"),
        ("items", "warmfm_items", "Items in memory"),
        ("interactions", "warmfm_interactions", "Interactions in memory"),
    )
}
_READY = Gauge("warmfm_ready", "1 once the replica is loaded", multiprocess_mode="livemin")
_FOLLOWING = Gauge(
    "warmfm_replica_following",
    "1 while new writes are applied",
    multiprocess_mode="livemin",
)
_LAG_POSITIONS = Gauge(
    "warmfm_training_lag_positions", "Writes not yet trained on", multiprocess_mode="livemax"
)
_LAG_SECONDS = Gauge(
    "warmfm_training_lag_seconds", "Age of the oldest untrained write", multiprocess_mode="livemax"
)


class TrainingLagTracker:
    """Estimates the age of the oldest untrained write from samples of the two log positions."""

    def __init__(self) -> None:
        # (log position, time when it was first observed), in ascending order
        self._samples: deque[tuple[int, float]] = deque()

    def update_lag_seconds(self, log_position: int, trained_position: int, now: float) -> float:
        samples = self._samples
        if samples and log_position < samples[-1][0]:  # the database was restored
            samples.clear()
        if not samples or (log_position > samples[-1][0] and len(samples) < _MAX_LAG_SAMPLES):
            samples.append((log_position, now))
        while samples and samples[0][0] <= trained_position:
            samples.popleft()
        return now - samples[0][1] if samples else 0.0


async def update_gauges_periodically(replica: Replica) -> NoReturn:
    """Each worker reports by itself, because a scrape reaches only one of them."""
    lag_tracker = TrainingLagTracker()
    while True:
        status = replica.get_status()
        log_position = status["log_position"]
        trained_position = status["trained_position"]
        for status_key, gauge in _GAUGES_BY_STATUS_KEY.items():
            gauge.set(status[status_key])
        _READY.set(replica.is_ready)
        _FOLLOWING.set(status["replication"] == "following")
        _LAG_POSITIONS.set(max(0, log_position - trained_position))
        _LAG_SECONDS.set(
            lag_tracker.update_lag_seconds(log_position, trained_position, time.monotonic())
        )
        await asyncio.sleep(_SAMPLE_INTERVAL_SECONDS)


def collect_worker_metrics() -> list[Metric]:
    """Merge the workers' metric files. They are briefly missing after /tmp has been cleaned."""
    paths = Path(os.environ["PROMETHEUS_MULTIPROC_DIR"]).glob("*.db")
    try:
        return list(MultiProcessCollector.merge(paths))  # type: ignore[no-untyped-call]
    except FileNotFoundError:
        return []


def render_metrics(engine: Engine) -> bytes:
    registry = CollectorRegistry()
    registry.register(_WorkerCollector())
    registry.register(_JobCollector(engine))
    return generate_latest(registry)


class _WorkerCollector(Collector):
    def collect(self) -> list[Metric]:
        return collect_worker_metrics()


class _JobCollector(Collector):
    """Jobs are read from Postgres, since the trainer may be on another machine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            with begin_snapshot(self._engine) as connection:
                recent_jobs = jobs.list_recent_jobs(connection, _RECENT_JOB_COUNT)
        except Unavailable:
            recent_jobs = None
        is_database_up = recent_jobs is not None
        yield GaugeMetricFamily(
            "warmfm_database_up", "1 if Postgres is reachable", value=int(is_database_up)
        )
        if recent_jobs is not None:
            yield _build_job_count_metric(recent_jobs)
            yield _build_last_failure_metric(recent_jobs)


def _build_job_count_metric(recent_jobs: list[jobs.Job]) -> GaugeMetricFamily:
    counts = Counter((job.kind, job.state) for job in recent_jobs)
    family = GaugeMetricFamily("warmfm_jobs", "Recent jobs", labels=["kind", "state"])
    for labels in product(get_args(JobKind), get_args(JobState)):
        family.add_metric(labels, counts[labels])
    return family


def _build_last_failure_metric(recent_jobs: list[jobs.Job]) -> GaugeMetricFamily:
    failure_times = [
        job.finished_at for job in recent_jobs if job.state == "failed" and job.finished_at
    ]
    latest = max(failure_times).timestamp() if failure_times else 0
    name = "warmfm_last_job_failure_timestamp_seconds"
    return GaugeMetricFamily(name, "When a job last failed, or 0", value=latest)
