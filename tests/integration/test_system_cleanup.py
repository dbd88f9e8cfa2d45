"""systemd's RemoveIPC and cleanups of /tmp, applied only to what the test's own servers created."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import make_url
from warmfm.config import Config
from warmfm.embedded_postgres import lifecycle
from warmfm.embedded_postgres.server import PostgresServer

from tests.integration.storage.queries import wait_until
from tests.postgres import execute_sql

START_TIME_QUERY = "SELECT pg_postmaster_start_time()"


def remove_shared_memory(data_directory):
    lines = (data_directory / "postgres/postmaster.pid").read_text().splitlines()
    mappings = Path(f"/proc/{lines[0]}/maps").read_text()
    for path in set(re.findall(r"/dev/shm/PostgreSQL\.\d+$", mappings, re.MULTILINE)):
        Path(path).unlink()
    subprocess.run(["ipcrm", "--shmem-id", lines[6].split()[1]], check=True)


def remove_directory(path):
    """Atomically, because the service recreates its files while they are being deleted."""
    shutil.rmtree(Path(path).rename(f"{path}.deleted"))


def can_connect(url):
    try:
        return bool(execute_sql(url, START_TIME_QUERY))
    except psycopg.OperationalError:
        return False


def test_embedded_postgres_survives_deletion_of_shared_memory_and_socket_directory(tmp_path):
    config = Config(data_dir=tmp_path)
    with lifecycle.run_embedded_postgres(config) as url:
        start_time = execute_sql(url, START_TIME_QUERY)
        remove_shared_memory(tmp_path)
        assert execute_sql(url, START_TIME_QUERY) == start_time
        remove_directory(make_url(url).query["host"])
        wait_until(lambda: can_connect(url))
        assert execute_sql(url, START_TIME_QUERY) == start_time
    assert not PostgresServer(config).is_alive()


@pytest.mark.slow
def test_service_survives_deletion_of_temporary_directories(make_service, tmp_path):
    service = make_service("--no-trainer", env={"TMPDIR": str(tmp_path)}).start()
    link_directory = make_url(PostgresServer(Config(data_dir=service.data_dir)).url).query["host"]
    [metrics_directory] = tmp_path.glob("warmfm-metrics-*")

    def remove_temporary_directories():
        remove_directory(link_directory)
        remove_directory(metrics_directory)

    remove_temporary_directories()
    assert service.client.add_interactions([{"user_id": "u", "item_id": "i"}])["accepted"] == 1
    assert service.recommend_ids() == ["i"]
    service.wait_until(
        lambda: "warmfm_ready 1.0" in service.http.get("/metrics").text, "the gauges"
    )
    service.recommend_ids()
    assert 'route="/v1/recommendations"' in service.http.get("/metrics").text
    assert "log_position" in service.run_command("status").stdout

    remove_temporary_directories()
    os.kill(service.get_child_pid("api-1"), signal.SIGKILL)
    service.wait_until(
        lambda: service.get_log_events("child died") and service.is_ready(), "a new worker"
    )
    assert service.recommend_ids() == ["i"]
    assert len(service.get_log_events("child died")) == 1
    assert service.get_log_events("request failed") == []
    assert service.get_log_events("postgres restarted") == []
    assert service.stop() == 0
