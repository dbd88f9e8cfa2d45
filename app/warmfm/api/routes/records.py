"""Writing and reading items and users."""

from functools import partial
from typing import Annotated

import orjson
from fastapi import APIRouter, Depends, Path, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from warmfm.api import dependencies, record_bodies, serialization
from warmfm.api.auth import require_scope
from warmfm.api.dependencies import DEFAULT_PAGE_SIZE, PageCursor, PageSize
from warmfm.api.record_bodies import BodyWriter, WriteResult
from warmfm.api.record_writer import get_record_writer
from warmfm.ingest import records, users
from warmfm.schemas import responses
from warmfm.schemas.records import Id
from warmfm.schemas.settings import Entity
from warmfm.storage.records import get_record, read_record_page


class _MultilinePathConvertor(PathConvertor):
    regex = "(?s:.+)"  # Starlette's `path` stops at a line break


register_url_convertor("text", _MultilinePathConvertor())
PathId = Annotated[Id, Path(description="Percent-encoded; it may hold `/`")]

router = APIRouter(
    prefix="/v1", tags=["Items and users"], dependencies=[Depends(require_scope("write"))]
)

_EXAMPLE_ITEM = {
    "id": "sku/9",
    "title": "Pleated midi skirt",
    "features": {"brand": "Aster", "tag": ["summer", "office"], "price": 129.0},
    "attributes": {"url": "/p/9"},
}
_EXAMPLE_USER = {"id": "u1", "features": {"country": "DE"}}


@router.post(
    "/items",
    name="add_items",
    openapi_extra=serialization.document_request_body(record_bodies.ITEMS_ADAPTER, [_EXAMPLE_ITEM]),
)
async def add_items(request: Request) -> responses.Accepted:
    """Each record replaces the one with its id, and the last wins."""
    return await _write_batch(request, record_bodies.add_items)


@router.patch(
    "/items",
    name="patch_items",
    openapi_extra=serialization.document_request_body(
        record_bodies.ITEMS_ADAPTER, [{"id": "sku/9", "available": False}]
    ),
)
async def patch_items(request: Request) -> responses.Accepted:
    """JSON merge patches, each with its `id`."""
    return await _write_batch(request, record_bodies.patch_items)


@router.get("/items", name="list_items", response_model=responses.ItemPage)
async def list_items(
    request: Request, n: PageSize = DEFAULT_PAGE_SIZE, cursor: PageCursor = None
) -> Response:
    return await _list_records(request, "item", n, cursor)


@router.get("/items/{id:text}", name="get_item", response_model=responses.ItemRecord)
async def get_item(request: Request, id: PathId) -> Response:
    return await _get_record(request, "item", id)


@router.patch(
    "/items/{id:text}",
    name="patch_item",
    openapi_extra=serialization.document_request_body(
        record_bodies.ITEM_PATCH_ADAPTER, {"features": {"price": 99}}
    ),
)
async def patch_item(request: Request, id: PathId) -> responses.Committed:
    return await _patch_record(request, "item", id)


@router.delete("/items/{id:text}", name="delete_item")
async def delete_item(request: Request, id: PathId) -> responses.Committed:
    """Its interactions stay, and only a new record brings it back."""
    return await dependencies.run_log_write(request, 1, records.delete_item, id)


@router.post(
    "/users",
    name="add_users",
    openapi_extra=serialization.document_request_body(record_bodies.USERS_ADAPTER, [_EXAMPLE_USER]),
)
async def add_users(request: Request) -> responses.Accepted:
    """Each record replaces the one with its id, and the last wins."""
    return await _write_batch(request, record_bodies.add_users)


@router.get("/users", name="list_users", response_model=responses.UserPage)
async def list_users(
    request: Request, n: PageSize = DEFAULT_PAGE_SIZE, cursor: PageCursor = None
) -> Response:
    return await _list_records(request, "user", n, cursor)


@router.get("/users/{id:text}", name="get_user", response_model=responses.UserRecord)
async def get_user(request: Request, id: PathId) -> Response:
    return await _get_record(request, "user", id)


@router.patch(
    "/users/{id:text}",
    name="patch_user",
    openapi_extra=serialization.document_request_body(
        record_bodies.USER_PATCH_ADAPTER, {"features": {"tier": "gold"}}
    ),
)
async def patch_user(request: Request, id: PathId) -> responses.Committed:
    return await _patch_record(request, "user", id)


@router.delete("/users/{id:text}", name="delete_user")
async def delete_user(request: Request, id: PathId) -> responses.Committed:
    """Erases their record, their interactions and their embedding, for good."""
    return await dependencies.run_log_write(request, 1, users.erase_user, id)


async def _write_batch(request: Request, write_function: BodyWriter) -> responses.Accepted:
    record_count, position = await _write_body(request, write_function)
    return {"accepted": record_count, "position": position}


async def _patch_record(request: Request, entity: Entity, id: str) -> responses.Committed:
    _, position = await _write_body(request, partial(record_bodies.patch_record, entity, id))
    return {"position": position}


async def _write_body(request: Request, write_function: BodyWriter) -> WriteResult:
    writer = get_record_writer(request.app.state.engine)
    result = await writer.write_body(write_function, await request.body())
    await request.app.state.replica.register_write(result.position, result.record_count)
    return result


async def _list_records(
    request: Request, entity: Entity, page_size: int, cursor: str | None
) -> Response:
    page, next_cursor = await dependencies.run_query(
        request, read_record_page, entity, page_size, cursor
    )
    return serialization.create_json_response(
        {f"{entity}s": list(map(orjson.Fragment, page)), "next": next_cursor}
    )


async def _get_record(request: Request, entity: Entity, id: str) -> Response:
    record_json = await dependencies.run_query(request, get_record, entity, id)
    return serialization.create_json_response(orjson.Fragment(record_json))
