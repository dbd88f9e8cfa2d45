"""A full retrain, and the check before its model is promoted.

A validation run trains on most of the log, selects the hyperparameters, and scores the held-out
rest to train the ranking model. Then the embeddings and the item-kNN graph are fitted on all data.
A routine retrain keeps the results of an earlier validation run, and does only the second part.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.dataset.dataset import Dataset
from warmfm.errors import InvalidInput
from warmfm.features.metadata import ValidationRecord
from warmfm.features.model_view import ModelView
from warmfm.model.hybrid import Diverged, HybridModel
from warmfm.ranking.fitting import RankingExample, compute_signal_importance, fit_ranking_model
from warmfm.ranking.model import RankingModel, build_default_model
from warmfm.recommender.artifacts import ModelArtifacts
from warmfm.schemas.hyperparameters import Hyperparameters
from warmfm.strategies.registry import fit_strategy_artifacts
from warmfm.training import factorization, splits
from warmfm.training.background import run_in_background
from warmfm.training.coordinate_search import TrialResult
from warmfm.training.incremental import IncrementalLearner
from warmfm.training.progress import Progress
from warmfm.training.sequence_learner import EncoderState, SequenceLearner
from warmfm.training.sequence_selection import clear_encoder_inputs, measure_encoder_gain
from warmfm.training.training_data import (
    TrainingDataBuilder,
    select_all_training_events,
)
from warmfm.training.validation_reuse import ActivePipeline, create_validation_record
from warmfm.training.validation_run import ValidationRun

MIN_POSITIVES_FOR_VALIDATION = 500  # with fewer, a holdout is too small to be informative


class ValidatedPipeline(NamedTuple):
    """A pipeline fitted without the holdout, and its candidate lists for the test users."""

    trial: TrialResult
    ranking_model: RankingModel
    test_examples: list[RankingExample]


PromotionCheck = Callable[[ValidationRun, ValidatedPipeline, Progress], None]


class TrainedModel(NamedTuple):
    """The result of a full retrain. `summary` is stored and returned as the model's metrics."""

    data_builder: TrainingDataBuilder
    model: HybridModel
    artifacts: ModelArtifacts
    summary: dict[str, Any]

    def create_learner(self) -> IncrementalLearner:
        builder = self.data_builder
        return IncrementalLearner(builder.model_view, self.model, builder.sequence_learner)


class _ValidationResult(NamedTuple):
    """What the final fit takes over. `encoder_state` is None if the model gets no encoder."""

    hyperparameters: Hyperparameters
    ranking_model: RankingModel
    calibration: dict[str, Array]
    encoder_state: EncoderState | None
    record: ValidationRecord | None


def require_positives(dataset: Dataset, min_count: int, purpose: str) -> None:
    """Raise `InvalidInput`, naming `purpose`, with fewer than `min_count` training events."""
    if (count := len(select_all_training_events(dataset))) < min_count:
        raise InvalidInput(
            f"{purpose} needs at least {min_count:,} positive interactions, and there are "
            f"{count:,}. "
            "Recommendations and retraining work with any number."
        )


def train_full_model(
    dataset: Dataset,
    requested_hyperparameters: Hyperparameters,
    thread_count: int,
    progress: Progress,
    promotion_check: PromotionCheck | None = None,
) -> TrainedModel:
    """Train the embeddings, the item-kNN graph and the ranking model.

    `promotion_check` is called before the final fit, and may raise to abort.
    """
    if len(select_all_training_events(dataset)) >= MIN_POSITIVES_FOR_VALIDATION:
        validation = _run_validation(
            dataset,
            requested_hyperparameters,
            thread_count,
            progress.create_substage(0, 0.75, ""),
            promotion_check,
        )
    else:
        hyperparameters = requested_hyperparameters.with_defaults()
        validation = _ValidationResult(hyperparameters, build_default_model(), {}, None, None)
    data_builder = TrainingDataBuilder(
        dataset, requested_hyperparameters, splits.has_time_order(dataset)
    )
    return _fit_final_model(
        data_builder, validation, thread_count, progress.create_substage(0.75, 1, "")
    )


def refit_model(
    dataset: Dataset,
    requested_hyperparameters: Hyperparameters,
    active: ActivePipeline,
    thread_count: int,
    progress: Progress,
) -> TrainedModel:
    """As `train_full_model`, with the results of the validation run of `active`."""
    assert active.record
    data_builder = TrainingDataBuilder(
        dataset, requested_hyperparameters, active.record.has_time_order
    )
    encoder_state = None
    if active.record.summary["sequence_encoder"]["status"] == "used":
        # The final fit continues from a validation run's, so the encoder is fitted twice here too.
        learner = SequenceLearner(ModelView(dataset, data_builder.model_view.metadata))
        learner.fit_log(progress.create_substage(0, 0.2, "fitting"))
        encoder_state = learner.export_state() if learner else None
        progress = progress.create_substage(0.2, 1, "")
    validation = _ValidationResult(
        active.hyperparameters,
        active.ranking_model,
        active.calibration,
        encoder_state,
        active.record,
    )
    return _fit_final_model(data_builder, validation, thread_count, progress)


def _fit_final_model(
    data_builder: TrainingDataBuilder,
    validation: _ValidationResult,
    thread_count: int,
    progress: Progress,
) -> TrainedModel:
    hyperparameters, ranking_model, calibration, encoder_state, record = validation
    model_view = data_builder.model_view
    encoder_fit: AbstractContextManager[None] = nullcontext()
    if encoder_state:
        fit_encoder = partial(data_builder.sequence_learner.fit_log, initial=encoder_state)
        encoder_fit = run_in_background(fit_encoder, progress.create_substage(0.7, 1, "fitting"))
        progress = progress.create_substage(0, 0.7, "")
    with encoder_fit:
        model = factorization.fit_model(
            data_builder.training_data,
            hyperparameters,
            thread_count,
            progress.create_substage(0, 0.6, "fitting"),
        )
        graph_progress = progress.create_substage(0.6, 0.8, "finding neighbours")
        artifacts = data_builder.build_artifacts(
            model, hyperparameters, thread_count, graph_progress
        )
        model_view.metadata = model_view.metadata.model_copy(update={"validation": record})
        order_progress = progress.create_substage(0.8, 1, "learning from orders")
        order_progress(0)
        strategy_arrays = fit_strategy_artifacts(model_view)
        order_progress(1)
    summary = record.summary if record else {"sequence_encoder": {"status": "too_little_data"}}
    return TrainedModel(
        data_builder,
        model,
        artifacts._replace(
            ranking_model=ranking_model,
            signal_arrays=artifacts.signal_arrays | calibration | strategy_arrays,
        ),
        summary | {"params": hyperparameters.model_dump(), "likes": data_builder.positives.nnz},
    )


def _run_validation(
    dataset: Dataset,
    requested_hyperparameters: Hyperparameters,
    thread_count: int,
    progress: Progress,
    promotion_check: PromotionCheck | None,
) -> _ValidationResult:
    validation_run = ValidationRun(dataset, thread_count)
    data_builder = validation_run.create_data_builder(requested_hyperparameters)
    fit_encoder = partial(validation_run.fit_sequence_encoder, data_builder.sequence_learner)
    with run_in_background(fit_encoder, progress.create_substage(0.3, 0.4, "choosing settings")):
        trial = validation_run.select_hyperparameters(
            data_builder, progress.create_substage(0, 0.3, "choosing settings")
        )
    scoring_progress = progress.create_substage(0.4, 0.75, "scoring the holdout")
    examples = validation_run.build_ranking_examples(
        data_builder, trial.model, trial.hyperparameters, scoring_progress
    )
    training_examples = [
        example for example in examples if not validation_run.is_test_user[example.user]
    ]
    ranking_progress = progress.create_substage(0.75, 0.8, "learning the blend")
    ranking_model = fit_ranking_model(training_examples, ranking_progress)
    encoder_summary: dict[str, Any] = {
        "status": "too_little_data" if validation_run.split.is_time_ordered else "no_order"
    }
    encoder_state = None
    if data_builder.sequence_learner:
        gain = measure_encoder_gain(ranking_model, training_examples)
        status = "used" if gain.is_significant else "no_gain"
        encoder_summary = {"status": status, "gain": round(gain.mean, 4)}
        if gain.is_significant:
            encoder_state = data_builder.sequence_learner.export_state()
        else:
            clear_encoder_inputs(examples)
            ranking_model = fit_ranking_model(training_examples, lambda _: ranking_progress(1))
    # Such a model would return an empty list for every request.
    if not np.isfinite(ranking_model.weights).all():
        raise Diverged("the ranking model's weights are not finite")
    if promotion_check:
        test_examples = [
            example for example in examples if validation_run.is_test_user[example.user]
        ]
        check_progress = progress.create_substage(0.8, 1, "comparing with the model in service")
        promotion_check(
            validation_run, ValidatedPipeline(trial, ranking_model, test_examples), check_progress
        )
    calibration = validation_run.fit_calibration(ranking_model, examples, data_builder)
    summary = {
        "curve": trial.curve,
        "blend": compute_signal_importance(ranking_model, training_examples),
        "ordered": validation_run.split.is_time_ordered,
        "sequence_encoder": encoder_summary,
    }
    record = create_validation_record(dataset, summary)
    return _ValidationResult(
        trial.hyperparameters, ranking_model, calibration, encoder_state, record
    )
