"""The handler for each kind of job."""

from typing import Any, NamedTuple

from sqlalchemy import Engine

from warmfm.checkpoints import load_model_metadata, save_model
from warmfm.config import Config
from warmfm.dataset.dataset import Dataset
from warmfm.errors import NoCompletedTrialError
from warmfm.evaluation.report import run_evaluation
from warmfm.processes import get_cpu_count
from warmfm.recommender.artifacts import ModelArtifacts
from warmfm.schemas.hyperparameters import Hyperparameters
from warmfm.schemas.jobs import EvaluationRequest
from warmfm.schemas.responses import JobState
from warmfm.snapshots.catch_up import load_compact_dataset
from warmfm.snapshots.store import SnapshotStore
from warmfm.storage import jobs, models, parameters, purges
from warmfm.storage.connection import begin_snapshot, begin_transaction
from warmfm.storage.jobs import Job
from warmfm.tasks.pool import use_cluster
from warmfm.trainer.text_vectors import wait_for_text_vectors
from warmfm.training.progress import Progress
from warmfm.training.retraining import ModelRejectedError, retrain_model
from warmfm.training.validation_reuse import ActivePipeline


class JobResult(NamedTuple):
    """What a job's process returns.

    A job with a `model` has succeeded only once the trainer has activated that model. The state
    "queued" means that the job lost its database connection or starved, and must be retried.
    """

    state: JobState
    model: int | None = None
    result: dict[str, Any] | None = None
    error: str | None = None


def run_job(engine: Engine, store: SnapshotStore, job: Job, progress: Progress) -> JobResult:
    if job.kind == "purge":  # it runs locally, so that a deletion does not depend on the cluster
        return _run_purge(engine, store, job, progress)
    with use_cluster(Config().ray_address):
        return _dispatch_job(engine, store, job, progress)


def _dispatch_job(engine: Engine, store: SnapshotStore, job: Job, progress: Progress) -> JobResult:
    if job.kind == "retrain":
        return _run_retrain(engine, store, job, job.request, progress)
    dataset, _, hyperparameters, _ = _load_training_inputs(engine, store, progress)
    options = EvaluationRequest.model_validate(job.request)
    return JobResult(
        "succeeded",
        result=run_evaluation(dataset, hyperparameters, options, get_cpu_count(), progress),
    )


def _run_retrain(
    engine: Engine, store: SnapshotStore, job: Job, request: dict[str, Any], progress: Progress
) -> JobResult:
    dataset, position, hyperparameters, active = _load_training_inputs(engine, store, progress)
    try:
        trained_model, result = retrain_model(
            dataset,
            hyperparameters,
            request,
            get_cpu_count(),
            progress.create_substage(0, 0.95, ""),
            active,
        )
    except ModelRejectedError as rejection:
        return JobResult("rejected", result=rejection.result, error=str(rejection))
    except NoCompletedTrialError as error:
        return JobResult("rejected", result={"trials": error.trials}, error=str(error))
    progress.create_substage(0.95, 1, "saving")(0)
    with begin_transaction(engine) as conn:
        model_id = save_model(
            conn, trained_model.create_learner(), trained_model.artifacts, position
        )
    # the model is committed, so later erasures reach it directly
    with begin_transaction(engine) as conn:
        parameters.erase_users_erased_since(conn, model_id, job.started_at or job.created_at)
    return JobResult("succeeded", model_id, result)


def _run_purge(engine: Engine, store: SnapshotStore, job: Job, progress: Progress) -> JobResult:
    options = purges.PurgeOptions.parse_request(job.request)
    # A retry must not delete again: it would overwrite the count, and could match newer rows.
    result = job.result or _delete_interactions(engine, job, options)
    if options.dry_run:
        return JobResult("succeeded", result=result)
    job_result = _run_retrain(engine, store, job, {"force": True}, progress)
    return job_result._replace(result=(job_result.result or {}) | result)


def _delete_interactions(engine: Engine, job: Job, options: purges.PurgeOptions) -> dict[str, Any]:
    """Commit the deletion and the job's record of it together. A cancelled job commits neither."""
    with begin_transaction(engine) as conn:
        scope = purges.purge_interactions(conn, options)
        result = {
            "interactions": scope.row_count,
            "total_interactions": scope.total_row_count,
            "requires_force": scope.requires_force,
            "dry_run": options.dry_run,
        }
        jobs.record_result(conn, job, result)
    return result


def _load_training_inputs(
    engine: Engine, store: SnapshotStore, progress: Progress
) -> tuple[Dataset, int, Hyperparameters, ActivePipeline | None]:
    """Return the dataset, its log position, and the active model's requested hyperparameters."""
    wait_for_text_vectors(engine, progress.create_substage(0, 0, "computing text vectors"))
    progress.create_substage(0, 0, "reading the log")(0)
    snapshot = store.load()
    with begin_snapshot(engine) as conn:
        dataset, cursor = load_compact_dataset(conn, snapshot)
        model = models.get_active_model(conn)
        if not model or model.id == 0:  # model 0 has only ever been trained incrementally
            return dataset, cursor.position, Hyperparameters(), None
        spec = load_model_metadata(conn, model.id)
        artifacts = ModelArtifacts.from_file(models.open_artifacts(conn, model.id))
    active = ActivePipeline.from_model(spec, artifacts)
    return dataset, cursor.position, spec.requested_hyperparameters, active
