"""The middleware, around small applications that the tests control."""

import asyncio
import json

import httpx
import pytest
from fastapi import FastAPI, Request
from warmfm.api import middleware
from warmfm.api.auth import ApiKeyCache
from warmfm.api.browser.tokens import TokenClaims, sign_token
from warmfm.api.errors import EXCEPTION_HANDLERS
from warmfm.api.middleware import MetricsMiddleware
from warmfm.api.prometheus import TrainingLagTracker
from warmfm.server.logging_config import redact_exception


def create_test_client(release_event):
    app = FastAPI(exception_handlers=EXCEPTION_HANDLERS)
    app.add_middleware(
        middleware.AdmissionMiddleware, key_cache=ApiKeyCache(None, "key"), replica=None
    )
    app.add_middleware(MetricsMiddleware, log_all_requests=False)

    @app.post("/v1/wait")
    @app.post("/v1/interactions")
    async def wait_for_release(request: Request):
        await request.body()
        await release_event.wait()

    @app.post("/v1/fail")
    async def raise_error():
        raise KeyError("some user's id")

    transport = httpx.ASGITransport(app)
    headers = {"Authorization": "Bearer key"}
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1", headers=headers)


@pytest.mark.parametrize(
    ("limit_name", "capacity"),
    [("MAX_CONCURRENT_REQUESTS", 3), ("MAX_CONCURRENT_BODY_BYTES", 350_000)],
)
def test_requests_over_capacity_are_rejected_until_others_finish(monkeypatch, limit_name, capacity):
    monkeypatch.setattr(middleware, limit_name, capacity)

    async def send_concurrent_requests():
        release_event = asyncio.Event()
        http = create_test_client(release_event)
        calls = [http.post("/v1/wait", content=b" " * 100_000) for _ in range(4)]
        done, pending = await asyncio.wait(
            map(asyncio.create_task, calls), timeout=60, return_when=asyncio.FIRST_COMPLETED
        )
        release_event.set()
        admitted = await asyncio.gather(*pending)
        return done.pop().result(), [*admitted, await http.post("/v1/wait", content=b" " * 100_000)]

    rejected, admitted = asyncio.run(send_concurrent_requests())
    assert (rejected.status_code, rejected.headers["Retry-After"]) == (429, "1")
    assert [response.status_code for response in admitted] == [200] * 4


def test_browser_tokens_leave_capacity_for_keys(monkeypatch):
    monkeypatch.setattr(middleware, "MAX_CONCURRENT_TOKEN_REQUESTS", 2)
    signing_key = asyncio.run(ApiKeyCache(None, "key").get_signing_key("key"))
    token = sign_token(signing_key, TokenClaims("u1", ["home"], 0, 4e9))

    async def send_concurrent_requests():
        release_event = asyncio.Event()
        http = create_test_client(release_event)
        headers = {"Authorization": f"Bearer {token}"}
        calls = [http.post("/v1/interactions", headers=headers) for _ in range(3)]
        done, pending = await asyncio.wait(
            map(asyncio.create_task, calls), timeout=60, return_when=asyncio.FIRST_COMPLETED
        )
        key_response = await http.post("/v1/unknown")
        release_event.set()
        return [done.pop().result(), key_response, *await asyncio.gather(*pending)]

    responses = asyncio.run(send_concurrent_requests())
    assert [response.status_code for response in responses] == [429, 404, 200, 200]


def test_stalled_upload_times_out(monkeypatch):
    monkeypatch.setattr(middleware, "BODY_TIMEOUT_SECONDS", 0.01)

    async def stream_stalled_body():
        yield b"["
        await asyncio.sleep(10)

    response = asyncio.run(create_test_client(None).post("/v1/wait", content=stream_stalled_body()))
    assert response.status_code == 408


def test_unhandled_exception_returns_500_without_details():
    response = asyncio.run(create_test_client(None).post("/v1/fail"))
    assert (response.status_code, response.json()["code"]) == (500, "internal_error")
    assert "user" not in response.text


def test_logged_exception_keeps_location_and_omits_message():
    try:
        {}["some user's id"]
    except KeyError:
        line = json.dumps(redact_exception(None, "error", {"exc_info": True}))
    assert "KeyError" in line
    assert "test_middleware.py" in line
    assert "user's" not in line


def test_training_lag_is_age_of_oldest_untrained_write():
    tracker = TrainingLagTracker()
    samples = [(0, 0), (5, 0), (9, 0), (9, 5), (9, 9), (20, 9), (3, 1), (3, 1)]
    lag_seconds = [
        tracker.update_lag_seconds(*positions, now=10 * step)
        for step, positions in enumerate(samples)
    ]
    assert lag_seconds == [0, 0, 10, 10, 0, 0, 0, 10]
