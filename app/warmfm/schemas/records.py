"""Interactions, items and users as they are written.

They are typed dictionaries, which validate several times faster than models and keep the
difference between an omitted field and a null one.
"""

from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    StrictBool,
    StrictStr,
    ValidationError,
    WithJsonSchema,
    with_config,
)
from pydantic_core import core_schema

from warmfm import limits
from warmfm.errors import InvalidInput
from warmfm.schemas.dense_vectors import reject_dense_vectors
from warmfm.schemas.settings import Entity, TypeName
from warmfm.schemas.timestamps import format_time, parse_past_time, parse_time
from warmfm.schemas.validators import (
    check_attributes,
    check_features,
    check_text,
)
from warmfm.schemas.vectors import check_vectors


def apply_merge_patch(target: Any, patch: Any) -> Any:
    """Apply a JSON merge patch (RFC 7386) without mutating either argument."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = apply_merge_patch(merged.get(key), value)
        else:
            merged[key] = value
    return merged


def normalize_record(entity: Entity, payload: dict[str, Any]) -> dict[str, Any]:
    """Return an item or user with every key, as it is stored and returned."""
    record = {
        "id": payload["id"],
        "title": payload.get("title"),
        "description": payload.get("description"),
        "features": apply_merge_patch(None, payload.get("features") or {}),
        "attributes": payload.get("attributes") or {},
    }
    if entity == "user":
        del record["title"]
        return record
    record["available"] = payload.get("available") is not False
    record["published_at"] = payload.get("published_at")
    record["expires_at"] = payload.get("expires_at")
    return record


def format_validation_error(error: ValidationError) -> str:
    """Describe the first error, with its record index (from 0) and field, but not the input."""
    first_error = error.errors(include_url=False, include_input=False)[0]
    location = list(first_error["loc"])
    record = f"record {location.pop(0)}" if location and isinstance(location[0], int) else ""
    field = ".".join(str(segment)[: limits.MAX_NAME_CHARACTERS] for segment in location)
    is_unknown = first_error["type"] == "extra_forbidden"
    message = "unknown field" if is_unknown else first_error["msg"].removeprefix("Value error, ")
    return ": ".join(filter(None, (record, field, message)))


def validate_model[Model: BaseModel](model_type: type[Model], values: object) -> Model:
    """Return `values` as a `model_type`, or raise InvalidInput that names the first error."""
    try:
        return model_type.model_validate(values)
    except ValidationError as error:
        raise InvalidInput(format_validation_error(error)) from None


def _build_id_schema(*_: object) -> core_schema.CoreSchema:
    string_schema = core_schema.str_schema(
        strict=True, min_length=1, max_length=limits.MAX_ID_CHARACTERS, pattern=r"^[^\x00]*$"
    )
    integer_schema = core_schema.no_info_after_validator_function(
        str, core_schema.int_schema(strict=True)
    )
    return core_schema.union_schema(
        [string_schema, core_schema.chain_schema([integer_schema, string_schema])],
        mode="left_to_right",
        custom_error_type="id",
        custom_error_message=(
            f"expected an integer, or a string of 1 to {limits.MAX_ID_CHARACTERS} "
            "non-NUL characters"
        ),
        serialization=core_schema.simple_ser_schema("str"),
    )


def _validate_features(features: object) -> dict[str, Any]:
    # First, because a vector can also exceed the limits on weights and on the number of values.
    reject_dense_vectors(features)
    return check_features(features)


_ID_JSON_SCHEMA = {"type": "string", "minLength": 1, "maxLength": limits.MAX_ID_CHARACTERS}
_TIME_JSON_SCHEMA = WithJsonSchema(
    {"anyOf": [{"type": "string", "format": "date-time"}, {"type": "number"}]}
)
_OBJECT_JSON_SCHEMA = WithJsonSchema({"type": "object", "additionalProperties": True})

Id = Annotated[
    str,
    GetPydanticSchema(_build_id_schema),
    WithJsonSchema({"anyOf": [_ID_JSON_SCHEMA, {"type": "integer"}]}),
]
Timestamp = Annotated[float, PlainValidator(parse_time), _TIME_JSON_SCHEMA]  # Unix seconds
_PastTimestamp = Annotated[float, PlainValidator(parse_past_time), _TIME_JSON_SCHEMA]
_TimeText = Annotated[
    str, PlainValidator(lambda value: format_time(parse_time(value))), _TIME_JSON_SCHEMA
]
_Text = Annotated[StrictStr, AfterValidator(check_text)]
_Number = Annotated[
    float, Field(strict=True, allow_inf_nan=False, ge=-limits.MAX_FLOAT, le=limits.MAX_FLOAT)
]
_Quantity = Annotated[float, Field(strict=True, allow_inf_nan=False, gt=0, le=limits.MAX_QUANTITY)]
_FeaturesWithNulls = Annotated[
    dict[str, Any], PlainValidator(_validate_features), _OBJECT_JSON_SCHEMA
]
Features = Annotated[_FeaturesWithNulls, AfterValidator(lambda value: apply_merge_patch({}, value))]
Attributes = Annotated[dict[str, Any], PlainValidator(check_attributes), _OBJECT_JSON_SCHEMA]

_VECTOR_JSON_SCHEMA = {
    "type": ["array", "null"],
    "items": {"type": "number"},
    "minItems": 1,
    "maxItems": limits.MAX_VECTOR_LENGTH,
}
_Vectors = Annotated[
    dict[str, Any],
    PlainValidator(check_vectors),
    WithJsonSchema(
        {
            "type": "object",
            "description": "Embeddings by name. The first write of a name fixes its length.",
            "additionalProperties": _VECTOR_JSON_SCHEMA,
            "maxProperties": limits.MAX_VECTOR_NAMES,
        }
    ),
]

_forbid_extra_fields = with_config(ConfigDict(extra="forbid"))


@_forbid_extra_fields
class Interaction(TypedDict):
    """Something a user did with an item. `type` is `view` and `timestamp` is now by default.

    A purchase's revenue is `value` times `quantity`, which is 1 by default. `recommendation_id`
    is that of the list that led to the interaction.
    """

    user_id: Id
    item_id: Id
    type: NotRequired[TypeName | None]
    timestamp: NotRequired[_PastTimestamp | None]
    event_id: NotRequired[Id | None]
    value: NotRequired[_Number | None]
    quantity: NotRequired[_Quantity | None]
    recommendation_id: NotRequired[Id | None]
    attributes: NotRequired[Attributes | None]


@_forbid_extra_fields
class UserPatch(TypedDict, total=False):
    """A JSON merge patch of a user: null removes."""

    description: _Text | None
    features: _FeaturesWithNulls | None
    attributes: Attributes | None


@_forbid_extra_fields
class ItemPatch(UserPatch, total=False):
    """A JSON merge patch of an item: null removes, but `available` keeps its stored value."""

    title: _Text | None
    available: StrictBool | None
    published_at: _TimeText | None
    expires_at: _TimeText | None
    vectors: _Vectors | None


@_forbid_extra_fields
class User(UserPatch):
    """Someone to recommend to."""

    id: Id


@_forbid_extra_fields
class Item(ItemPatch):
    """Something to recommend. An omitted `available` keeps its stored value."""

    id: Id


@_forbid_extra_fields
class UserMerge(TypedDict):
    """A visitor has signed in."""

    from_id: Id
    into_id: Id
