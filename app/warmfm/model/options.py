"""The hyperparameters of `HybridModel`, and their validation."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

LOSSES = ("logistic", "bpr", "warp", "warp-kos", "softmax")


@dataclass(eq=False)
class HybridModelOptions:
    """`docs/lightfm.md` describes each. All but `no_components` may change between calls."""

    no_components: int = 64
    k: int = 5
    n: int = 10
    loss: str = "warp"
    learning_rate: float = 0.05
    item_alpha: float = 0.0
    user_alpha: float = 0.0
    max_sampled: int = 10
    margin: float = 1.0
    negatives: int = 0
    shared_penalty: float = 1.0
    max_accumulator: float | None = None
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    # LightFM's optimizer arguments. As there, Adagrad does not use `rho` and `epsilon`.
    learning_schedule: str = "adagrad"
    rho: float = 0.95
    epsilon: float = 1e-6

    def check(self) -> None:
        if self.learning_schedule != "adagrad":
            raise ValueError(f"learning_schedule must be 'adagrad', not {self.learning_schedule!r}")
        if self.loss not in LOSSES:
            raise ValueError(f"loss must be one of {', '.join(LOSSES)}, not {self.loss!r}")
        check_integer("no_components", self.no_components, 1, 1024)
        check_integer("negatives", self.negatives, 0, 10_000)
        for name in ("k", "n", "max_sampled"):
            check_integer(name, getattr(self, name), 1, 10_000)
        for name in ("learning_rate", "item_alpha", "user_alpha", "margin", "shared_penalty"):
            _check_real(name, getattr(self, name), 0)
        if not isinstance(self.random_state, np.random.RandomState | np.random.Generator | None):
            check_integer("random_state", self.random_state, 0)
        if self.max_accumulator is not None:
            _check_real("max_accumulator", self.max_accumulator, 1)


def check_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> None:
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")


def _check_real(name: str, value: object, minimum: float) -> None:
    if not isinstance(value, Real) or not minimum <= float(value) <= 1e38:
        raise ValueError(f"{name} must be a number from {minimum} to 1e38, not {value!r}")
