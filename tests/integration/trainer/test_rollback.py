import pytest
from warmfm import limits
from warmfm.files.options import ImportOptions
from warmfm.ingest import settings
from warmfm.ingest.file_import import prepare_import
from warmfm.storage import jobs


@pytest.fixture
def old_model_id(trainer):
    """The id of a model that has been replaced, and since which the log has doubled."""
    model_id = trainer.get_active_model().id
    trainer.add_events(200)
    trainer.start_job("retrain", force=True)
    assert trainer.complete_job().model > model_id
    return model_id


def roll_back(trainer, model_id):
    job = trainer.start_job("activate", model=model_id)
    assert (job.state, trainer.get_active_model().id) == ("succeeded", model_id)
    return job


def list_pending_after_restart(trainer):
    trainer.restart()
    trainer.run_iterations()
    return [(job.kind, job.automatic) for job in trainer.query(jobs.list_pending_jobs)]


def test_rollback_holds_across_restarts_until_the_log_has_grown(trainer, old_model_id):
    roll_back(trainer, old_model_id)
    assert list_pending_after_restart(trainer) == []
    trainer.add_events(99)
    assert list_pending_after_restart(trainer) == []
    trainer.add_events(1)
    assert list_pending_after_restart(trainer) == [("retrain", True)]


@pytest.mark.parametrize(
    "patch", [{"retrain": {"every_hours": 1e-9}}, {"types": {"view": {"weight": 2}}}]
)
def test_rollback_holds_against_age_and_changed_settings(trainer, old_model_id, patch):
    roll_back(trainer, old_model_id)
    settings.update_settings(trainer.engine, patch)
    trainer.add_events(1)
    assert list_pending_after_restart(trainer) == []


def test_requested_retrain_ends_the_hold(trainer, old_model_id):
    roll_back(trainer, old_model_id)
    trainer.start_job("retrain", force=True)
    assert trainer.complete_job().model == trainer.get_active_model().id > old_model_id
    settings.update_settings(trainer.engine, {"types": {"view": {"weight": 2}}})
    assert list_pending_after_restart(trainer) == [("retrain", True)]


def test_activating_the_newest_model_ends_the_hold(trainer, old_model_id):
    newest_model_id = trainer.get_active_model().id
    roll_back(trainer, old_model_id)
    assert trainer.query(jobs.is_rollback_held)
    trainer.start_job("activate", model=newest_model_id)
    assert not trainer.query(jobs.is_rollback_held)


def test_rollback_cancels_an_automatic_retrain_queued_behind_it(trainer, old_model_id):
    rollback = trainer.execute(jobs.submit_job, "activate", {"model": old_model_id})
    retrain = trainer.execute(jobs.submit_automatic_retrain)
    assert list_pending_after_restart(trainer) == []
    assert f"job {rollback.id}" in trainer.query(jobs.get_job, retrain.id).error
    assert trainer.get_active_model().id == old_model_id


def test_rollback_supersedes_a_fitted_model_that_is_not_yet_active(trainer, old_model_id):
    trainer.start_job("retrain", force=True)
    trainer.execute(jobs.submit_job, "activate", {"model": old_model_id})
    assert trainer.complete_job().state == "cancelled"
    assert trainer.get_active_model().id == old_model_id


def test_rollback_cancels_earlier_tuning_and_keeps_a_later_retrain(trainer, old_model_id):
    tuning = trainer.start_job("retrain", tune=True)
    trainer.execute(jobs.submit_job, "activate", {"model": old_model_id})
    later_retrain = trainer.start_job("retrain")
    assert trainer.get_active_model().id == old_model_id
    assert (trainer.query(jobs.get_job, tuning.id).state, later_retrain.state) == (
        "cancelled",
        "running",
    )


def test_rollback_runs_beside_an_evaluation_with_a_full_queue(trainer, old_model_id):
    evaluations = [trainer.start_job("evaluate", k=k + 1) for k in range(limits.MAX_QUEUED_JOBS)]
    roll_back(trainer, old_model_id)
    assert trainer.query(jobs.list_pending_jobs) == evaluations


def test_repeated_rollback_returns_the_finished_job(trainer, old_model_id):
    assert roll_back(trainer, old_model_id).id == roll_back(trainer, old_model_id).id


@pytest.mark.parametrize(("growth", "is_queued"), [(5, False), (0.2, True)])
def test_import_leads_to_a_retrain_only_once_the_log_has_grown(
    trainer, old_model_id, tmp_path, growth, is_queued
):
    settings.update_settings(trainer.engine, {"retrain": {"growth": growth}})
    roll_back(trainer, old_model_id)
    path = tmp_path / "events.csv"
    path.write_text("user_id,item_id\n" + "".join(f"v{n},i{n % 29}\n" for n in range(1_000)))
    with prepare_import(trainer.engine, path, ImportOptions("interactions")) as file_import:
        assert file_import.store_rows(lambda row_count: None).retrain_job is None
    assert list_pending_after_restart(trainer) == [("retrain", True)] * is_queued


def test_cancelled_automatic_retrain_is_not_repeated_after_a_restart(trainer):
    trainer.add_events(200)
    trainer.run_iterations()
    [retrain] = trainer.query(jobs.list_pending_jobs)
    trainer.execute(jobs.cancel_job, retrain.id)
    assert list_pending_after_restart(trainer) == []
