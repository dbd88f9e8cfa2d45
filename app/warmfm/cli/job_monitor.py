"""Submits a job and waits for it to finish, whether or not `serve` is running."""

import time
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Engine

from warmfm.cli.context import load_config, open_existing_database
from warmfm.cli.output import console, create_progress_bar
from warmfm.errors import WarmfmError
from warmfm.schemas.jobs import validate_options
from warmfm.schemas.responses import UNFINISHED_JOB_STATES, JobKind
from warmfm.server import logging_config
from warmfm.server.serve import create_trainer_process
from warmfm.server.supervisor import stop_processes
from warmfm.storage import jobs
from warmfm.storage.connection import begin_snapshot, begin_transaction

_POLL_SECONDS = 0.2
_MAX_TRAINER_EXITS = 3


def run_job(kind: JobKind, schema: type[BaseModel], options: dict[str, Any]) -> jobs.Job:
    request = validate_options(schema, options)
    with open_existing_database() as engine:
        with begin_transaction(engine) as connection:
            job = jobs.submit_job(connection, kind, request)
        try:
            job = _wait_for_job(engine, job)
        except KeyboardInterrupt, SystemExit:
            with begin_transaction(engine) as connection:
                jobs.cancel_job(connection, job.id)
            raise
    if job.state in ("failed", "cancelled"):
        raise WarmfmError(f"job {job.id} {job.state}" + (f": {job.error}" if job.error else ""))
    return job


def _wait_for_job(engine: Engine, job: jobs.Job) -> jobs.Job:
    """Start a standby trainer, which runs the job only if no other trainer holds the lease."""
    config = load_config()
    if config.log_level == "info":
        config.log_level = "warning"
    logging_config.configure_logging(config.log_level, "command")
    standby_trainer = create_trainer_process(engine, config, writes_snapshots=False)
    exited_pids: list[int] = []
    printed_stage = ""
    try:
        with create_progress_bar() as progress_bar:
            task = progress_bar.add_task("waiting for the trainer", total=1)
            while job.state in UNFINISHED_JOB_STATES:
                standby_trainer.ensure_running(exited_pids.append)
                if len(exited_pids) > _MAX_TRAINER_EXITS:
                    raise WarmfmError(
                        "the trainer process crashed repeatedly; see the log lines above"
                    )
                time.sleep(_POLL_SECONDS)
                with begin_snapshot(engine) as connection:
                    job = jobs.get_job(connection, job.id)
                progress_bar.update(
                    task, completed=job.progress, description=job.stage or job.state
                )
                if progress_bar.disable and job.state == "running" and job.stage != printed_stage:
                    printed_stage = job.stage
                    console.print(f"{job.progress:4.0%} {job.stage}")
    finally:
        stop_processes([standby_trainer])
    return job
