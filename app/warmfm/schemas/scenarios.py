"""Scenarios: stored options of a recommendation request, and how layers of options are merged."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warmfm import limits
from warmfm.errors import InvalidInput
from warmfm.schemas.records import format_validation_error
from warmfm.schemas.requests import (
    STRATEGY_BY_OPTION,
    Boost,
    RecommendationRequest,
    expand_distinct,
)
from warmfm.schemas.responses import Json

ScenarioName = Annotated[
    str,
    Field(max_length=limits.MAX_SCENARIO_NAME_CHARACTERS, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"),
]
VersionNumber = Annotated[int, Field(ge=0, lt=2**31)]
StoredOptions = dict[str, Any]  # validated values, by field of `RecommendationRequest`

REQUEST_ONLY_FIELDS = ("scenario", "user_id", "history", "features", "cursor", "after")
EXPECTED_VERSION_DESCRIPTION = (
    "Fail with 409 unless this is the current version. 0 means that the scenario must not exist."
)


class ScenarioWrite(BaseModel):
    model_config = ConfigDict(extra="forbid")

    options: Json = Field(
        description=f"Any fields of `Recommend` except {', '.join(REQUEST_ONLY_FIELDS)}."
    )
    expected_version: VersionNumber | None = Field(None, description=EXPECTED_VERSION_DESCRIPTION)


class StoredValue:
    """Marks an option that was checked when it was stored.

    A field or an interaction type that it names may since have been removed or changed. That is
    no error in a stored option.
    """


class StoredDict(StoredValue, dict[str, Any]):
    pass


class StoredList(StoredValue, list[str]):
    pass


class FilterConjunction(dict[str, Any]):
    """`{"$and": [...]}` of the filters of two layers. The nesting adds no depth to either."""


def parse_options(document: Json) -> RecommendationRequest:
    """Return a request with only the options in `document` set, or raise InvalidInput."""
    for name in REQUEST_ONLY_FIELDS:
        if name in document:
            raise InvalidInput(f"{name}: this field belongs in each request, and cannot be stored")
    try:
        encoded = orjson.dumps(document)
        json.dumps(document, allow_nan=False)  # orjson writes NaN as null, which a filter accepts
    except (orjson.JSONEncodeError, ValueError) as error:
        raise InvalidInput(f"options: {error}") from None
    if len(encoded) > limits.MAX_SCENARIO_BYTES:
        raise InvalidInput(f"options: more than {limits.MAX_SCENARIO_BYTES:,} bytes of JSON")
    try:
        return RecommendationRequest.model_validate_json(encoded)
    except ValidationError as error:
        raise InvalidInput(format_validation_error(error)) from None


def compile_options(document: Json) -> StoredOptions:
    """Validate `document` once, for any number of calls of `apply_options`."""
    request = parse_options(document)
    options = {name: getattr(request, name) for name in document}
    if request.boost:
        options["boost"] = [
            Boost.model_construct(filter=StoredDict(boost.filter), factor=boost.factor)
            for boost in request.boost
        ]
    if request.distinct:
        options["distinct"] = expand_distinct(request.distinct)
    for name in "filter", "distinct", "fields", "include_seen":
        if isinstance(value := options.get(name), dict):
            options[name] = StoredDict(value)
        elif isinstance(value, list):
            options[name] = StoredList(value)
    return options


def merge_options(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of two layers, which are both JSON documents or both `StoredOptions`.

    `upper` wins, except that filters are joined by AND and boosts add up. Its None removes an
    option, and its `strategy` removes the options that only other strategies take.
    """
    merged = dict(lower)
    if "strategy" in upper:
        for name, strategy in STRATEGY_BY_OPTION.items():
            if strategy != upper["strategy"]:
                merged.pop(name, None)
    for name, value in upper.items():
        if value is None:
            merged.pop(name, None)
        elif name == "filter" and lower.get(name):
            merged[name] = FilterConjunction({"$and": [lower[name], value]})
        elif name == "boost" and lower.get(name):
            merged[name] = [*value, *lower[name]]  # an error message has the index within `upper`
        else:
            merged[name] = value
    return merged


def apply_options(options: StoredOptions, request: RecommendationRequest) -> RecommendationRequest:
    """Return a copy of `request`, merged as the layer above `options`.

    A null in `request` counts as unset, so that no request can remove a stored filter. Its options
    for another strategy than the stored one are ignored, so that a variant can have any strategy.
    """
    own_options = {
        name: value
        for name in request.model_fields_set
        if (value := getattr(request, name)) is not None
    }
    merged = merge_options(options, own_options)
    if "strategy" in options and "strategy" not in own_options:
        merged |= {
            name: None
            for name, strategy in STRATEGY_BY_OPTION.items()
            if strategy != options["strategy"] and name in own_options
        }
    return request.model_copy(update=merged)
