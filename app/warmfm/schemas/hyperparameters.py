"""The hybrid model's hyperparameters. This module imports no Numba, so the API can use it."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

Loss = Literal["softmax", "warp", "warp-kos", "bpr", "logistic"]
Penalty = Annotated[float, Field(ge=0, le=100)]
FeatureWeight = Annotated[float, Field(ge=0, le=100)]


class Hyperparameters(BaseModel):
    """How to train the hybrid model. None leaves a value to be chosen from the data."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    loss: Loss = "softmax"
    no_components: Annotated[int, Field(ge=1, le=512)] = 64
    learning_rate: Annotated[float, Field(gt=0, le=1e6)] | None = None
    epochs: Annotated[int, Field(ge=1, le=1000)] | None = None
    item_alpha: Penalty | None = None
    user_alpha: Penalty | None = None
    max_sampled: Annotated[int, Field(ge=1, le=1000)] | None = None
    margin: Annotated[float, Field(ge=0, le=100)] = 1.0
    k: Annotated[int, Field(ge=1, le=100)] = 5
    n: Annotated[int, Field(ge=1, le=100)] = 10
    feature_weight: FeatureWeight | None = None
    user_feature_weight: FeatureWeight | None = None
    min_feature_count: Annotated[int, Field(ge=1, le=1_000_000)] = 2
    random_state: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def with_defaults(self) -> Self:
        """Return a copy in which each None is replaced by its default for the loss."""
        defaults = _DEFAULTS | _LOSS_DEFAULTS[self.loss]
        return self.model_copy(update=defaults | self.model_dump(exclude_none=True))


_DEFAULTS: dict[str, float] = {"epochs": 12, "feature_weight": 1.0, "user_feature_weight": 1.0}
_PAIRWISE_DEFAULTS = {
    "learning_rate": 0.05,
    "item_alpha": 0.01,
    "user_alpha": 0.01,
    "max_sampled": 30,
}
_LOSS_DEFAULTS: dict[Loss, dict[str, float]] = {
    "softmax": {"learning_rate": 0.25, "item_alpha": 0.1, "user_alpha": 0.6, "max_sampled": 128},
    "warp": _PAIRWISE_DEFAULTS,
    "warp-kos": _PAIRWISE_DEFAULTS,
    "bpr": _PAIRWISE_DEFAULTS | {"learning_rate": 0.2},
    "logistic": _PAIRWISE_DEFAULTS | {"learning_rate": 0.2, "max_sampled": 3},
}
