"""The training loop: catching up with the log, promoting a model and losing the lease."""

import pytest
from warmfm.storage import jobs, lease, models
from warmfm.trainer import loop, online_trainer
from warmfm.training.progress import Progress


def run_until_idle(trainer):
    """Return the active model's cursor after each iteration, until no work is pending."""
    cursors = []
    for _ in range(20):
        has_more_work = trainer.loop.run_iteration()
        cursors.append(trainer.get_active_model().cursor)
        if not has_more_work:
            return cursors
    pytest.fail(f"still busy after 20 iterations, with cursors {cursors}")


def fit_candidate(trainer):
    """Run a retrain without letting the loop collect its result. Return the job's id."""
    job = trainer.start_job("retrain", force=True)
    trainer.job_process.run_job(Progress())
    return job.id


def test_idle_iteration_commits_no_step(trainer):
    model = trainer.get_active_model()
    assert not trainer.loop.run_iteration()
    assert trainer.get_active_model() == model


def test_backlog_is_read_to_the_head_and_then_trained_in_bounded_steps(trainer, monkeypatch):
    monkeypatch.setattr(loop, "_POSITIONS_PER_READ", 20)
    monkeypatch.setattr(online_trainer, "MAX_INTERACTIONS_PER_STEP", 20)
    trainer.add_events(50)
    assert run_until_idle(trainer) == [200, 200, 220, 240, 250]


def test_restarted_loop_resumes_from_the_stored_cursor(trainer):
    model = trainer.get_active_model()
    trainer.add_events(30)
    trainer.restart()
    run_until_idle(trainer)
    assert trainer.get_active_model()[:3] == (model.id, 230, model.step + 1)


def test_bulk_load_is_left_to_a_retrain(trainer, monkeypatch):
    monkeypatch.setattr(loop, "BULK_LOAD_BACKLOG", 100)
    trainer.add_events(100)
    assert run_until_idle(trainer) == [200]
    [job] = trainer.query(jobs.list_pending_jobs)
    assert (job.kind, job.automatic) == ("retrain", True)


def test_candidate_is_promoted_only_after_it_catches_up(trainer, monkeypatch):
    old_model_id = trainer.get_active_model().id
    job_id = fit_candidate(trainer)
    with monkeypatch.context() as patch:
        patch.setattr(trainer.job_process, "poll_result", lambda: None)
        trainer.add_events(30)
        run_until_idle(trainer)
    monkeypatch.setattr(online_trainer, "MAX_INTERACTIONS_PER_STEP", 10)
    for _ in range(2):
        assert trainer.loop.run_iteration()
        assert trainer.get_active_model().id == old_model_id
    assert not trainer.loop.run_iteration()
    job = trainer.query(jobs.get_job, job_id)
    model = trainer.get_active_model()
    assert (job.state, job.model) == ("succeeded", model.id)
    assert (model.fitted_position, model.cursor) == (200, 230)


def test_training_continues_on_the_promoted_model_only(trainer):
    old_model = trainer.get_active_model()
    fit_candidate(trainer)
    run_until_idle(trainer)
    trainer.add_events(10)
    assert run_until_idle(trainer) == [210]
    assert trainer.query(models.get_model, old_model.id) == old_model


def test_activation_of_a_missing_model_fails_the_job(trainer):
    model = trainer.get_active_model()
    job = trainer.start_job("activate", model=99)
    assert job.state == "failed"
    assert "No model 99" in job.error
    assert trainer.get_active_model() == model


def test_step_after_lease_loss_commits_nothing(trainer):
    model = trainer.get_active_model()
    trainer.add_events(10)
    trainer.acquire_new_lease()
    with pytest.raises(lease.LeaseLostError):
        trainer.loop.run_iteration()
    assert trainer.get_active_model() == model


def test_promotion_after_lease_loss_commits_nothing_and_the_job_is_retried(trainer):
    model = trainer.get_active_model()
    job_id = fit_candidate(trainer)
    trainer.acquire_new_lease()
    with pytest.raises(lease.LeaseLostError):
        trainer.loop.run_iteration()
    assert trainer.get_active_model() == model
    trainer.restart()
    trainer.run_iterations()
    job = trainer.complete_job()
    assert (job.id, job.state, job.attempts) == (job_id, "succeeded", 2)
