"""Requests for trainer jobs: retrain, purge and evaluate."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    field_serializer,
    model_validator,
)

from warmfm.schemas.hyperparameters import Hyperparameters
from warmfm.schemas.records import Timestamp, validate_model
from warmfm.schemas.settings import TypeName
from warmfm.schemas.timestamps import format_time

SplitName = Literal["random", "cold-item", "cold-user", "time", "replay", "next-item", "next-order"]
SPLIT_NAMES: tuple[SplitName, ...] = get_args(SplitName)
PURGE_WINDOWS = (("received_from", "received_to"), ("timestamp_from", "timestamp_to"))


class RetrainRequest(BaseModel):
    """A full fit. It is promoted unless it is worse than the model in service."""

    model_config = ConfigDict(extra="forbid")

    params: Hyperparameters | None = None
    tune: StrictBool = Field(default=False, description="Search for better `params` first")
    tune_seconds: Annotated[float, Field(ge=1, le=86_400)] | None = None
    force: StrictBool = Field(default=False, description="Promote it even if it is worse")


class PurgeRequest(BaseModel):
    """Deletes interactions by time of arrival, by their own timestamp or by both, then retrains."""

    model_config = ConfigDict(extra="forbid")

    received_from: Timestamp | None = None
    received_to: Timestamp | None = Field(default=None, description="Exclusive")
    timestamp_from: Timestamp | None = None
    timestamp_to: Timestamp | None = Field(default=None, description="Exclusive")
    type: TypeName | None = None
    dry_run: StrictBool = Field(default=False, description="Only count them")
    force: StrictBool = Field(
        default=False, description="Allow deleting over a fifth of the stored interactions"
    )

    @model_validator(mode="after")
    def _validate_windows(self) -> Self:
        for start_name, end_name in PURGE_WINDOWS:
            start, end = getattr(self, start_name), getattr(self, end_name)
            if start is None and end is not None:
                raise ValueError(f"{start_name}: required with {end_name}")
            if start is not None and end is None:
                raise ValueError(f"{end_name}: required with {start_name}")
            if start is not None and end < start:
                raise ValueError(f"{end_name}: must not be earlier than {start_name}")
        if self.received_from is None and self.timestamp_from is None:
            raise ValueError(
                "a purge requires received_from and received_to, or timestamp_from and timestamp_to"
            )
        return self

    @field_serializer(*PURGE_WINDOWS[0], *PURGE_WINDOWS[1], when_used="unless-none")
    def _serialize_time(self, seconds: float) -> str:
        return format_time(seconds)


class EvaluationRequest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    splits: Annotated[list[SplitName], Field(min_length=1, max_length=10)] | None = Field(
        None, description="By default, all that the data allows."
    )
    k: int = Field(10, ge=1, le=100, description="The length of the lists.")
    include_seen: bool = Field(False, description="Count repeats, and let lists hold seen items.")


def validate_options(schema: type[BaseModel], options: dict[str, Any]) -> dict[str, Any]:
    """Return the job request for command-line or form `options`, where None means unset."""
    values = {name: value for name, value in options.items() if value is not None}
    return dump_set_fields(validate_model(schema, values))


def dump_set_fields(request: BaseModel) -> dict[str, Any]:
    """Omit defaults, so that the trainer can tell requested values from unset ones."""
    return request.model_dump(mode="json", exclude_unset=True)
