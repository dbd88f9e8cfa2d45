"""Shared by routes: database access off the event loop, and pagination parameters."""

from collections.abc import Callable
from typing import Annotated, Concatenate

from fastapi import Query, Request
from sqlalchemy import Connection, Engine
from starlette.concurrency import run_in_threadpool

from warmfm import limits
from warmfm.schemas.responses import Committed
from warmfm.storage.connection import begin_snapshot, begin_transaction

DEFAULT_PAGE_SIZE = 100
PageSize = Annotated[
    int, Query(ge=1, le=limits.MAX_RESULT_COUNT, description="Records in the page")
]
PageCursor = Annotated[str | None, Query(description="The `next` of the page before")]


async def run_query[**P, T](
    request: Request,
    query: Callable[Concatenate[Connection, P], T],
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    """Call `query` with a snapshot connection, in the thread pool."""

    def execute_query() -> T:
        with begin_snapshot(request.app.state.engine) as connection:
            return query(connection, *args, **kwargs)

    return await run_in_threadpool(execute_query)


async def run_transaction[**P, T](
    request: Request,
    operation: Callable[Concatenate[Connection, P], T],
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    """Call `operation` in a write transaction, in the thread pool."""

    def execute_operation() -> T:
        with begin_transaction(request.app.state.engine) as connection:
            return operation(connection, *args, **kwargs)

    return await run_in_threadpool(execute_operation)


async def run_log_write[**P](
    request: Request,
    row_count: int,
    write_function: Callable[Concatenate[Engine, P], int],
    *args: P.args,
    **kwargs: P.kwargs,
) -> Committed:
    """Commit to the log, then register the write with this process's replica before responding."""
    position = await run_in_threadpool(write_function, request.app.state.engine, *args, **kwargs)
    await request.app.state.replica.register_write(position, row_count)
    return {"position": position}
