import pytest
from warmfm.errors import ClusterError, InvalidInput
from warmfm.ingest import settings
from warmfm.storage import event_log, jobs
from warmfm.tasks import pool
from warmfm.trainer import job_handlers

from tests.integration.storage.queries import list_interactions

ALL_TIME = {"received_from": "2001-01-01T00:00:00Z", "received_to": "2999-01-01T00:00:00Z"}


def start_purge(trainer, click_count=30, **options):
    trainer.add_events(click_count, "click")
    return trainer.start_job("purge", **ALL_TIME, type="click", **options)


def count_interactions(trainer):
    return len(list_interactions(trainer.engine))


def assert_model_is_replaced_after_restart(trainer):
    trainer.restart()
    trainer.run_iterations()
    retrain = trainer.complete_job()
    assert (retrain.state, retrain.automatic) == ("succeeded", True)
    assert retrain.request == {"force": True}
    assert trainer.get_active_model().fitted_position == trainer.query(event_log.get_head_position)
    assert trainer.query(jobs.list_pending_jobs) == []


@pytest.mark.parametrize("automatic", [True, False])
def test_cancelled_purge_reports_its_deletion_and_the_model_is_replaced(trainer, automatic):
    settings.update_settings(trainer.engine, {"retrain": {"automatic": automatic}})
    purge = start_purge(trainer)
    trainer.interrupt_job()
    purge = trainer.execute(jobs.cancel_job, purge.id)
    assert (purge.state, purge.result["interactions"]) == ("cancelled", 30)
    assert count_interactions(trainer) == 200
    assert_model_is_replaced_after_restart(trainer)


def test_failed_purge_reports_its_deletion_and_the_model_is_replaced(trainer, monkeypatch):
    def raise_error(*arguments):
        raise InvalidInput("Training diverged.")

    start_purge(trainer)
    with monkeypatch.context() as patch:
        patch.setattr(job_handlers, "retrain_model", raise_error)
        purge = trainer.complete_job()
    assert (purge.state, purge.result["interactions"]) == ("failed", 30)
    assert_model_is_replaced_after_restart(trainer)


def test_purge_does_not_depend_on_the_ray_cluster(trainer, monkeypatch):
    def refuse_connection(address):
        raise ClusterError(f"Cannot connect to {address}")

    monkeypatch.setenv("WARMFM_RAY_ADDRESS", "127.0.0.1:6379")
    monkeypatch.setattr(pool, "_connect_cluster", refuse_connection)
    start_purge(trainer)
    assert (trainer.complete_job().state, count_interactions(trainer)) == ("succeeded", 200)


def test_purge_cancelled_before_its_commit_deletes_nothing(trainer):
    trainer.execute(jobs.cancel_job, start_purge(trainer).id)
    purge = trainer.complete_job()
    assert (purge.state, purge.result, count_interactions(trainer)) == ("cancelled", None, 230)


def test_retried_purge_keeps_its_count_and_deletes_no_newer_rows(trainer):
    start_purge(trainer)
    trainer.interrupt_job()
    trainer.add_events(5, "click")
    trainer.restart()
    trainer.run_iterations()
    purge = trainer.complete_job()
    assert (purge.state, purge.attempts, purge.result["interactions"]) == ("succeeded", 2, 30)
    assert count_interactions(trainer) == 205
    assert trainer.query(jobs.list_pending_jobs) == []


def test_superseded_attempt_of_a_purge_deletes_nothing(trainer):
    start_purge(trainer)
    stale_process = trainer.job_process
    trainer.restart()
    trainer.run_iterations()
    stale_process.run_job(None)
    assert count_interactions(trainer) == 230
    assert trainer.complete_job().result["interactions"] == 30


@pytest.mark.parametrize(
    ("click_count", "force", "state", "remaining_count"),
    [(50, False, "succeeded", 200), (51, False, "failed", 251), (51, True, "succeeded", 200)],
)
def test_purge_of_over_a_fifth_requires_force(trainer, click_count, force, state, remaining_count):
    start_purge(trainer, click_count, force=force)
    purge = trainer.complete_job()
    assert (purge.state, count_interactions(trainer)) == (state, remaining_count)
    assert state == "succeeded" or "51 of 251" in purge.error


def test_dry_run_reports_that_force_is_required(trainer):
    start_purge(trainer, 51, dry_run=True)
    expected = {"interactions": 51, "total_interactions": 251, "requires_force": True}
    assert trainer.complete_job().result == expected | {"dry_run": True}
    assert count_interactions(trainer) == 251
