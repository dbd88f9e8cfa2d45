"""The webhook's statuses that a vendor retries. The application runs in this process."""

import asyncio

import httpx
import pytest
from warmfm import limits
from warmfm.api.app import create_app
from warmfm.errors import Unavailable
from warmfm.ingest import webhook_calls
from warmfm.snapshots.store import SnapshotStore

from tests.integration.storage.queries import list_interactions
from tests.vendor_events import make_view


def fill_queue(patch):
    patch.setattr(limits, "MAX_QUEUED_RECORDS", 1)


def fail_commit(patch):
    def raise_unavailable(*_):
        raise Unavailable("The database is unavailable.")

    patch.setattr(webhook_calls.event_log, "get_head_position", raise_unavailable)


@pytest.mark.parametrize(
    ("inject_fault", "expected_status"), [(fill_queue, 429), (fail_commit, 503)]
)
def test_refused_batch_is_stored_by_its_retry(
    engine, tmp_path, monkeypatch, inject_fault, expected_status
):
    app = create_app(engine, SnapshotStore(tmp_path, engine.url), "admin")
    calls = [make_view("a", 0, "u1"), make_view("b", 1, "u1")]

    async def post_twice():
        async with (
            app.state.webhook_committer.run_in_background(),
            httpx.AsyncClient(
                transport=httpx.ASGITransport(app),
                base_url="http://test",
                headers={"Authorization": "Bearer admin"},
            ) as http,
        ):
            with monkeypatch.context() as patch:
                inject_fault(patch)
                rejection = await http.post("/v1/webhooks/segment", json=calls)
            assert list_interactions(engine) == []
            return rejection, await http.post("/v1/webhooks/segment", json=calls)

    rejection, retry = asyncio.run(post_twice())
    assert (rejection.status_code, "Retry-After" in rejection.headers) == (expected_status, True)
    assert (retry.json()["accepted"], len(list_interactions(engine))) == (2, 2)
