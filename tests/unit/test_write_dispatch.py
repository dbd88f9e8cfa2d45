"""The shortcuts of a single write: dispatch without the router, and grouping before a commit."""

import asyncio

import httpx
import pytest
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect
from warmfm.api.direct_route import DirectRoute, DirectRouteMiddleware
from warmfm.api.errors import EXCEPTION_HANDLERS
from warmfm.errors import InvalidInput, Overloaded
from warmfm.ingest.group_commit import GroupCommitter


def call_app(has_middleware, method, path, error=None):
    """Return the messages that the application sends, and whether its router ran."""
    router = APIRouter(route_class=DirectRoute)

    @router.get("/direct")
    async def get_direct(request: Request) -> Response:
        if error:
            raise error
        return Response(request.scope["route"].path)

    app = FastAPI(routes=list(router.routes), exception_handlers=EXCEPTION_HANDLERS)
    if has_middleware:
        app.add_middleware(DirectRouteMiddleware, routes=app.routes)
    messages = []

    async def send(message):
        messages.append(message)

    scope = {"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}
    asyncio.run(app(scope, None, send))
    return messages, "router" in scope


@pytest.mark.parametrize(
    "error",
    [None, InvalidInput("invalid"), Overloaded("busy"), HTTPException(401), ClientDisconnect()],
    ids=lambda error: type(error).__name__,
)
def test_direct_route_responds_as_the_router_does(error):
    expected, _ = call_app(False, "GET", "/direct", error)
    assert call_app(True, "GET", "/direct", error) == (expected, False)


@pytest.mark.parametrize("method", ["HEAD", "POST"])
def test_other_methods_reach_the_router(method):
    expected, _ = call_app(False, method, "/direct")
    assert call_app(True, method, "/direct") == (expected, True)


def test_writes_of_consecutive_loop_iterations_share_a_commit():
    commit_sizes = []

    def write_batches(engine, batches):
        commit_sizes.append(len(batches))
        return [batch[0] for batch in batches]

    async def write_concurrently():
        committer = GroupCommitter(None, write_batches)

        async def write_record(index):
            for _ in range(index):
                await asyncio.sleep(0)
            return await committer.write_batch([index])

        async with committer.run_in_background():
            return await asyncio.gather(*map(write_record, range(5)))

    assert asyncio.run(write_concurrently()) == [0, 1, 2, 3, 4]
    assert commit_sizes == [5]


def test_route_with_a_dependency_is_not_called_directly():
    def refuse_request():
        raise HTTPException(403)

    router = APIRouter(route_class=DirectRoute)

    @router.get("/guarded", dependencies=[Depends(refuse_request)])
    async def get_guarded(request: Request) -> Response:
        return Response()

    app = FastAPI(routes=list(router.routes))
    app.add_middleware(DirectRouteMiddleware, routes=app.routes)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
    assert asyncio.run(http.get("/guarded")).status_code == 403
