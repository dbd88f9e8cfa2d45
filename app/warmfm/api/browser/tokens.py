"""Signs and verifies browser tokens. Nothing is stored, so neither needs the database.

A token is `wft_KEY_ID.CLAIMS.SIGNATURE`. Its claims are signed but not encrypted. The signature is
Ed25519, so what a replica or a backup holds to verify a token cannot sign one.
"""

import re
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from functools import lru_cache
from typing import NamedTuple

import orjson
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from fastapi import HTTPException

from warmfm.api.auth import ApiKeyCache, compute_key_id

TOKEN_PREFIX = "wft_"
TOKEN_CLAIMS_KEY = "warmfm.token"  # set in the ASGI scope by `AdmissionMiddleware`

# The last character of a signature has 4 spare bits. They must be 0, so a token has one spelling.
_TOKEN_PATTERN = re.compile(rf"{TOKEN_PREFIX}([0-9a-f]+)\.([\w-]+)\.([\w-]{{85}}[AQgw])", re.ASCII)
_VERIFIED_TOKEN_CACHE_SIZE = 4096  # a verification costs about a tenth of a list


class TokenClaims(NamedTuple):
    user_id: str
    scenarios: list[str]
    issued_at: float  # Unix seconds
    expires_at: float


def sign_token(signing_key: Ed25519PrivateKey, claims: TokenClaims) -> str:
    key_id = compute_key_id(signing_key.public_key().public_bytes_raw())
    payload = _encode_base64(orjson.dumps(tuple(claims)))
    return f"{TOKEN_PREFIX}{key_id}.{payload}.{_encode_base64(signing_key.sign(payload.encode()))}"


async def verify_token(key_cache: ApiKeyCache, token: str) -> TokenClaims:
    """Return the claims of `token`, or raise a 401."""
    if not (match := _TOKEN_PATTERN.fullmatch(token)):
        raise HTTPException(401, "the browser token is malformed")
    key_id, payload, signature = match.groups()
    if not (public_key := await key_cache.find_public_key(key_id)):
        raise HTTPException(401, "the key that created the browser token is revoked or unknown")
    claims = _verify_claims(public_key, payload, signature)
    if claims.expires_at <= time.time():
        raise HTTPException(401, "the browser token has expired")
    return claims


@lru_cache(_VERIFIED_TOKEN_CACHE_SIZE)
def _verify_claims(public_key: bytes, payload: str, signature: str) -> TokenClaims:
    verifier = Ed25519PublicKey.from_public_bytes(public_key)
    try:
        verifier.verify(_decode_base64(signature), payload.encode())
    except InvalidSignature:
        raise HTTPException(401, "the signature of the browser token is invalid") from None
    return TokenClaims(*orjson.loads(_decode_base64(payload)))


def _encode_base64(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


def _decode_base64(text: str) -> bytes:
    return urlsafe_b64decode(text + "=" * (-len(text) % 4))
