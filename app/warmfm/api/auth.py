"""Authorization: API key scopes, allowed query parameters, and the cache of key digests."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Collection
from functools import cache
from typing import Any, Literal, NoReturn, get_args, get_origin
from urllib.parse import parse_qsl

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from fastapi import HTTPException, Request, params
from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import APIRoute
from sqlalchemy import Engine

from warmfm.api.session_revocations import SessionRevocations
from warmfm.errors import InvalidInput, Unavailable
from warmfm.serving.refresh_loop import RefreshLoop
from warmfm.storage import api_keys
from warmfm.storage.api_keys import SCOPES, Scope
from warmfm.storage.connection import begin_snapshot, begin_transaction

RequiredScope = Scope | Literal["any"]
GRANTED_SCOPE_KEY = "warmfm.scope"  # set in the ASGI scope by `AdmissionMiddleware`
MISSING_KEY_MESSAGE = "send a valid key as `Authorization: Bearer KEY`"

_SUFFICIENT_SCOPES: dict[RequiredScope, tuple[Scope, ...]] = {
    "any": tuple(SCOPES),
    "read": ("read", "merchandise", "write", "admin"),
    "ingest": ("ingest", "write", "admin"),
    "write": ("write", "admin"),
    "merchandise": ("merchandise", "admin"),
    "admin": ("admin",),
}

_REFRESH_INTERVAL_SECONDS = 1.0  # a revoked key stays valid for about this long
_MIN_REFRESH_INTERVAL_SECONDS = 0.1  # rate-limits the refreshes that unknown keys trigger

# Keyed by `unique_id`, because routes are unhashable.
_query_parameter_names: dict[str, tuple[list[str], list[str]]] = {}


def parse_bearer_credential(authorization_header: str) -> str:
    """Return the key or token, or "" under any other scheme."""
    scheme, _, credential = authorization_header.partition(" ")
    return credential.strip() if scheme.lower() == "bearer" else ""


def compute_key_id(public_key: bytes) -> str:
    """Return the public name by which a browser token refers to the key that created it."""
    return hashlib.sha256(public_key).hexdigest()[:16]


def is_scope_sufficient(granted_scope: Scope, required_scope: RequiredScope) -> bool:
    return granted_scope in _SUFFICIENT_SCOPES[required_scope]


def check_scope(granted_scope: Scope, required_scope: RequiredScope) -> None:
    if not is_scope_sufficient(granted_scope, required_scope):
        raise HTTPException(
            403, f"this needs a key of scope {required_scope}, and yours is {granted_scope}"
        )


async def authorize_request(request: Request, required_scope: RequiredScope) -> Scope:
    granted_scope: Scope | None = request.scope.get(GRANTED_SCOPE_KEY)
    if granted_scope is None:
        raise HTTPException(401, MISSING_KEY_MESSAGE)
    check_scope(granted_scope, required_scope)
    return granted_scope


@cache  # one function for each scope lets FastAPI run it once in a request
def require_scope(required_scope: RequiredScope) -> Callable[[Request], Awaitable[Scope]]:
    """A dependency that checks the scope, then rejects unknown or repeated query parameters."""

    async def check_request(request: Request) -> Scope:
        granted_scope = await authorize_request(request, required_scope)
        if request.scope["query_string"]:
            parse_query_parameters(request, *_get_query_parameter_names(request.scope["route"]))
        return granted_scope

    return check_request


def parse_query_parameters(
    request: Request, allowed: Collection[str], repeatable: Collection[str] = ()
) -> dict[str, str]:
    """Return the query parameters, rejecting unknown names and repeats outside `repeatable`.

    Hot routes call this and `authorize_request` directly, to avoid the cost of a dependency.
    """
    query_string = request.scope["query_string"].decode("latin-1")
    values: dict[str, str] = {}
    for name, value in parse_qsl(query_string, keep_blank_values=True) if query_string else ():
        if name not in allowed:
            allowed_names = ", ".join(allowed) or "none"
            raise InvalidInput(f"{name}: unknown query parameter; this call takes {allowed_names}")
        if name in values and name not in repeatable:
            hint = '; combine filters as {"$and": [...]}' if name == "filter" else ""
            raise InvalidInput(f"{name}: repeated query parameter; it takes one value{hint}")
        values[name] = value
    return values


def _get_query_parameter_names(route: APIRoute) -> tuple[list[str], list[str]]:
    """Return the names of the query parameters of `route`, and of those that take a list."""
    if route.unique_id not in _query_parameter_names:
        fields = [
            field
            for field in get_flat_params(route.dependant)
            if not isinstance(field.field_info, params.Path)
        ]
        _query_parameter_names[route.unique_id] = (
            [field.alias for field in fields],
            [field.alias for field in fields if _accepts_list(field.field_info.annotation)],
        )
    return _query_parameter_names[route.unique_id]


def _accepts_list(annotation: Any) -> bool:
    return get_origin(annotation) is list or any(map(_accepts_list, get_args(annotation)))


class ApiKeyCache:
    """Maps key digests to scopes in memory, so that authentication needs no database query.

    It also holds the public keys that verify browser tokens.
    """

    def __init__(self, engine: Engine, admin_key: str) -> None:
        self._engine = engine
        self._static_scopes: dict[bytes, Scope] = {api_keys.hash_secret(admin_key): "admin"}
        self._scopes = self._static_scopes
        # A person may have chosen the admin key, and each token lets its holder test guesses.
        self._admin_signing_key = Ed25519PrivateKey.from_private_bytes(
            hashlib.scrypt(
                admin_key.encode(), salt=b"warmfm browser tokens", n=2**14, r=8, p=1, dklen=32
            )
        )
        self._public_keys = self._index_public_keys({})
        self._refresh_loop = RefreshLoop(
            "key", self._refresh_scopes, _REFRESH_INTERVAL_SECONDS, _MIN_REFRESH_INTERVAL_SECONDS
        )
        self.session_revocations = SessionRevocations(engine)

    @property
    def is_loaded(self) -> bool:
        return self._refresh_loop.is_loaded

    async def get_scope(self, secret: str) -> Scope | None:
        return await self.get_scope_by_digest(api_keys.hash_secret(secret))

    async def get_scope_by_digest(self, digest: bytes) -> Scope | None:
        if digest not in self._scopes:
            await self._wait_for_new_keys()
        return self._scopes.get(digest)

    async def get_signing_key(self, secret: str) -> Ed25519PrivateKey:
        """Return the private key of the valid key `secret`. Store its public key if necessary."""
        if api_keys.hash_secret(secret) in self._static_scopes:
            return self._admin_signing_key
        signing_key = api_keys.derive_signing_key(secret)
        if compute_key_id(signing_key.public_key().public_bytes_raw()) not in self._public_keys:
            await asyncio.to_thread(self._store_public_key, secret)
        return signing_key

    async def find_public_key(self, key_id: str) -> bytes | None:
        """Return None unless `key_id` is that of a valid key that may create tokens."""
        if key_id not in self._public_keys:
            await self._wait_for_new_keys()
        return self._public_keys.get(key_id)

    async def refresh_periodically(self) -> NoReturn:
        await self._refresh_loop.run_forever()

    async def _wait_for_new_keys(self) -> None:
        await self._refresh_loop.wait_for_refresh()  # an unknown key may be a moment old
        if not self.is_loaded:
            raise Unavailable("API keys cannot be verified while the database is unavailable")

    async def _refresh_scopes(self) -> None:
        self._scopes, self._public_keys = await asyncio.to_thread(self._read_keys)
        await self.session_revocations.refresh_cache()

    def _read_keys(self) -> tuple[dict[bytes, Scope], dict[str, bytes]]:
        with begin_snapshot(self._engine) as connection:
            return (
                api_keys.get_scopes_by_digest(connection) | self._static_scopes,
                self._index_public_keys(api_keys.get_scopes_by_public_key(connection)),
            )

    def _index_public_keys(self, stored_scopes: dict[bytes, Scope]) -> dict[str, bytes]:
        admin_public_key = self._admin_signing_key.public_key().public_bytes_raw()
        scopes: dict[bytes, Scope] = {**stored_scopes, admin_public_key: "admin"}
        return {
            compute_key_id(public_key): public_key
            for public_key, scope in scopes.items()
            if is_scope_sufficient(scope, "write")
        }

    def _store_public_key(self, secret: str) -> None:
        with begin_transaction(self._engine) as connection:
            api_keys.store_public_key(connection, secret)
