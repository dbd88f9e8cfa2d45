"""Postgres, PgBouncer and nginx on loopback, configured as in docs/deployment.md."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from warmfm.config import Config
from warmfm.embedded_postgres import binaries

from tests.acceptance.faults.traffic import TIMEOUT_SECONDS
from tests.integration.storage.queries import wait_until
from tests.postgres import execute_sql
from tests.service import find_free_port

DEPLOYMENT_DOC_PATH = Path(__file__).parents[3] / "docs/deployment.md"
# Neither Postgres nor PgBouncer runs as root.
UNPRIVILEGED_USER_OPTIONS = (
    {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
)
NGINX_CONFIG_TEMPLATE = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .;
    {}
}}
"""


def require_executable(name):
    executable_path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if not executable_path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return executable_path


def read_documented_config(language, replacements):
    block = re.search(rf"```{language}\n(.*?)```", DEPLOYMENT_DOC_PATH.read_text(), re.DOTALL)[1]
    for old, new in replacements.items():
        assert old in block
        block = block.replace(old, new)
    return block


class LocalCluster:
    def __init__(self, directory):
        self.directory = directory
        self.password = secrets.token_hex(16)
        self._postgres_port = find_free_port()
        self._pooler_port = find_free_port()
        self.direct_url = self._build_url(self._postgres_port)
        self.pooled_url = self._build_url(self._pooler_port)
        self._binary_directory = binaries.get_bin_directory(Config())
        self._postgres_stack = ExitStack()

    def create_database(self):
        (self.directory / "password").write_text(self.password)
        options = "-U", "warmfm", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "-N"
        command = [self._binary_directory / "initdb", "-D", "data", "--locale=C", *options]
        subprocess.run(
            command,
            cwd=self.directory,
            check=True,
            capture_output=True,
            **UNPRIVILEGED_USER_OPTIONS,
        )
        self.start_postgres()
        execute_sql(self.direct_url.rpartition("/")[0] + "/postgres", "CREATE DATABASE warmfm")

    def start_postgres(self):
        port = self._postgres_port
        options = "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""
        command = [self._binary_directory / "postgres", *options]
        self._postgres_stack.enter_context(self._run_server(command, port, signal.SIGINT))
        probe = [self._binary_directory / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
        wait_until(lambda: subprocess.run(probe, check=False).returncode == 0, TIMEOUT_SECONDS)

    def stop_postgres(self):
        self._postgres_stack.close()

    def run_pgbouncer(self):
        (self.directory / "users").write_text(f'"warmfm" "{self.password}"\n')
        replacements = {
            "10.0.0.3 port=5432": f"127.0.0.1 port={self._postgres_port}",
            "10.0.0.2": "127.0.0.1\nunix_socket_dir =",
            "6432": str(self._pooler_port),
            "/etc/pgbouncer/userlist.txt": "users",
        }
        (self.directory / "pgbouncer.ini").write_text(read_documented_config("ini", replacements))
        return self._run_server(
            [require_executable("pgbouncer"), "pgbouncer.ini"], self._pooler_port
        )

    @contextmanager
    def run_nginx(self, replicas, overrides=None):
        port = find_free_port()
        replacements = {
            f"10.0.0.1{number}:8000": f"127.0.0.1:{replica.port}"
            for number, replica in enumerate(replicas, 1)
        }
        replacements["10.0.0.1:8080"] = f"127.0.0.1:{port}"
        block = read_documented_config("nginx", replacements | (overrides or {}))
        (self.directory / "nginx.conf").write_text(NGINX_CONFIG_TEMPLATE.format(block))
        options = "-p", self.directory, "-c", "nginx.conf", "-e", "stderr"
        with self._run_server([require_executable("nginx"), *options], port):
            yield f"http://127.0.0.1:{port}"

    def _build_url(self, port):
        return f"postgresql://warmfm:{self.password}@127.0.0.1:{port}/warmfm"

    @contextmanager
    def _run_server(self, command, port, stop_signal=signal.SIGTERM):
        def is_listening():
            with socket.socket() as sock:
                assert process.poll() is None, (self.directory / "log").read_text()[-2000:]
                return sock.connect_ex(("127.0.0.1", port)) == 0

        with (self.directory / "log").open("a") as log:
            process = subprocess.Popen(
                command, cwd=self.directory, stdout=log, stderr=log, **UNPRIVILEGED_USER_OPTIONS
            )
        try:
            wait_until(is_listening, TIMEOUT_SECONDS)
            yield
        finally:
            process.send_signal(stop_signal)
            process.wait(TIMEOUT_SECONDS)


@contextmanager
def create_cluster():
    """Yield a `LocalCluster` in a temporary directory, with no process started."""
    with tempfile.TemporaryDirectory(prefix="warmfm-cluster-") as directory:
        if UNPRIVILEGED_USER_OPTIONS:
            os.chown(
                directory, UNPRIVILEGED_USER_OPTIONS["user"], UNPRIVILEGED_USER_OPTIONS["group"]
            )
        yield LocalCluster(Path(directory))


@contextmanager
def run_pooled_cluster():
    require_executable("nginx")
    require_executable("pgbouncer")
    with create_cluster() as cluster:
        try:
            cluster.create_database()
            with cluster.run_pgbouncer():
                yield cluster
        finally:
            cluster.stop_postgres()
