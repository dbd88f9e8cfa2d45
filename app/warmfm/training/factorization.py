"""Fitting the embedding model from hyperparameters: from scratch, and incrementally."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.features.encoder import EntityFeatures
from warmfm.model.hybrid import HybridModel
from warmfm.model.input_validation import Matrix
from warmfm.schemas.hyperparameters import Hyperparameters

ProgressCallback = Callable[[float], None]

_SHARED_PENALTY = 0.2
_MAX_ACCUMULATOR = 1000.0  # keeps Adagrad's step size above zero, so learning never stops
_AVERAGING_RATE = 3  # epoch t enters the average with the weight 3 / (t + 2)
_MIN_POSITIVES_PER_THREAD = 20_000  # with fewer, a thread costs more than it saves
# The hyperparameters that training applies itself. All others are arguments of `HybridModel`.
_NON_MODEL_HYPERPARAMETERS = {
    "epochs",
    "feature_weight",
    "user_feature_weight",
    "min_feature_count",
}


class TrainingData(NamedTuple):
    """The matrices that the embedding model is trained on.

    Attributes:
        positives: float32 COO [users, items], one positive weight for each pair.
        known_positives: CSR [users, items], pairs that are never sampled as negatives.
        popularity: float32 [items]. An item with 0 is never sampled as a negative.
        users: the users' features.
        items: the items' features.
        sampling_weights: float32 [items] from `compute_sampling_weights`, if the items are a sample
            of the catalog. An item with 0 is never sampled as a negative.
    """

    positives: Matrix
    known_positives: Matrix
    popularity: Array
    users: EntityFeatures
    items: EntityFeatures
    sampling_weights: Array | None = None


def create_model(hyperparameters: Hyperparameters, seed: int) -> HybridModel:
    """Return an untrained model. A hyperparameter that nothing consumes raises TypeError."""
    model_options = hyperparameters.with_defaults().model_dump(exclude=_NON_MODEL_HYPERPARAMETERS)
    model_options["random_state"] = seed
    return HybridModel(
        **model_options,
        negatives=model_options["max_sampled"],
        shared_penalty=_SHARED_PENALTY,
        max_accumulator=_MAX_ACCUMULATOR,
    )


class AveragedTrainingRun:
    """A training run from scratch, one epoch at a time.

    `model` is a moving average of the weights after each epoch, which cancels much of their noise.
    """

    def __init__(
        self, training_data: TrainingData, hyperparameters: Hyperparameters, thread_count: int
    ) -> None:
        self._fit_arguments = _build_fit_arguments(training_data, hyperparameters)
        useful_thread_count = training_data.positives.nnz // _MIN_POSITIVES_PER_THREAD + 1
        self._thread_count = min(thread_count, useful_thread_count)
        self._current_model = create_model(hyperparameters, hyperparameters.random_state)
        self._current_model.users.grow(training_data.users.content.shape[1])
        self._current_model.items.grow(training_data.items.content.shape[1])
        self.model = deepcopy(self._current_model)
        self.completed_epochs = 0

    def run_epoch(self) -> None:
        self._current_model.fit_partial(**self._fit_arguments, num_threads=self._thread_count)
        self.completed_epochs += 1
        decay = np.float32(1 - _AVERAGING_RATE / (self.completed_epochs + _AVERAGING_RATE - 1))
        for table_name in ("users", "items"):
            average = getattr(self.model, table_name).array
            current = getattr(self._current_model, table_name).array
            average -= current
            average *= decay
            average += current


def fit_model(
    training_data: TrainingData,
    hyperparameters: Hyperparameters,
    thread_count: int,
    progress: ProgressCallback,
) -> HybridModel:
    hyperparameters = hyperparameters.with_defaults()
    run = AveragedTrainingRun(training_data, hyperparameters, thread_count)
    epochs = hyperparameters.epochs or 0
    while run.completed_epochs < epochs:
        run.run_epoch()
        progress(run.completed_epochs / epochs)
    return run.model


def update_model(
    model: HybridModel,
    training_data: TrainingData,
    hyperparameters: Hyperparameters,
    seed: int,
    epochs: int,
) -> None:
    """Continue training on a few users' positives, with a sample of the catalog as negatives."""
    arguments = _build_fit_arguments(training_data, hyperparameters.with_defaults())
    model.fit_partial(**arguments, epochs=epochs, seed=seed)


def compute_sampling_weights(
    uniform_samples: Array,
    popularity_samples: Array,
    popularity: Array,
    trained_item_count: int,
    total_weight: float,
) -> Array:
    """Return how many catalog items each item of a mini-batch represents as a negative.

    Args:
        uniform_samples: the batch's columns that were sampled uniformly, with repeats.
        popularity_samples: those that were sampled by popularity, with repeats.
        popularity: float32 [batch items].
        trained_item_count: the number of catalog items that could be sampled.
        total_weight: the sum of popularity over the catalog.
    """
    samples = np.concatenate([uniform_samples, popularity_samples])
    sample_counts = np.bincount(samples, minlength=len(popularity))
    expected_uniform_count = len(uniform_samples) / max(trained_item_count, 1)
    expected_popularity_counts = len(popularity_samples) * popularity / max(total_weight, 1)
    expected_counts = expected_uniform_count + expected_popularity_counts
    return np.asarray(sample_counts / np.maximum(expected_counts, 1e-12), np.float32)


def _build_fit_arguments(
    training_data: TrainingData, hyperparameters: Hyperparameters
) -> dict[str, Any]:
    arguments = {
        "interactions": training_data.positives,
        "sample_weight": training_data.positives,
        "user_features": training_data.users.build_matrix(hyperparameters.user_feature_weight),
        "item_features": training_data.items.build_matrix(hyperparameters.feature_weight),
        "shield": training_data.known_positives,
        "drawable": training_data.popularity > 0,
    }
    if training_data.sampling_weights is not None:
        is_sampled = training_data.sampling_weights > 0
        arguments["drawable"] &= is_sampled
        arguments["stands_for"] = np.where(is_sampled, training_data.sampling_weights, 1)
    return arguments
