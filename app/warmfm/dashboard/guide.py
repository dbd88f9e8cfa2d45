"""The first-run guide. The overview shows it until every step is complete or it is dismissed."""

from shlex import quote
from typing import NamedTuple

import numpy as np
from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from warmfm.dashboard import service_metrics
from warmfm.dashboard.auth import create_page_router
from warmfm.dashboard.dependencies import get_replica
from warmfm.dashboard.origins import get_public_origin
from warmfm.dashboard.rendering import render_page
from warmfm.dataset.dataset import Dataset

router = create_page_router()

DISMISSAL_COOKIE = "warmfm_guide_dismissed"
_DISMISSAL_SECONDS = 365 * 86_400


class GuideProgress(NamedTuple):
    interaction_count: int
    item_record_count: int  # without the items that only interactions name
    recommendation_count: int
    shell_origin: str  # quoted for the example commands

    @property
    def is_complete(self) -> bool:
        return all((self.interaction_count, self.item_record_count, self.recommendation_count))


def get_guide_progress(
    request: Request, dataset: Dataset, metrics: service_metrics.ServiceMetrics
) -> GuideProgress:
    item_metadata = dataset.items.metadata
    return GuideProgress(
        len(dataset.interactions),
        int(np.count_nonzero(item_metadata["is_written"] & ~item_metadata["is_deleted"])),
        metrics.recommendation_count,
        quote(get_public_origin(request)),
    )


@router.get("/dashboard/guide")
async def show_guide(request: Request) -> Response:
    metrics = await run_in_threadpool(service_metrics.read_service_metrics)
    dataset = (await get_replica(request).get_state()).dataset
    return render_page("welcome", guide=get_guide_progress(request, dataset, metrics))


@router.post("/dashboard/guide/dismiss")
async def dismiss_guide() -> Response:
    response = RedirectResponse("/", 303)
    response.set_cookie(DISMISSAL_COOKIE, "1", _DISMISSAL_SECONDS, httponly=True, samesite="lax")
    return response
