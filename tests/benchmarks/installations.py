"""Trained installations on disk, which several benchmark runs can reuse."""

import json
import os
import shutil
import subprocess
import time
from contextlib import closing
from functools import partial

import duckdb
from warmfm.config import Config
from warmfm.embedded_postgres.server import PostgresServer
from warmfm.server.entrypoints import run_snapshot_builder
from warmfm.server.supervisor import start_child_process
from warmfm.snapshots.paths import SnapshotPaths, read_header
from warmfm.storage.database_url import parse_database_url

from tests.service import COMMAND, Service

TIMEOUT_SECONDS = 7200


class Installation:
    def __init__(self, data_dir, spec, executable=COMMAND):
        self.data_dir = data_dir
        self.spec = spec
        self.executable = executable
        self.database_url = PostgresServer(Config(data_dir=data_dir)).url
        self.snapshot_paths = SnapshotPaths(data_dir, parse_database_url(self.database_url))
        self._figures_path = data_dir / "preparation.json"

    def create_service(self, *options, command="serve"):
        env = {"WARMFM_DATA_DIR": str(self.data_dir)}
        return closing(Service(*options, env=env, command=command, executable=self.executable))

    def ensure_trained(self, retrain_options):
        """Import and train with the commands that users run, unless an earlier run has."""
        if self._figures_path.exists():
            return
        shutil.rmtree(self.data_dir, ignore_errors=True)
        figures = {"Imported and trained by": "this" if self.executable == COMMAND else "baseline"}
        with self.create_service() as service:
            service.start().client.patch_settings({"retrain": {"automatic": False}})
            service.stop()
            generators = {
                "items": self.spec.generate_catalog,
                "interactions": self.spec.generate_events,
            }
            for kind, generate_frame in generators.items():
                path = service.directory / f"{kind}.parquet"
                duckdb.from_df(generate_frame()).write_parquet(str(path))
                figures |= _measure_command(service, f"import {kind}", path)
            figures |= _measure_command(service, "retrain", "--force", *retrain_options)
        self._figures_path.write_text(json.dumps(figures))

    def ensure_copy_of(self, source):
        """Copy and migrate `source`, so that two releases start on the same data and model."""
        if not self._figures_path.exists():
            shutil.rmtree(self.data_dir, ignore_errors=True)
            subprocess.run(["cp", "-a", source.data_dir, self.data_dir], check=True)
            with self.create_service() as service:
                service.run_command("status", timeout=TIMEOUT_SECONDS)

    def read_preparation_figures(self):
        return json.loads(self._figures_path.read_text())

    def measure_start(self):
        """Return the seconds from launch to ready, including the start of the embedded Postgres."""
        with self.create_service() as service:
            start_time = time.perf_counter()
            service.start(wait=False)
            deadline = start_time + TIMEOUT_SECONDS
            # `wait_until` polls too rarely for a start of a few seconds.
            while not service.is_ready():
                assert service.process.poll() is None, service.read_logs()[-4000:]
                assert time.perf_counter() < deadline
                time.sleep(0.03)
            return time.perf_counter() - start_time

    def wait_for_exact_snapshot(self, service):
        """Wait until the file is at the head of the log, and has the model that is served.

        The scheduler would pause for minutes between builds, so this starts the builder itself.
        """

        def is_exact():
            status = service.get_status()
            header = read_header(self.snapshot_paths.path)
            return header and (header.cursor.position, header.model.id, header.model.cursor) == (
                status["log_position"],
                status["model"],
                status["trained_position"],
            )

        while not is_exact():
            run_builder = partial(run_snapshot_builder, self.database_url, self.data_dir, "warning")
            builder = start_child_process("snapshot", run_builder)
            builder.join()
            assert builder.exitcode == 0


def _measure_command(service, command, *arguments):
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [service.executable, *command.split(), *arguments],
        env=service.env,
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, f"`warmfm {command}` exited with {process.returncode}"
    return {
        f"`warmfm {command}`, s": time.perf_counter() - start_time,
        f"`warmfm {command}`, peak of its largest process, MB": usage.ru_maxrss / 1024,
    }
