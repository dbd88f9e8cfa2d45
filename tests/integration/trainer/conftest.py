"""The real trainer loop on real Postgres, stepped by the test instead of by a process."""

from contextlib import suppress

import pytest
from warmfm.errors import WarmfmError
from warmfm.snapshots.store import SnapshotStore
from warmfm.storage import jobs, lease, models
from warmfm.storage.connection import begin_snapshot, begin_transaction
from warmfm.trainer import job_handlers, job_runner, scheduler
from warmfm.trainer.loop import TrainingLoop
from warmfm.training.progress import Progress

from tests.integration.storage.queries import make_event, write_events


class DeferredJobProcess:
    """Replaces the job process. The job stays running until the test calls `run_job`."""

    def __init__(self, engine, data_dir, job, configure_logs):
        self.engine = engine
        self.store = SnapshotStore(data_dir, engine.url, read_only=True)
        self.job = job
        self.result = None

    def run_job(self, progress):
        try:
            self.result = job_handlers.run_job(self.engine, self.store, self.job, progress)
        except WarmfmError as error:
            self.result = job_handlers.JobResult("failed", error=str(error))

    def poll_result(self):
        return self.result

    def stop(self):
        pass


class SteppedTrainer:
    def __init__(self, engine, data_dir):
        self.engine = engine
        self.store = SnapshotStore(data_dir, engine.url)
        self.job_process = None
        self.loop = None
        self._epoch = None
        self._event_count = 0

    def create_job_process(self, *arguments):
        self.job_process = DeferredJobProcess(*arguments)
        return self.job_process

    def acquire_new_lease(self):
        """Start a new lease epoch, which fences out the current loop."""
        with begin_transaction(self.engine) as conn:
            if self._epoch is not None:
                lease.release_lease(conn, self._epoch)
            self._epoch = lease.acquire_lease(conn)

    def restart(self):
        """Discard all in-memory state, as after a restart or a failover."""
        self.acquire_new_lease()
        runner = job_runner.JobRunner(self.engine, self.store.data_dir, self._epoch, None)
        self.loop = TrainingLoop(self.engine, self.store, self._epoch, runner)

    def run_iterations(self):
        for _ in range(4):
            self.loop.run_iteration()

    def add_events(self, count, type="view"):
        numbers = range(self._event_count, self._event_count + count)
        write_events(
            self.engine, *(make_event(f"u{n % 47}", f"i{n % 29}", type=type) for n in numbers)
        )
        self._event_count += count

    def query(self, function, *arguments):
        with begin_snapshot(self.engine) as conn:
            return function(conn, *arguments)

    def execute(self, function, *arguments):
        with begin_transaction(self.engine) as conn:
            return function(conn, *arguments)

    def start_job(self, kind, **request):
        job = self.execute(jobs.submit_job, kind, request)
        self.run_iterations()
        return self.query(jobs.get_job, job.id)

    def complete_job(self):
        job_process = self.job_process
        job_process.run_job(Progress())
        self.run_iterations()
        return self.query(jobs.get_job, job_process.job.id)

    def interrupt_job(self):
        """Run the job up to its first progress report, which in a purge follows the deletion."""

        def raise_interrupt(fraction, stage):
            raise InterruptedError

        with suppress(InterruptedError):
            self.job_process.run_job(Progress(raise_interrupt))

    def get_active_model(self):
        return self.query(models.get_active_model)


@pytest.fixture
def trainer(engine, monkeypatch, tmp_path):
    """A trainer whose active model was fitted on 200 interactions."""
    trainer = SteppedTrainer(engine, tmp_path)
    monkeypatch.setattr(job_runner, "JobProcess", trainer.create_job_process)
    monkeypatch.setattr(scheduler, "_WRITE_IDLE_SECONDS", 0)
    monkeypatch.setattr(scheduler, "_COOLDOWN_FACTOR", 0)
    monkeypatch.setattr(scheduler, "_ITEM_COUNT_COOLDOWN_FACTOR", 0)
    trainer.add_events(200)
    trainer.restart()
    trainer.start_job("retrain", force=True)
    assert trainer.complete_job().state == "succeeded"
    return trainer
