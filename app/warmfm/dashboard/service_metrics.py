"""Latency and training lag over all workers, from their Prometheus metric files."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from prometheus_client.samples import Sample

from warmfm.api.prometheus import collect_worker_metrics

RECOMMENDATIONS_ROUTE = "/v1/recommendations"


class Latency(NamedTuple):
    """The upper bounds of the buckets that hold two quantiles. None exceeds the last bound."""

    request_count: int
    median: float | None
    p99: float | None


class ServiceMetrics(NamedTuple):
    latencies: dict[str, Latency]  # by route, the busiest first
    lag_seconds: float
    recommendation_count: int  # successful requests


def read_service_metrics() -> ServiceMetrics:
    families = collect_worker_metrics()
    samples: list[Sample] = [sample for family in families for sample in family.samples]
    lags = (sample.value for sample in samples if sample.name == "warmfm_training_lag_seconds")
    recommendation_count = sum(
        int(value)
        for name, labels, value, *_ in samples
        if name == "warmfm_requests_total"
        and (labels["route"], labels["status"]) == (RECOMMENDATIONS_ROUTE, "200")
    )
    return ServiceMetrics(_compute_latencies(samples), max(lags, default=0), recommendation_count)


def _compute_latencies(samples: list[Sample]) -> dict[str, Latency]:
    buckets_by_route: defaultdict[str, Counter[float]] = defaultdict(Counter)
    for name, labels, value, *_ in samples:
        if name == "warmfm_request_seconds_bucket" and labels["route"].startswith("/v1/"):
            buckets_by_route[labels["route"]][float(labels["le"])] += int(value)
    return {
        route: Latency(
            cumulative_counts[math.inf],
            _estimate_quantile(cumulative_counts, 0.5),
            _estimate_quantile(cumulative_counts, 0.99),
        )
        for route, cumulative_counts in sorted(
            buckets_by_route.items(), key=lambda pair: -pair[1][math.inf]
        )
    }


def _estimate_quantile(cumulative_counts: Counter[float], quantile: float) -> float | None:
    bound = min(
        bound
        for bound, count in cumulative_counts.items()
        if count >= quantile * cumulative_counts[math.inf]
    )
    return bound if bound < math.inf else None
