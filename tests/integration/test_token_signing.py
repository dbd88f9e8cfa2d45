"""Signing, verification, rate limits and allowed origins of browser tokens, without a server."""

import asyncio
import random
import string
import time

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from fastapi import HTTPException
from pydantic import ValidationError
from sqlalchemy import text
from warmfm import limits
from warmfm.api.auth import ApiKeyCache
from warmfm.api.browser import rate_limiter
from warmfm.api.browser.tokens import TokenClaims, sign_token, verify_token
from warmfm.errors import Unavailable
from warmfm.schemas.settings import Settings
from warmfm.storage import api_keys
from warmfm.storage.connection import begin_transaction

CLAIMS = TokenClaims("Zoë.1", ["home", "cart"], 1e9, 4e9)


def create_key(engine, scope):
    with begin_transaction(engine) as conn:
        return api_keys.create_key(conn, scope)[1]


def create_token(key, claims=CLAIMS):
    if key == "admin":
        return sign_token(asyncio.run(ApiKeyCache(None, key).get_signing_key(key)), claims)
    return sign_token(api_keys.derive_signing_key(key), claims)


def verify_tokens(key_cache, tokens):
    """Return the claims of each token, or the status code of its rejection."""

    async def verify_concurrently():
        refresh_task = asyncio.create_task(key_cache.refresh_periodically())
        calls = [verify_token(key_cache, token) for token in tokens]
        results = await asyncio.gather(*calls, return_exceptions=True)
        refresh_task.cancel()
        return [getattr(result, "status_code", result) for result in results]

    return asyncio.run(verify_concurrently())


def test_token_of_stored_key_is_valid_on_replica_with_another_admin_key(engine):
    tokens = [create_token(create_key(engine, "write")), create_token("admin")]
    assert verify_tokens(ApiKeyCache(engine, "admin"), tokens) == [CLAIMS, CLAIMS]
    assert verify_tokens(ApiKeyCache(engine, "other"), tokens) == [CLAIMS, 401]


def test_key_below_scope_write_cannot_sign_its_own_token(engine):
    tokens = [
        create_token(create_key(engine, scope)) for scope in ("read", "ingest", "merchandise")
    ]
    assert verify_tokens(ApiKeyCache(engine, "admin"), tokens) == [401] * 3


def test_stored_values_of_a_key_cannot_sign_a_token(engine):
    token = create_token(create_key(engine, "write"))
    with begin_transaction(engine) as conn:
        stored_values = conn.execute(text("SELECT digest, token_public_key FROM keys")).one()
    key_id = token.partition(".")[0]
    forged_tokens = [
        f"{key_id}.{sign_token(signing_key, CLAIMS).partition('.')[2]}"
        for signing_key in map(Ed25519PrivateKey.from_private_bytes, stored_values)
    ]
    results = verify_tokens(ApiKeyCache(engine, "admin"), [token, *forged_tokens])
    assert results == [CLAIMS, 401, 401]


def test_key_of_format_0001_stores_its_public_key_with_its_first_token(engine):
    key = create_key(engine, "write")
    with begin_transaction(engine) as conn:
        conn.execute(text("UPDATE keys SET token_public_key = NULL"))
    token = sign_token(asyncio.run(ApiKeyCache(engine, "admin").get_signing_key(key)), CLAIMS)
    assert verify_tokens(ApiKeyCache(engine, "other"), [token]) == [CLAIMS]


def test_token_stays_valid_while_database_is_unavailable(engine, monkeypatch):
    token = create_token(create_key(engine, "write"))

    def raise_unavailable(*_):
        raise Unavailable("the database is unavailable")

    async def verify_during_outage():
        key_cache = ApiKeyCache(engine, "admin")
        refresh_task = asyncio.create_task(key_cache.refresh_periodically())
        await verify_token(key_cache, token)
        monkeypatch.setattr(api_keys, "get_scopes_by_digest", raise_unavailable)
        assert await key_cache.get_scope("unknown") is None  # waits for a failed refresh
        claims = await verify_token(key_cache, token)
        refresh_task.cancel()
        return claims

    assert asyncio.run(verify_during_outage()) == CLAIMS


def test_every_mutated_token_is_refused(engine):
    rng = random.Random(0)
    alphabet = string.printable + "\x00é\xff...."
    long_claims = CLAIMS._replace(user_id="u" * 256)
    tokens = [create_token("admin", claims=claims) for claims in (CLAIMS, long_claims)]
    mutants = {token[:-1] + character for token in tokens for character in alphabet}
    for token in tokens * 2_000:
        start = rng.randrange(len(token) + 1)
        replacement = "".join(rng.choices(alphabet, k=rng.randrange(3)))
        mutants.add(token[:start] + replacement + token[start + rng.choice([0, 1, 1, 4, 999]) :])
    results = verify_tokens(ApiKeyCache(engine, "admin"), [*tokens, *mutants.difference(tokens)])
    assert results[:2] == [CLAIMS, long_claims]
    assert set(results[2:]) == {401}


def test_rate_limiter_refills_and_rejections_consume_nothing(monkeypatch):
    limiter = rate_limiter.RateLimiter("events", rate=2, burst=10)

    def get_retry_seconds(now, unit_count):
        monkeypatch.setattr(time, "monotonic", lambda: now)
        try:
            limiter.consume_quota("user", unit_count)
        except HTTPException as error:
            return int(error.headers["Retry-After"])
        return 0

    calls = [(0, 10), (0, 1), (0, 6), (3, 6), (3, 1), (1_000, 10), (1_000, 1)]
    assert [get_retry_seconds(*call) for call in calls] == [0, 1, 3, 0, 1, 0, 1]


def test_rate_limiter_evicts_least_recently_active_user(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RATE_LIMITED_USERS", 3)
    limiter = rate_limiter.RateLimiter("events", rate=0.001, burst=1)
    limiter.consume_quota("idle")
    limiter.consume_quota("flooding")
    for index in range(10):
        limiter.consume_quota(f"user-{index}")
        with pytest.raises(HTTPException):
            limiter.consume_quota("flooding")
    limiter.consume_quota("idle")


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("HTTPS://Shop.Example:443/", "https://shop.example"),
        ("http://localhost:3000", "http://localhost:3000"),
        ("http://[::1]:443", "http://[::1]:443"),
        ("https://bücher.example", "https://xn--bcher-kva.example"),
        ("capacitor://localhost", "capacitor://localhost"),
    ],
)
def test_origin_is_stored_as_browsers_send_it(origin, expected):
    assert Settings(allowed_origins=[origin]).allowed_origins == [expected]


@pytest.mark.parametrize(
    "origin",
    [
        "*",
        "null",
        "shop.example",
        "localhost:3000",
        "https://*.shop.example",
        "https://shop.example/cart",
        "https://shop.example?a",
        "https://user@shop.example",
        "file:///",
    ],
)
def test_invalid_origin_is_refused(origin):
    with pytest.raises(ValidationError, match="is not an origin"):
        Settings(allowed_origins=[origin])
