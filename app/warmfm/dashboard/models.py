"""The model and job pages. As in the API, an action only queues a job for the trainer."""

from typing import Annotated, Any

from fastapi import Path, Request, Response
from fastapi.responses import RedirectResponse

from warmfm.api import dependencies
from warmfm.dashboard import charts
from warmfm.dashboard.auth import create_page_router, parse_form
from warmfm.dashboard.rendering import build_url, render_page
from warmfm.evaluation.formatting import format_report
from warmfm.schemas.jobs import RetrainRequest, validate_options
from warmfm.schemas.responses import UNFINISHED_JOB_STATES, JobKind
from warmfm.storage import jobs, models

router = create_page_router()

IntegerId = Annotated[int, Path(ge=0, lt=2**31)]

_SEARCHED_JOB_COUNT = 100
_LISTED_JOB_COUNT = 15


@router.get("/dashboard/models")
async def show_models(request: Request, model: int | None = None) -> Response:
    retained_models = await dependencies.run_query(request, models.list_models)
    recent_jobs = await dependencies.run_query(request, jobs.list_recent_jobs, _SEARCHED_JOB_COUNT)
    selected_model = next(
        (
            candidate
            for candidate in retained_models
            if (candidate["active"] if model is None else candidate["id"] == model)
        ),
        None,
    )
    fit = None
    if selected_model:
        fit = _build_fit_context(selected_model["metrics"] | {"params": selected_model["params"]})
    evaluation = next(
        (job for job in recent_jobs if (job.kind, job.state) == ("evaluate", "succeeded")), None
    )
    return render_page(
        "models",
        models=retained_models,
        selected_model=selected_model,
        fit=fit,
        is_rollback_held=await dependencies.run_query(request, jobs.is_rollback_held),
        jobs=recent_jobs[:_LISTED_JOB_COUNT],
        evaluation=evaluation,
        report=evaluation and _build_report_context(evaluation.result),
    )


@router.get("/dashboard/jobs/{id}")
async def show_job(request: Request, id: IntegerId) -> Response:
    job = await dependencies.run_query(request, jobs.get_job, id)
    result = job.result or {}
    is_unfinished = job.state in UNFINISHED_JOB_STATES
    pending_jobs = (
        await dependencies.run_query(request, jobs.list_pending_jobs)
        if job.state == "queued"
        else []
    )
    return render_page(
        "job",
        refresh=is_unfinished,
        job=job,
        is_unfinished=is_unfinished,
        blocking_job=_find_blocking_job(job, pending_jobs),
        fit=_build_fit_context(result) if _has_fit_details(job) else None,
        report=_build_report_context(result) if "splits" in result else None,
    )


@router.post("/dashboard/retrain")
async def submit_retrain(request: Request) -> Response:
    fields = await parse_form(request)
    options: dict[str, Any] = {"tune": "tune" in fields}
    if options["tune"] and "tune_seconds" in fields:
        options["tune_seconds"] = fields["tune_seconds"]
    return await _submit_job(request, "retrain", validate_options(RetrainRequest, options))


@router.post("/dashboard/evaluate")
async def submit_evaluation(request: Request) -> Response:
    return await _submit_job(request, "evaluate", {})


@router.post("/dashboard/models/{id}/activate")
async def submit_activation(request: Request, id: IntegerId) -> Response:
    # Raises NotFound before a job is queued.
    await dependencies.run_query(request, models.get_model, id)
    return await _submit_job(request, "activate", {"model": id})


@router.post("/dashboard/jobs/{id}/cancel")
async def cancel_job(request: Request, id: IntegerId) -> Response:
    return _redirect_to_job(await dependencies.run_transaction(request, jobs.cancel_job, id))


async def _submit_job(request: Request, kind: JobKind, job_request: dict[str, Any]) -> Response:
    return _redirect_to_job(
        await dependencies.run_transaction(
            request, jobs.submit_job, kind, job_request, allow_stale=True
        )
    )


def _redirect_to_job(job: jobs.Job) -> Response:
    return RedirectResponse(build_url(f"jobs/{job.id}"), 303)


def _find_blocking_job(job: jobs.Job, pending_jobs: list[jobs.Job]) -> jobs.Job | None:
    """Return the first job that `job` waits for. An activation waits only for another one."""
    earlier_jobs = (other for other in pending_jobs if other.id < job.id)
    return next(
        (
            earlier_job
            for earlier_job in earlier_jobs
            if job.kind != "activate" or earlier_job.kind == "activate"
        ),
        None,
    )


def _has_fit_details(job: jobs.Job) -> bool:
    """A purge or tuning job can have a result although it fitted no model."""
    result = job.result or {}
    return bool(result.get("trials")) or "score" in result or "params" in result


def _build_fit_context(result: dict[str, Any]) -> dict[str, Any]:
    """A fit on little data has no holdout, and so no validation curve or learned ranking model."""
    trials = result.get("trials") or []
    return {
        "curve": charts.build_score_chart("check", result.get("curve") or []),
        "signal_weights": sorted((result.get("blend") or {}).items(), key=lambda pair: -pair[1]),
        "params": result.get("params") or {},
        "trials": trials,
        "tuned_params": list(dict.fromkeys(name for trial in trials for name in trial["params"])),
        "trial_scores": charts.build_score_chart("trial", [trial["score"] for trial in trials]),
    }


def _build_report_context(result: dict[str, Any]) -> dict[str, Any]:
    ndcgs = [
        [(method, values["ndcg"]["mean"]) for method, values in split["methods"].items()]
        for split in result["splits"].values()
    ]
    return {"tables": format_report(result), "ndcgs": ndcgs}
