"""The request for a browser token, and the interactions that a token posts."""

from typing import Annotated, NotRequired, TypedDict

from pydantic import BaseModel, ConfigDict, Field, with_config

from warmfm import limits
from warmfm.schemas.records import Id, Interaction
from warmfm.schemas.scenarios import ScenarioName
from warmfm.schemas.settings import TypeName


class TokenRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    user_id: Id
    scenarios: Annotated[
        list[ScenarioName], Field(min_length=1, max_length=limits.MAX_TOKEN_SCENARIOS)
    ]
    ttl_seconds: int = Field(
        limits.DEFAULT_TOKEN_TTL_SECONDS, ge=1, le=limits.MAX_TOKEN_TTL_SECONDS, strict=True
    )


class PublicQuery(str):
    """Marks a browser token's `query`, which matches only the features in the option `fields`."""


@with_config(ConfigDict(extra="allow"))  # any other field is a 403, not a 422
class BrowserInteraction(TypedDict):
    item_id: Id
    user_id: NotRequired[Id | None]
    type: NotRequired[TypeName | None]
    event_id: NotRequired[Id | None]
    recommendation_id: NotRequired[Id | None]


class AuthorizedInteraction(Interaction):
    """It is dropped if its user was erased after `authorized_at`, in Unix seconds."""

    authorized_at: float
