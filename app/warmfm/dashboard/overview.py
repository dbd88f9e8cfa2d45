"""The overview page: interaction volume, training lag, latency and live hit rate."""

from typing import Annotated

from fastapi import Query, Request, Response
from starlette.concurrency import run_in_threadpool

from warmfm.dashboard import charts, service_metrics
from warmfm.dashboard.auth import create_page_router
from warmfm.dashboard.dependencies import get_replica
from warmfm.dashboard.guide import DISMISSAL_COOKIE, get_guide_progress
from warmfm.dashboard.rendering import render_page
from warmfm.dashboard.statistics import get_interaction_histogram

router = create_page_router()


@router.get("/")
async def show_overview(
    request: Request, days: Annotated[int | None, Query(ge=1, le=3_650)] = None
) -> Response:
    replica = get_replica(request)
    dataset = (await replica.get_state()).dataset
    histogram = await get_interaction_histogram(dataset)
    metrics = await run_in_threadpool(service_metrics.read_service_metrics)
    guide = get_guide_progress(request, dataset, metrics)
    if not guide.interaction_count:
        return render_page("welcome", guide=guide)
    timeline = histogram.build_timeline(days)
    return render_page(
        "overview",
        status=replica.get_status(),
        guide=None if guide.is_complete or DISMISSAL_COOKIE in request.cookies else guide,
        metrics=metrics,
        latency=metrics.latencies.get(service_metrics.RECOMMENDATIONS_ROUTE),
        type_counts=histogram.type_counts.most_common(),
        undated_count=histogram.undated_count,
        days=days,
        unit=timeline and timeline.unit,
        chart=timeline and charts.build_timeline_chart(timeline),
    )
