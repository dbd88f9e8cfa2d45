"""What the commands and the server print during a first run."""

from unittest.mock import Mock

import pytest
from typer.testing import CliRunner
from warmfm.cli import app, job_monitor
from warmfm.config import Config
from warmfm.embedded_postgres import binaries
from warmfm.errors import Unavailable
from warmfm.storage import jobs
from warmfm.storage.connection import begin_transaction


def run_command(*arguments, **env):
    return CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)


def test_postgres_download_is_announced_on_stderr_before_it_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(binaries, "_install_binaries", Mock(side_effect=Unavailable("offline")))
    env = {
        "WARMFM_DATA_DIR": str(tmp_path / "data"),
        "WARMFM_CACHE_DIR": str(tmp_path / "cache"),
        "WARMFM_DATABASE_URL": None,
        "WARMFM_POSTGRES_BIN": None,
    }
    result = CliRunner().invoke(app, "keys create --scope read", env=env)
    assert str(result.exception) == "offline"
    assert f"Downloading Postgres into {tmp_path}/cache" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    "options", [{"database_url": "postgresql:///shop"}, {"postgres_bin": "/usr/lib/postgresql/bin"}]
)
def test_no_download_is_pending_with_another_postgres(tmp_path, options):
    assert not binaries.is_download_pending(Config(cache_dir=tmp_path, **options))


def test_no_download_is_pending_after_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(binaries, "_install_binaries", lambda prefix: prefix.mkdir())
    config = Config(cache_dir=tmp_path, database_url=None, postgres_bin=None)
    assert binaries.is_download_pending(config)
    binaries.get_bin_directory(config)
    assert not binaries.is_download_pending(config)


def test_server_logs_the_compilation_and_then_that_it_is_ready(service):
    [loading_event] = service.get_log_events("loading kernels")
    [ready_event] = service.get_log_events("ready")
    assert "first start" in loading_event["hint"]
    assert loading_event["timestamp"] <= ready_event["timestamp"]


def test_job_prints_each_stage_once_without_a_terminal(engine, monkeypatch, capsys):
    reports = [(0, "reading the log"), (0.4, "fitting"), (0.5, "fitting"), (0.95, "saving")]

    def advance_job(on_exit):
        with begin_transaction(engine) as conn:
            if reports:
                jobs.report_progress(conn, job.id, *reports.pop(0))
            else:
                jobs.finish_job(conn, job.id, "succeeded")

    monkeypatch.setattr(job_monitor, "_POLL_SECONDS", 0)
    monkeypatch.setattr(job_monitor, "stop_processes", Mock())
    monkeypatch.setattr(job_monitor, "logging_config", Mock())
    trainer = Mock(ensure_running=advance_job)
    monkeypatch.setattr(job_monitor, "create_trainer_process", Mock(return_value=trainer))
    with begin_transaction(engine) as conn:
        jobs.submit_job(conn, "retrain", {})
        job = jobs.claim_job(conn)

    job_monitor._wait_for_job(engine, job)

    assert capsys.readouterr().err == "  0% reading the log\n 40% fitting\n 95% saving\n"


def test_import_says_how_its_retrain_runs_and_status_why_it_was_cancelled(
    engine, database_url, tmp_path
):
    path = tmp_path / "views.csv"
    path.write_text("user_id,item_id\n" + "".join(f"u{index},i\n" for index in range(1000)))
    result = run_command("import", "interactions", path, WARMFM_DATABASE_URL=database_url)
    assert "queued as job 1. `warmfm serve` runs it" in result.stdout
    with begin_transaction(engine) as conn:
        jobs.submit_job(conn, "retrain", {})
    result = run_command("status", WARMFM_DATABASE_URL=database_url)
    assert "replaced by a requested one" in result.stdout


@pytest.mark.parametrize(
    ("result", "expected_rows"),
    [
        (
            {
                "likes": 398885,
                "score": 0.23714,
                "blend": {"model": 0.3, "text": 0, "trending": 0.7},
                "params": {"loss": "softmax", "epochs": 9},
                "seconds": 177.7,
            },
            [
                "Positive user-item pairs 398,885",
                "Holdout score of the embeddings 0.2371",
                "Signals in the ranking trending 70%, model 30%",
                "Hyperparameters loss=softmax epochs=9",
                "Duration 178 s",
            ],
        ),
        ({"likes": 0, "score": None}, ["Positive user-item pairs 0"]),
        ({"validated_at": "2027-01-01T00:00:00Z"}, ["Validation reused from 2027-01-01T00:00:00Z"]),
        (None, []),
    ],
)
def test_retrain_prints_a_labelled_summary(monkeypatch, result, expected_rows):
    job = Mock(id=2, label="Retrain", model=1, error=None, result=result)
    monkeypatch.setattr(job_monitor, "run_job", Mock(return_value=job))
    lines = run_command("retrain").stdout.splitlines()
    assert [" ".join(line.split()) for line in lines[1:] if line.strip()] == expected_rows


def test_a_misspelt_request_field_is_called_unknown(service):
    response = service.http.post("/v1/recommendations", json={"item_id": "a"})
    assert response.json()["detail"] == "item_id: unknown field"
