"""The definition of an experiment."""

from typing import Annotated

from pydantic import Field

from warmfm import limits
from warmfm.schemas.experiment_results import Metric
from warmfm.schemas.requests import StrictModel
from warmfm.schemas.responses import Json
from warmfm.schemas.scenarios import ScenarioName

ExperimentName = ScenarioName
VariantName = ScenarioName


class VariantDefinition(StrictModel):
    weight: float = Field(
        1.0,
        ge=limits.MIN_VARIANT_WEIGHT,
        le=limits.MAX_VARIANT_WEIGHT,
        description="Its share of the users, relative to the other weights.",
    )
    options: Json = Field({}, description="Merged into the scenario's, as a request's are.")


class ExperimentDefinition(StrictModel):
    scenario: ScenarioName
    variants: Annotated[
        dict[VariantName, VariantDefinition],
        Field(min_length=2, max_length=limits.MAX_VARIANTS, description="The control first."),
    ]
    metric: Metric | None = Field(
        None,
        description="Decides `outcome`. By default revenue if there is any, else conversion if "
        "there is any, else clicks.",
    )
    minimum_lift: float = Field(
        0.1, ge=0.001, le=10, description="There is enough data once this lift can be detected."
    )


class StopRequest(StrictModel):
    apply: VariantName | None = Field(None, description="Write this variant into the scenario.")
