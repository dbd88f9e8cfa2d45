"""Jobs, models and settings. These routes only queue jobs, which the trainer runs."""

import asyncio
import time
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Request, Response
from pydantic import TypeAdapter
from starlette.concurrency import run_in_threadpool

from warmfm.api import dependencies, serialization
from warmfm.api.auth import require_scope
from warmfm.api.dependencies import PageSize
from warmfm.errors import Conflict
from warmfm.ingest import settings
from warmfm.schemas import responses
from warmfm.schemas.jobs import EvaluationRequest, PurgeRequest, RetrainRequest, dump_set_fields
from warmfm.schemas.timestamps import format_time
from warmfm.storage import jobs, models, purges

router = APIRouter(
    prefix="/v1/admin", tags=["Admin"], dependencies=[Depends(require_scope("admin"))]
)

ACTIVATION_TIMEOUT_SECONDS = 20
_ACTIVATION_POLL_SECONDS = 0.05
IntegerId = Annotated[int, Path(ge=0, lt=2**31)]

_RETRAIN_ADAPTER = TypeAdapter(RetrainRequest)
_EVALUATE_ADAPTER = TypeAdapter(EvaluationRequest)
_PURGE_ADAPTER = TypeAdapter(PurgeRequest)
_SETTINGS_PATCH_ADAPTER = TypeAdapter(responses.Json)
_EXAMPLE_PURGE_WINDOW = {
    "received_from": "2026-03-01T09:00:00Z",
    "received_to": "2026-03-01T10:00:00Z",
}


@router.post(
    "/retrain",
    name="retrain",
    status_code=202,
    openapi_extra=serialization.document_request_body(_RETRAIN_ADAPTER, {"params": {"epochs": 20}}),
)
async def submit_retrain(request: Request) -> responses.Job:
    """The job covers every write made before this call."""
    job_request = await _parse_job_request(request, _RETRAIN_ADAPTER)
    return await _submit_job(request, "retrain", job_request)


@router.post(
    "/evaluate",
    name="evaluate",
    status_code=202,
    openapi_extra=serialization.document_request_body(_EVALUATE_ADAPTER, {"k": 10}),
)
async def submit_evaluation(request: Request) -> responses.Job:
    """The job's result is the report."""
    job_request = await _parse_job_request(request, _EVALUATE_ADAPTER)
    return await _submit_job(request, "evaluate", job_request)


@router.post(
    "/purges",
    name="purge",
    status_code=202,
    openapi_extra=serialization.document_request_body(
        _PURGE_ADAPTER, _EXAMPLE_PURGE_WINDOW | {"dry_run": True}
    ),
)
async def submit_purge(request: Request) -> responses.Job:
    """Deletes junk interactions by time of arrival or by their own timestamp, then retrains.

    Deleting over a fifth of the stored interactions is a 409 unless `force` is true.
    """
    job_request = await _parse_job_request(request, _PURGE_ADAPTER)
    options = purges.PurgeOptions.parse_request(job_request)
    await dependencies.run_query(request, purges.check_purge_request, options)
    return await _submit_job(request, "purge", job_request)


async def _parse_job_request(request: Request, adapter: TypeAdapter[Any]) -> responses.Json:
    return dump_set_fields(await serialization.parse_body(request, adapter))


async def _submit_job(
    request: Request, kind: responses.JobKind, job_request: responses.Json
) -> responses.Job:
    job = await dependencies.run_transaction(request, jobs.submit_job, kind, job_request)
    return _serialize_job(job)


def _serialize_job(job: jobs.Job) -> responses.Job:
    return {
        "id": job.id,
        "kind": job.kind,
        "state": job.state,
        "progress": job.progress,
        "stage": job.stage,
        "request": job.request,
        "automatic": job.automatic,
        "attempts": job.attempts,
        "model": job.model,
        "result": job.result,
        "error": job.error,
        "created_at": _format_utc_time(job.created_at),
        "started_at": _format_utc_time(job.started_at) if job.started_at else None,
        "finished_at": _format_utc_time(job.finished_at) if job.finished_at else None,
    }


def _format_utc_time(date_time: datetime) -> str:
    """Postgres returns times in the session's time zone."""
    return format_time(date_time.timestamp())


@router.get("/jobs", name="list_jobs")
async def list_jobs(request: Request, n: PageSize = 50) -> responses.Jobs:
    """The latest first."""
    recent_jobs = await dependencies.run_query(request, jobs.list_recent_jobs, n)
    return {"jobs": [_serialize_job(job) for job in recent_jobs]}


@router.get("/jobs/{id}", name="get_job")
async def get_job(request: Request, id: IntegerId) -> responses.Job:
    return _serialize_job(await dependencies.run_query(request, jobs.get_job, id))


@router.delete("/jobs/{id}", name="cancel_job")
async def cancel_job(request: Request, id: IntegerId) -> responses.Job:
    """A job that has already ended is left as it is."""
    return _serialize_job(await dependencies.run_transaction(request, jobs.cancel_job, id))


@router.get("/models", name="list_models")
async def list_models(request: Request) -> responses.Models:
    """The kept models, with their metrics."""
    return {"models": await dependencies.run_query(request, models.list_models)}


@router.post(
    "/models/{id}/activate",
    name="activate_model",
    responses={202: {"model": responses.Job, "description": "Not served yet: follow the job"}},
)
async def activate_model(request: Request, response: Response, id: IntegerId) -> responses.Job:
    """Rolls back to a kept model, and waits a while for this process to serve it."""
    # Raises NotFound before a job is queued.
    await dependencies.run_query(request, models.get_model, id)
    job = await dependencies.run_transaction(request, jobs.submit_job, "activate", {"model": id})
    deadline = time.monotonic() + ACTIVATION_TIMEOUT_SECONDS
    while not _is_model_served(request, job):
        if time.monotonic() > deadline:
            response.status_code = 202
            break
        await asyncio.sleep(_ACTIVATION_POLL_SECONDS)
        job = await dependencies.run_query(request, jobs.get_job, job.id)
    return _serialize_job(job)


def _is_model_served(request: Request, job: jobs.Job) -> bool:
    if job.state not in (*responses.UNFINISHED_JOB_STATES, "succeeded"):
        raise Conflict(f"the model was not activated: {job.error or job.state}")
    return job.state == "succeeded" and request.app.state.replica.get_status()["model"] == job.model


@router.get("/settings", name="get_settings")
async def get_settings(request: Request) -> responses.Json:
    """Interaction types, the rating scale, the kinds of fields and the retraining schedule."""
    return await run_in_threadpool(settings.get_settings_document, request.app.state.engine)


@router.patch(
    "/settings",
    name="patch_settings",
    openapi_extra=serialization.document_request_body(
        _SETTINGS_PATCH_ADAPTER, {"types": {"share": {"weight": 3}}}
    ),
)
async def patch_settings(request: Request) -> responses.Json:
    """A JSON merge patch. The answer is the new settings."""
    patch = await serialization.parse_body(request, _SETTINGS_PATCH_ADAPTER)
    updated_settings, position = await run_in_threadpool(
        settings.update_settings, request.app.state.engine, patch
    )
    await request.app.state.replica.register_write(position, 1)
    return updated_settings
