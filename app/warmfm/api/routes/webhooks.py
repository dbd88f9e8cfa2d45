"""The webhook for Segment's and RudderStack's calls."""

import json
from typing import Annotated, Any

import structlog
from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import Counter
from pydantic import Field, TypeAdapter

from warmfm import limits
from warmfm.api import auth, serialization
from warmfm.errors import InvalidInput
from warmfm.schemas.webhooks import WebhookResult

router = APIRouter(prefix="/v1", tags=["Interactions"])

_CALL_COUNTER = Counter("warmfm_webhook_calls", "Calls that the webhook received", ["outcome"])
# Created now, so that each series starts at 0 and its first increase is visible.
_CALL_COUNTERS = {name: _CALL_COUNTER.labels(name) for name in ("mapped", "skipped", "invalid")}
# For the OpenAPI document only: `_decode_calls` parses the body.
_BODY_SCHEMA: TypeAdapter[Any] = TypeAdapter(
    dict[str, Any] | Annotated[list[Any], Field(max_length=limits.MAX_BATCH_RECORDS)]
)
_EXAMPLE_CALL = {
    "type": "track",
    "event": "Product Viewed",
    "messageId": "message-1",
    "userId": "u1",
    "properties": {"product_id": "sku/9"},
}

log = structlog.get_logger()


@router.post(
    "/webhooks/segment",
    name="add_segment_calls",
    response_model=WebhookResult,
    openapi_extra=serialization.document_request_body(_BODY_SCHEMA, _EXAMPLE_CALL),
)
async def add_segment_calls(request: Request) -> Response:
    """One Segment or RudderStack call, an array of calls, or `{"batch": [...]}`.

    Calls that mean nothing here are counted and skipped. So are the invalid calls of a batch.
    """
    await auth.authorize_request(request, "ingest")
    auth.parse_query_parameters(request, allowed=())
    calls, is_batch = await serialization.decode_body(request, _decode_calls)
    result: WebhookResult = await request.app.state.webhook_committer.write_batch(calls)
    _CALL_COUNTERS["mapped"].inc(len(calls) - result["skipped"] - result["invalid"])
    _CALL_COUNTERS["skipped"].inc(result["skipped"])
    _CALL_COUNTERS["invalid"].inc(result["invalid"])
    if result["invalid"]:
        log.warning("invalid webhook calls", count=result["invalid"], first=result["errors"][0])
        if not is_batch:  # vendors show a 4xx as a failed delivery, and do not retry it
            raise InvalidInput(result["errors"][0])
    await request.app.state.replica.register_write(result["position"], len(calls))
    return serialization.create_json_response(dict(result))


def _decode_calls(body: bytes) -> tuple[list[object], bool]:
    """Return the calls in `body`, and whether they came as a batch."""
    serialization.check_value_count(body)
    try:
        # Unlike the other parsers, `json` accepts the unpaired surrogate that JavaScript writes
        # for a truncated emoji, which would otherwise cost the whole batch.
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the body is not valid JSON: {error}") from None
    if isinstance(document, dict) and "batch" not in document:
        return [document], False
    calls = document["batch"] if isinstance(document, dict) else document
    if not isinstance(calls, list):
        raise InvalidInput('expected a call, an array of calls, or {"batch": [...]}')
    if len(calls) > limits.MAX_BATCH_RECORDS:
        raise HTTPException(
            413, f"the batch has over {limits.MAX_BATCH_RECORDS:,} calls; send smaller batches"
        )
    return calls, True
