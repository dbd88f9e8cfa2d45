"""API keys. Only their digests are stored: they are random, so a fast hash is enough."""

import hashlib
import hmac
import secrets
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, Text, cast, delete, insert, select, update

from warmfm.errors import NotFound
from warmfm.storage.schema import keys, revoked_keys

Scope = Literal["read", "ingest", "write", "merchandise", "admin"]
SCOPES: tuple[Scope, ...] = get_args(Scope)


class ApiKey(NamedTuple):
    id: int
    scope: Scope
    name: str
    prefix: str  # the start of the secret, for identification
    created_at: datetime


_PUBLIC_COLUMNS = keys.c.id, keys.c.scope, keys.c.name, keys.c.prefix, keys.c.created_at


def hash_secret(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def derive_signing_key(secret: str) -> Ed25519PrivateKey:
    """Return the key pair for browser tokens. Nothing in the database reveals its private key."""
    seed = hmac.digest(secret.encode(), b"warmfm browser tokens", "sha256")
    return Ed25519PrivateKey.from_private_bytes(seed)


def create_key(conn: Connection, scope: Scope, name: str = "") -> tuple[ApiKey, str]:
    """Return the new key and its secret, which cannot be retrieved later."""
    secret = "wfm_" + secrets.token_hex(24)
    row = {"scope": scope, "name": name, "prefix": secret[:12], "digest": hash_secret(secret)}
    key = ApiKey(*conn.execute(insert(keys).returning(*_PUBLIC_COLUMNS), row).one())
    store_public_key(conn, secret)
    return key, secret


def store_public_key(conn: Connection, secret: str) -> None:
    public_key = derive_signing_key(secret).public_key().public_bytes_raw()
    conn.execute(
        update(keys).where(keys.c.digest == hash_secret(secret)).values(token_public_key=public_key)
    )


def list_keys(conn: Connection) -> list[ApiKey]:
    return [ApiKey(*row) for row in conn.execute(select(*_PUBLIC_COLUMNS).order_by(keys.c.id))]


def revoke_key(conn: Connection, identifier: str) -> ApiKey:
    """Revoke the key whose id, prefix or secret is `identifier`."""
    matches_id_or_prefix = (cast(keys.c.id, Text) == identifier) | (keys.c.prefix == identifier)
    matches = matches_id_or_prefix | (keys.c.digest == hash_secret(identifier))
    statement = delete(keys).where(matches).returning(keys.c.digest, *_PUBLIC_COLUMNS)
    row = conn.execute(statement).first() if identifier.isprintable() else None
    if row is None:
        raise NotFound("No such key. `warmfm keys list` shows their ids.")
    conn.execute(insert(revoked_keys).values(digest=row.digest))
    return ApiKey(*row[1:])


def get_scopes_by_public_key(conn: Connection) -> dict[bytes, Scope]:
    rows = conn.execute(select(keys.c.token_public_key, keys.c.scope))
    return {public_key: scope for public_key, scope in rows if public_key}


def get_scopes_by_digest(conn: Connection) -> dict[bytes, Scope]:
    return {row.digest: row.scope for row in conn.execute(select(keys.c.digest, keys.c.scope))}
