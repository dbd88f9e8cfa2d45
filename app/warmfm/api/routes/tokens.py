"""Creating browser tokens."""

import time

from fastapi import APIRouter, Depends, Request
from pydantic import TypeAdapter

from warmfm.api import auth, serialization
from warmfm.api.browser.tokens import TokenClaims, sign_token
from warmfm.errors import InvalidInput
from warmfm.files.column_names import GUEST_NAMES
from warmfm.schemas import responses
from warmfm.schemas.timestamps import format_time
from warmfm.schemas.tokens import TokenRequest

router = APIRouter(prefix="/v1", tags=["Browser tokens"])
_REQUEST_ADAPTER = TypeAdapter(TokenRequest)
_EXAMPLE_REQUEST = {"user_id": "u1", "scenarios": ["home"], "ttl_seconds": 3600}


@router.post(
    "/tokens",
    name="create_token",
    dependencies=[Depends(auth.require_scope("write"))],
    openapi_extra=serialization.document_request_body(_REQUEST_ADAPTER, _EXAMPLE_REQUEST),
)
async def create_token(request: Request) -> responses.Token:
    """A bearer token for a page. It requests only these scenarios, for this user, and posts only
    this user's views, clicks and carts. Revoking the key that created it ends it.
    """
    options = await serialization.parse_body(request, _REQUEST_ADAPTER)
    if options.user_id.strip().lower() in GUEST_NAMES:
        raise InvalidInput(
            f"user_id: {options.user_id!r} is a placeholder, under which all visitors would share "
            "one history and one rate limit. Give each visitor a random id."
        )
    scenarios = list(dict.fromkeys(options.scenarios))
    for name in scenarios:
        await request.app.state.scenario_cache.get_scenario(name)  # raises NotFound
    now = round(time.time(), 3)
    claims = TokenClaims(options.user_id, scenarios, now, now + options.ttl_seconds)
    key = auth.parse_bearer_credential(request.headers["authorization"])
    token = sign_token(await request.app.state.key_cache.get_signing_key(key), claims)
    return {"token": token, "expires_at": format_time(claims.expires_at)}
