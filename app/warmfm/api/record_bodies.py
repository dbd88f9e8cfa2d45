"""Validates and stores the bodies of requests that write items and users.

These functions can run in a child process, so this module imports nothing that serves requests.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import Engine

from warmfm.api.serialization import RecordBatch, validate_body
from warmfm.files.sensitive import is_secret, is_secret_value
from warmfm.ingest import records
from warmfm.schemas.records import Item, ItemPatch, User, UserPatch
from warmfm.schemas.settings import Entity

ITEMS_ADAPTER: TypeAdapter[Any] = TypeAdapter(RecordBatch[Item])
USERS_ADAPTER: TypeAdapter[Any] = TypeAdapter(RecordBatch[User])
ITEM_PATCH_ADAPTER: TypeAdapter[Any] = TypeAdapter(ItemPatch)
USER_PATCH_ADAPTER: TypeAdapter[Any] = TypeAdapter(UserPatch)


class WriteResult(NamedTuple):
    record_count: int
    position: int


BodyWriter = Callable[[Engine, bytes], WriteResult]


def add_items(engine: Engine, body: bytes) -> WriteResult:
    items = validate_body(body, ITEMS_ADAPTER)
    return WriteResult(len(items), records.replace_records(engine, "item", items))


def add_users(engine: Engine, body: bytes) -> WriteResult:
    users = validate_body(body, USERS_ADAPTER)
    _clear_secret_features(users)
    return WriteResult(len(users), records.replace_records(engine, "user", users))


def patch_items(engine: Engine, body: bytes) -> WriteResult:
    return _apply_patches(engine, "item", validate_body(body, ITEMS_ADAPTER))


def patch_record(entity: Entity, id: str, engine: Engine, body: bytes) -> WriteResult:
    patch = validate_body(body, ITEM_PATCH_ADAPTER if entity == "item" else USER_PATCH_ADAPTER)
    return _apply_patches(engine, entity, [patch | {"id": id}])


def _clear_secret_features(payloads: list[dict[str, Any]]) -> None:
    """Set secrets to null, so that they are not stored, and a patch removes a stored one."""
    for payload in payloads:
        features = payload.get("features") or {}
        for name, value in features.items():
            # A boolean such as `has_password` is no secret.
            if not isinstance(value, bool) and (is_secret(name) or is_secret_value(value)):
                features[name] = None


def _apply_patches(engine: Engine, entity: Entity, patches: list[dict[str, Any]]) -> WriteResult:
    if entity == "user":
        _clear_secret_features(patches)
    for patch in patches:
        # Removing `available` would reset it to true, and make the item available again.
        if patch.get("available") is None:
            patch.pop("available", None)
    return WriteResult(len(patches), records.patch_records(engine, entity, patches))
