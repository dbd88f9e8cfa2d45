"""Decides from the holdout's ranking examples whether the sequence encoder is worth serving.

Its score is replaced by the best linear prediction from the other inputs. If the ranking model
then does as well, the encoder is either noise or redundant. This needs no second ranking model.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax
from warmfm_kernels.jit import Array

from warmfm.ranking.fitting import RankingExample
from warmfm.ranking.model import RankingModel, get_input_columns
from warmfm.signals.sequence import SequenceSignal

_MAX_EXAMPLE_COUNT = 6_000
_REGRESSION_STRIDE = 10  # every tenth example fits the linear prediction
_MIN_GAIN = 0.01  # in nats for each positive, so a 1% higher probability
_MIN_STANDARD_ERRORS = 3  # more than usual, because the ranking model was fitted to these examples


class EncoderGain(NamedTuple):
    """The encoder's gain in the log probability of a held-out positive, with its standard error."""

    mean: float
    standard_error: float

    @property
    def is_significant(self) -> bool:
        return self.mean > max(_MIN_GAIN, _MIN_STANDARD_ERRORS * self.standard_error)


def measure_encoder_gain(model: RankingModel, examples: list[RankingExample]) -> EncoderGain:
    examples = [example for example in examples if example.labels.any()]
    if len(examples) < 2:
        return EncoderGain(0, 0)
    examples = examples[:: len(examples) // _MAX_EXAMPLE_COUNT + 1]
    column = get_input_columns()["sequence"]
    sample = np.concatenate(
        [example.inputs - example.inputs.mean(axis=0) for example in examples[::_REGRESSION_STRIDE]]
    )
    scores = sample[:, column].copy()
    sample[:, column] = 0
    coefficients = np.linalg.lstsq(sample, scores)[0]
    gains = []
    for example in examples:
        means = example.inputs.mean(axis=0)
        imputed_inputs = example.inputs.copy()
        imputed_inputs[:, column] = means[column] + (example.inputs - means) @ coefficients
        gains.append(
            _compute_log_probability(model, example, example.inputs)
            - _compute_log_probability(model, example, imputed_inputs)
        )
    return EncoderGain(float(np.mean(gains)), float(np.std(gains) / np.sqrt(len(gains))))


def clear_encoder_inputs(examples: list[RankingExample]) -> None:
    """Set the encoder's inputs to 0 in place, as they are for a model without an encoder."""
    columns = [get_input_columns()[ranking_input.name] for ranking_input in SequenceSignal.inputs]
    for example in examples:
        example.inputs[:, columns] = 0


def _compute_log_probability(model: RankingModel, example: RankingExample, inputs: Array) -> float:
    """Return the mean log probability of the example's positives, given `inputs`."""
    log_probabilities = log_softmax(model.predict(inputs) + example.logit_corrections)
    return float(example.labels @ log_probabilities / example.labels.sum())
