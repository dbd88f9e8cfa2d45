"""The trainer's job queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Numeric,
    func,
    insert,
    literal,
    select,
    update,
)

from warmfm import limits
from warmfm.errors import Conflict, NotFound, Overloaded
from warmfm.schemas.responses import JobKind, JobState
from warmfm.storage import event_log, models, retrain_baseline
from warmfm.storage.schema import jobs

_MAX_ATTEMPTS = 3
_QUEUE_LOCK_ID = int.from_bytes(b"wfmjobs")
_IS_PENDING = jobs.c.state.in_(["queued", "running"])
_IS_RUNNING = jobs.c.state == "running"


@dataclass(frozen=True)
class Job:
    id: int
    kind: JobKind
    request: dict[str, Any]
    automatic: bool
    state: JobState
    progress: float
    stage: str
    model: int | None
    result: Any
    error: str | None
    attempts: int
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    start_position: int | None

    @property
    def changes_model(self) -> bool:
        return self.kind != "evaluate" and not self.request.get("dry_run")

    @property
    def label(self) -> str:
        """The job's name in pages and tables, which is more specific than `kind`."""
        if self.request.get("tune"):
            return "Tuning"
        if self.request.get("dry_run"):
            return "Purge dry run"
        return self.kind.capitalize()


def submit_job(
    conn: Connection,
    kind: JobKind,
    request: dict[str, Any],
    automatic: bool = False,
    allow_stale: bool = False,
) -> Job:
    """Queue a job, or return the job that an identical request has already created.

    A running job has not read writes made since it started. If there are any, it is returned
    only with `allow_stale`.
    """
    lock_queue(conn)
    if not automatic and (duplicate := _find_duplicate(conn, kind, request, allow_stale)):
        return duplicate
    if kind == "retrain" and not automatic:
        is_superseded = _IS_PENDING & jobs.c.automatic & (jobs.c.kind == "retrain")
        error = "This automatic retrain was replaced by a requested one."
        _end_jobs(conn, is_superseded, state="cancelled", error=error)
    # Activations have their own limit, so that a full queue cannot block a rollback.
    competing_jobs = [
        job for job in list_pending_jobs(conn) if (job.kind == "activate") == (kind == "activate")
    ]
    if len(competing_jobs) >= limits.MAX_QUEUED_JOBS:
        raise Overloaded(
            f"{limits.MAX_QUEUED_JOBS} jobs are waiting. Cancel one, or try again later."
        )
    row = {"kind": kind, "request": request, "automatic": automatic}
    return _fetch_jobs(conn, insert(jobs).values(row).returning(jobs))[0]


def submit_automatic_retrain(conn: Connection, force: bool = False) -> Job | None:
    """Return a new or queued retrain, or None during a rollback hold or if the queue is full."""
    lock_queue(conn)
    if is_rollback_held(conn):
        return None
    pending_jobs = list_pending_jobs(conn)
    queued_retrains = [
        job for job in pending_jobs if (job.kind, job.state) == ("retrain", "queued")
    ]
    if queued_retrains or len(pending_jobs) >= limits.MAX_QUEUED_JOBS:
        return next(iter(queued_retrains), None)
    return submit_job(conn, "retrain", {"force": True} if force else {}, automatic=True)


def is_rollback_held(conn: Connection) -> bool:
    """Return whether a rollback currently suspends automatic retraining."""
    return retrain_baseline.read_baseline(conn).is_rollback


def lock_queue(conn: Connection) -> None:
    """Serialize submissions, claims and activations until `conn` commits."""
    conn.execute(select(func.pg_advisory_xact_lock(_QUEUE_LOCK_ID)))


def _find_duplicate(
    conn: Connection, kind: JobKind, request: dict[str, Any], allow_stale: bool
) -> Job | None:
    """Return the job with an equal request, unless another model change was requested after it."""
    options = _drop_unset_options(request)
    for job in reversed(list_pending_jobs(conn)):
        if job.automatic:
            continue
        if job.kind == kind and _drop_unset_options(job.request) == options:
            return job if allow_stale or not _is_stale(conn, job) else None
        if job.changes_model:
            return None
    # An activation can finish between the two requests of a double click.
    for job in list_recent_jobs(conn, 1):
        if kind == job.kind == "activate" and job.state == "succeeded" and job.request == request:
            active_model = models.get_active_model(conn)
            return job if active_model and active_model.id == job.model else None
    return None


def _drop_unset_options(request: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in request.items() if value is not None and value is not False
    }


def _is_stale(conn: Connection, job: Job) -> bool:
    """Return whether `job` may have missed a write that a new job would read."""
    if job.started_at is None or job.state == "queued" or job.kind == "activate":
        return False
    if job.kind == "purge":
        return datetime.fromisoformat(job.request["received_to"]) > job.started_at
    return job.start_position != event_log.get_head_position(conn)


def get_job(conn: Connection, job_id: int) -> Job:
    matches = _fetch_jobs(conn, select(jobs).where(_match_id(job_id)))
    if not matches:
        raise NotFound(f"No job {job_id}.")
    return matches[0]


def list_recent_jobs(conn: Connection, limit: int = 50) -> list[Job]:
    return _fetch_jobs(conn, select(jobs).order_by(jobs.c.id.desc()).limit(limit))


def list_pending_jobs(conn: Connection) -> list[Job]:
    return _fetch_jobs(conn, select(jobs).where(_IS_PENDING).order_by(jobs.c.id))


def cancel_job(conn: Connection, job_id: int) -> Job:
    """Cancel the job and return it. A job that has already ended is unchanged."""
    _end_jobs(conn, _match_id(job_id) & _IS_PENDING, state="cancelled")
    return get_job(conn, job_id)


def cancel_superseded_retrains(conn: Connection, rollback: Job) -> None:
    """Cancel the retrains that would undo `rollback`: automatic ones, and earlier requests."""
    is_superseded = (jobs.c.kind == "retrain") & (jobs.c.automatic | (jobs.c.id < rollback.id))
    error = f"Cancelled by job {rollback.id}, the rollback to model {rollback.request['model']}."
    _end_jobs(conn, _IS_PENDING & is_superseded, state="cancelled", error=error)


def claim_job(conn: Connection, is_activation: bool = False) -> Job | None:
    """Start the oldest queued activation if `is_activation`, else the oldest other job."""
    is_queued = jobs.c.state == "queued"
    has_kind = jobs.c.kind == "activate" if is_activation else jobs.c.kind != "activate"
    oldest_id = select(func.min(jobs.c.id)).where(is_queued, has_kind).scalar_subquery()
    values = {
        "state": "running",
        "attempts": jobs.c.attempts + 1,
        "started_at": func.now(),
        "start_position": event_log.get_head_position(conn),
    }
    statement = update(jobs).where(is_queued, jobs.c.id == oldest_id).values(values).returning(jobs)
    return next(iter(_fetch_jobs(conn, statement)), None)


def record_result(conn: Connection, job: Job, result: dict[str, Any]) -> None:
    """Store a partial result. Raise Conflict if this attempt of `job` is no longer running."""
    is_current = _match_id(job.id) & _IS_RUNNING & (jobs.c.attempts == job.attempts)
    if not conn.execute(update(jobs).where(is_current).values(result=result)).rowcount:
        raise Conflict(f"Job {job.id} was cancelled or restarted.")


def report_progress(conn: Connection, job_id: int, progress: float, stage: str) -> bool:
    """Store the progress. Return False if the job is no longer running, as after a cancellation."""
    values = {"progress": min(1.0, max(0.0, float(progress))), "stage": stage}
    statement = update(jobs).where(_match_id(job_id), _IS_RUNNING).values(values)
    return conn.execute(statement).rowcount > 0


def finish_job(
    conn: Connection,
    job_id: int,
    state: JobState,
    model: int | None = None,
    result: Any = None,
    error: str | None = None,
) -> bool:
    """Store the final state. Return False, and change nothing, if the job is no longer running."""
    values: dict[str, Any] = {"state": state, "model": model, "error": error}
    values |= {} if result is None else {"result": result}
    values |= {"progress": 1} if state in ("succeeded", "rejected") else {}
    return _end_jobs(conn, _match_id(job_id) & _IS_RUNNING, **values)


def requeue_interrupted(conn: Connection, live_ids: Sequence[int] = ()) -> None:
    """Requeue the running jobs that are not in `live_ids`, or fail them after `_MAX_ATTEMPTS`."""
    is_interrupted = _IS_RUNNING & jobs.c.id.not_in(live_ids)
    error = (
        f"The job was interrupted {_MAX_ATTEMPTS} times. Check the trainer's memory and the disk."
    )
    _end_jobs(
        conn, is_interrupted & (jobs.c.attempts >= _MAX_ATTEMPTS), state="failed", error=error
    )
    conn.execute(update(jobs).where(is_interrupted).values(state="queued", progress=0, stage=""))


def _match_id(job_id: int) -> ColumnElement[bool]:
    return jobs.c.id == literal(job_id, Numeric)  # an id from a URL can be of any size


def _end_jobs(conn: Connection, condition: ColumnElement[bool], **values: Any) -> bool:
    statement = update(jobs).where(condition).values(finished_at=func.now(), **values)
    return conn.execute(statement).rowcount > 0


def _fetch_jobs(conn: Connection, statement: Executable) -> list[Job]:
    return [
        Job(
            id=row["id"],
            kind=row["kind"],
            request=row["request"],
            automatic=row["automatic"],
            state=row["state"],
            progress=row["progress"],
            stage=row["stage"],
            model=row["model"],
            result=row["result"],
            error=row["error"],
            attempts=row["attempts"],
            created_at=row["created_at"],
            started_at=row["started_at"],
            finished_at=row["finished_at"],
            start_position=row["start_position"],
        )
        for row in conn.execute(statement).mappings()
    ]
