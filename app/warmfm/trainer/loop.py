"""The training loop: read the log, poll jobs, train and promote."""

import time

from sqlalchemy import Engine

from warmfm.errors import NotFound
from warmfm.snapshots.store import SnapshotStore
from warmfm.storage import deltas, jobs, lease, maintenance, retention, retrain_baseline
from warmfm.storage.connection import begin_snapshot, begin_transaction
from warmfm.storage.jobs import Job
from warmfm.storage.retrain_baseline import RetrainBaseline
from warmfm.trainer.job_handlers import JobResult
from warmfm.trainer.job_runner import JobRunner
from warmfm.trainer.online_trainer import ensure_initial_model
from warmfm.trainer.scheduler import (
    BULK_LOAD_BACKLOG,
    GrowthMonitor,
    RetrainScheduler,
    is_purge_retrain_due,
    is_retrain_due,
)
from warmfm.trainer.state import TrainerState

_POSITIONS_PER_READ = 100_000
_MAINTENANCE_INTERVAL_SECONDS = 30


class TrainingLoop:
    """After Unavailable, the next iteration resumes with the same dataset."""

    def __init__(
        self, engine: Engine, store: SnapshotStore, lease_epoch: int, job_runner: JobRunner
    ) -> None:
        self._engine = engine
        self._lease_epoch = lease_epoch
        self._job_runner = job_runner
        self._scheduler = RetrainScheduler()
        self._growth_monitor = GrowthMonitor()
        with lease.begin_fenced_transaction(engine, lease_epoch) as conn:
            ensure_initial_model(conn)
        self.state = TrainerState(engine, store)
        self._next_maintenance_time = 0.0
        self._has_expired_rows = False

    def run_iteration(self) -> bool:
        """Return whether more work is pending."""
        state = self.state
        self._run_maintenance()
        state.adopt_newer_snapshot()
        with begin_snapshot(self._engine) as conn:
            head_position = state.follow_log(conn, _POSITIONS_PER_READ)
            pending_jobs = jobs.list_pending_jobs(conn)
            baseline = retrain_baseline.read_baseline(conn)
        self._job_runner.poll_jobs(pending_jobs, state.dataset.settings_fingerprint)
        if state.cursor.position < head_position:
            return True
        backlog = state.active_trainer.count_untrained_events()
        is_retrain_expected = self._schedule_retrain(pending_jobs, baseline, backlog)
        # A retrain covers the backlog of a bulk load faster than incremental steps.
        if not is_retrain_expected or backlog < BULK_LOAD_BACKLOG:
            state.active_trainer.train_step(self._engine, self._lease_epoch, head_position)
            backlog = state.active_trainer.count_untrained_events()
        self._promote_candidate()
        has_candidate = state.candidate_trainer is not None
        return 0 < backlog < BULK_LOAD_BACKLOG or has_candidate or self._has_expired_rows

    def _schedule_retrain(
        self, pending_jobs: list[Job], baseline: RetrainBaseline, backlog: int
    ) -> bool:
        """Submit an automatic retrain when scheduled. Return whether one is pending or due."""
        if any(job.kind == "activate" for job in pending_jobs):
            return True
        if retrain_job_ids := [job.id for job in pending_jobs if job.changes_model]:
            self._scheduler.record_running_retrain(retrain_job_ids[0])
            return True
        dataset = self.state.dataset
        position = self.state.cursor.position
        model = self.state.active_trainer.version
        metadata = self.state.active_trainer.metadata
        start_position = max(model.fitted_position, baseline.log_position)
        has_grown = self._growth_monitor.has_grown(dataset, start_position, position)
        if baseline.is_rollback and has_grown:
            with lease.begin_fenced_transaction(self._engine, self._lease_epoch) as conn:
                retrain_baseline.clear_rollback(conn)
        is_purged = is_purge_retrain_due(model, baseline)
        is_due = is_purged or is_retrain_due(
            dataset, model, metadata, baseline, position, has_grown
        )
        if self._scheduler.should_start(is_due and not pending_jobs, position, backlog):
            with lease.begin_fenced_transaction(self._engine, self._lease_epoch) as conn:
                # A model trained on purged rows must be replaced, even if it scores higher.
                jobs.submit_automatic_retrain(conn, force=is_purged)
        return is_due

    def _promote_candidate(self) -> None:
        """Train a job's model until it has caught up with the active one, then activate it."""
        state = self.state
        candidate = self._job_runner.get_candidate()
        if not candidate:
            state.candidate_trainer = None
            return
        running_job, job_result, model_id = candidate
        try:
            candidate_trainer = state.load_candidate(model_id)
        except NotFound as error:
            self._job_runner.finish_job(running_job, JobResult("failed", error=str(error)))
            return
        candidate_trainer.train_step(self._engine, self._lease_epoch, state.cursor.position)
        if candidate_trainer.version.cursor >= state.active_trainer.version.cursor:
            state.candidate_trainer = None
            if self._job_runner.finish_job(running_job, job_result):
                state.active_trainer = candidate_trainer

    def _run_maintenance(self) -> None:
        if time.monotonic() >= self._next_maintenance_time:
            self._next_maintenance_time = time.monotonic() + _MAINTENANCE_INTERVAL_SECONDS
            with begin_transaction(self._engine) as conn:
                deltas.prune_deltas(conn)
            with begin_transaction(self._engine) as conn:
                maintenance.prune_expired_rows(conn)
            self._job_runner.prune_models()
            self._has_expired_rows = True
        if self._has_expired_rows:
            self._has_expired_rows = False  # a batch that fails waits for the next maintenance
            self._has_expired_rows = retention.expire_next_batch(self._engine)
