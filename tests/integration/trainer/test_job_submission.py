import pytest
from warmfm.storage import jobs
from warmfm.storage.connection import begin_transaction

from tests.in_memory_service import make_events
from tests.integration.storage.queries import make_event, write_events


def submit_job(engine, kind, request, **options):
    with begin_transaction(engine) as conn:
        return jobs.submit_job(conn, kind, request, **options).id


@pytest.mark.parametrize(
    ("kind", "first", "second", "is_same_job"),
    [
        ("retrain", {}, {"tune": False, "params": None}, True),
        ("retrain", {}, {"tune": True}, False),
        ("evaluate", {"k": 5}, {"k": 5}, True),
        ("activate", {"model": 1}, {"model": 1}, True),
        ("activate", {"model": 0}, {"model": 1}, False),
    ],
)
def test_identical_requests_share_a_job(engine, kind, first, second, is_same_job):
    assert (submit_job(engine, kind, first) == submit_job(engine, kind, second)) == is_same_job


def test_request_after_another_model_change_gets_a_new_job(engine):
    job_ids = [submit_job(engine, "activate", {"model": model}) for model in (1, 2, 1)]
    assert len(set(job_ids)) == 3


def test_running_retrain_is_shared_only_while_it_covers_every_write(engine):
    job_id = submit_job(engine, "retrain", {})
    with begin_transaction(engine) as conn:
        jobs.claim_job(conn)
    assert submit_job(engine, "retrain", {}) == job_id
    write_events(engine, make_event())
    assert submit_job(engine, "retrain", {}, allow_stale=True) == job_id
    assert submit_job(engine, "retrain", {}) != job_id


def test_tuning_without_a_completed_trial_is_rejected(trainer):
    model_id = trainer.get_active_model().id
    write_events(trainer.engine, *make_events())
    trainer.start_job("retrain", tune=True, tune_seconds=1e-9)
    job = trainer.complete_job()
    assert (job.label, job.state, job.result) == ("Tuning", "rejected", {"trials": []})
    assert "No tuning trial completed" in job.error
    assert trainer.get_active_model().id == model_id
