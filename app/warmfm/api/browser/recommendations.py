"""Limits a browser token's recommendation request, and its response, to what a page may know."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import HTTPException

from warmfm import limits
from warmfm.api.browser.tokens import TokenClaims
from warmfm.errors import InvalidInput
from warmfm.schemas.requests import RecommendationRequest
from warmfm.schemas.scenarios import StoredOptions
from warmfm.schemas.tokens import PublicQuery

# An allowlist, so that an option that is added later is refused.
ALLOWED_FIELDS = ("scenario", "user_id", "item_ids", "query", "n", "exclude", "cursor", "after")
_FIELDS_WITH_PUBLIC_ERRORS = ("query", "cursor", "after")


def authorize_request(claims: TokenClaims, request: RecommendationRequest) -> None:
    """Raise a 403 unless `claims` allow `request`, and set its `user_id`."""
    for name in sorted(request.model_fields_set.difference(ALLOWED_FIELDS)):
        if getattr(request, name) is not None:
            raise HTTPException(
                403, f"{name}: a browser token may send only {', '.join(ALLOWED_FIELDS)}"
            )
    if request.scenario not in claims.scenarios:
        raise HTTPException(
            403, f"scenario: this browser token must name one of {', '.join(claims.scenarios)}"
        )
    if request.user_id not in (None, claims.user_id):
        raise HTTPException(403, "user_id: this browser token belongs to another user")
    if request.n > limits.MAX_TOKEN_RESULT_COUNT:
        raise InvalidInput(f"n: at most {limits.MAX_TOKEN_RESULT_COUNT} with a browser token")
    request.user_id = claims.user_id


def restrict_options(stored_options: StoredOptions, merged_request: RecommendationRequest) -> None:
    """Turn off what shows more than the stored `fields`, and keep the stored `exclude`."""
    merged_request.explain = False
    if not merged_request.fields:
        merged_request.details = False
    if merged_request.query:
        merged_request.query = PublicQuery(merged_request.query)
    stored_exclude = stored_options.get("exclude")
    if stored_exclude and merged_request.exclude is not stored_exclude:
        merged_request.exclude = [*stored_exclude, *(merged_request.exclude or ())]


def redact_scores(entries: list[dict[str, Any]]) -> None:
    """A score can reveal a private boost, or an item's revenue under the strategy `popular`."""
    for rank, entry in enumerate(entries, 1):
        entry["score"] = round(1 / rank, 6)


@contextmanager
def redact_errors(scenario: str | None) -> Iterator[None]:
    """An error about a stored option can quote a private field or value."""
    try:
        yield
    except InvalidInput as error:
        if str(error).partition(":")[0] in _FIELDS_WITH_PUBLIC_ERRORS:
            raise
        raise InvalidInput(
            f"scenario: the options of {scenario!r} are invalid for this request, as when they "
            "need item_ids and it has none. The same request with a key returns the cause."
        ) from None
