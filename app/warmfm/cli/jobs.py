"""The commands that submit jobs to the trainer, and show their status."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmfm.cli.context import open_existing_database
from warmfm.cli.output import console, print_table
from warmfm.errors import InvalidInput

if TYPE_CHECKING:
    from warmfm.storage.jobs import Job

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

_RECENT_JOB_COUNT = 10


def retrain_model(
    tune: Annotated[bool, typer.Option("--tune", help="Search for better settings first.")] = False,
    tune_seconds: Annotated[
        float | None, typer.Option("--tune-seconds", help="How long to search.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--param", metavar="NAME=VALUE", help="A model setting, such as epochs=20. Repeatable."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Promote it even if worse.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fit a new model to everything stored, and promote it unless it is worse."""
    from warmfm.cli.job_monitor import run_job
    from warmfm.schemas.jobs import RetrainRequest

    params = dict(map(_parse_assignment, assignments)) if assignments else None
    options = {"params": params, "tune": tune, "tune_seconds": tune_seconds, "force": force}
    job = run_job("retrain", RetrainRequest, options)
    if as_json:
        print(json.dumps({"state": job.state, "model": job.model, "result": job.result}))
    else:
        _print_retrain_result(job)


def _parse_assignment(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator:
        raise InvalidInput(f"--param {text}: expected NAME=VALUE")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def _print_retrain_result(job: Job) -> None:
    print_table(f"{job.label} (job {job.id})", ("", ""), _summarize_retrain(job.result or {}))
    console.print(
        job.error
        or f"Model {job.model} is now in service. `warmfm evaluate` compares it with baselines."
    )


def _summarize_retrain(result: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yield labelled rows. A rejected, routine or small retrain has only some of the keys."""
    if "likes" in result:
        yield "Positive user-item pairs", f"{result['likes']:,}"
    if result.get("score") is not None:
        yield "Holdout score of the embeddings", result["score"]
    if "validated_at" in result:
        yield "Validation reused from", result["validated_at"]
    if blend := result.get("blend"):
        signals = sorted(blend, key=blend.get, reverse=True)
        shares = [f"{signal} {blend[signal]:.0%}" for signal in signals if blend[signal] >= 0.01]
        yield "Signals in the ranking", ", ".join(shares)
    if params := result.get("params"):
        yield "Hyperparameters", " ".join(f"{name}={value}" for name, value in params.items())
    if "seconds" in result:
        yield "Duration", f"{result['seconds']:,.0f} s"


def evaluate_model(
    splits: Annotated[
        list[str] | None,
        typer.Option(
            "--split",
            help="random, cold-item, cold-user, time, replay, next-item or next-order. Repeatable.",
        ),
    ] = None,
    k: Annotated[int | None, typer.Option("--k", "-k", help="The length of the lists.")] = None,
    include_seen: Annotated[
        bool, typer.Option("--include-seen", help="Count repeats, as for groceries.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score the service's ranking on held-out interactions, beside baselines."""
    from warmfm.cli.job_monitor import run_job
    from warmfm.evaluation.formatting import format_report
    from warmfm.schemas.jobs import EvaluationRequest

    options = {"splits": splits, "k": k, "include_seen": include_seen}
    report = run_job("evaluate", EvaluationRequest, options).result
    if as_json:
        print(json.dumps(report))
    else:
        for title, header, rows in format_report(report):
            print_table(title, header, rows)


def purge_interactions(
    received_from: Annotated[
        str | None, typer.Option(metavar="TIME", help="The first time of arrival.")
    ] = None,
    received_to: Annotated[
        str | None, typer.Option(metavar="TIME", help="The end of arrivals, exclusive.")
    ] = None,
    timestamp_from: Annotated[
        str | None, typer.Option(metavar="TIME", help="The first of their own timestamps.")
    ] = None,
    timestamp_to: Annotated[
        str | None, typer.Option(metavar="TIME", help="The end of timestamps, exclusive.")
    ] = None,
    type: Annotated[str | None, typer.Option(help="Only this interaction type.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count them.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Allow deleting over a fifth.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete the interactions in a window of time, then retrain."""
    from warmfm.cli.job_monitor import run_job
    from warmfm.schemas.jobs import PurgeRequest

    options = {
        "received_from": received_from,
        "received_to": received_to,
        "timestamp_from": timestamp_from,
        "timestamp_to": timestamp_to,
        "type": type,
        "dry_run": dry_run,
        "force": force,
    }
    job = run_job("purge", PurgeRequest, options)
    if as_json:
        print(json.dumps({"state": job.state, "model": job.model, "result": job.result}))
        return
    counts = "{interactions:,} of {total_interactions:,} interactions".format_map(job.result)
    if not dry_run:
        print(f"Deleted {counts}. {job.error or f'Model {job.model} is now in service.'}")
    elif job.result["requires_force"]:
        print(f"Would delete {counts}, which is over a fifth and requires --force.")
    else:
        print(f"Would delete {counts}.")


def print_status(as_json: AsJson = False) -> None:
    """Show how far the model has learned, and the latest jobs."""
    from warmfm.storage import event_log, jobs, models
    from warmfm.storage.connection import begin_snapshot

    with open_existing_database() as engine, begin_snapshot(engine) as connection:
        head_position = event_log.get_head_position(connection)
        model = models.get_active_model(connection)
        recent_jobs = jobs.list_recent_jobs(connection, _RECENT_JOB_COUNT)
    summary = {
        "log_position": head_position,
        "trained_position": model.cursor if model else 0,
        "model": model.id if model else 0,
    }
    if as_json:
        print(json.dumps(summary | {"jobs": list(map(_summarize_job, recent_jobs))}))
        return
    print_table("Status", ("", ""), summary.items())
    if rows := [_summarize_job(job) | {"kind": job.label} for job in recent_jobs]:
        print_table("Latest jobs", list(rows[0]), [list(row.values()) for row in rows])


def _summarize_job(job: Job) -> dict[str, object]:
    return {
        "id": job.id,
        "kind": job.kind,
        "state": job.state,
        "progress": job.progress,
        "model": job.model,
        "error": job.error,
    }
