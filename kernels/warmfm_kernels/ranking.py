"""The output layer of the ranking model: from pre-activations to scores."""

import numpy as np

from warmfm_kernels.jit import Array, kernel

# The first units are linear: for all candidates, for cold items and for cold users. The
# remaining units form the hidden ReLU layer.
LINEAR_UNIT_COUNT = 3


@kernel
def clamp_inputs(inputs: Array, bounds: Array, cold_item_column: int) -> Array:
    """Return `inputs`, float32 [items, inputs], clamped to `bounds`.

    `bounds` is float32 [warm or cold item, lower or upper, inputs].
    """
    clamped = np.empty_like(inputs)
    for item in range(len(inputs)):
        group = int(inputs[item, cold_item_column] > 0)
        for column in range(inputs.shape[1]):
            value = max(inputs[item, column], bounds[group, 0, column])
            clamped[item, column] = min(value, bounds[group, 1, column])
    return clamped


@kernel
def compute_ranking_scores(
    inputs: Array,
    preactivations: Array,
    biases: Array,
    output_weights: Array,
    cold_item_column: int,
    cold_user_column: int,
) -> Array:
    """Return the score of each candidate, float32 [candidates].

    Args:
        inputs: float32 [candidates, inputs].
        preactivations: float32 [units, candidates], the inputs times the weights, where units is
            LINEAR_UNIT_COUNT + hidden units. `biases` is added to it in place.
        biases: float32 [units].
        output_weights: float32 [hidden units].
    """
    for unit, bias in enumerate(biases):
        for candidate in range(len(inputs)):
            preactivations[unit, candidate] += bias
    scores: Array = preactivations[0].copy()
    for candidate in range(len(inputs)):
        cold_item_term = preactivations[1, candidate] * inputs[candidate, cold_item_column]
        cold_user_term = preactivations[2, candidate] * inputs[candidate, cold_user_column]
        scores[candidate] += cold_item_term + cold_user_term
    for unit, output_weight in enumerate(output_weights):
        for candidate in range(len(inputs)):
            activation = max(preactivations[LINEAR_UNIT_COUNT + unit, candidate], np.float32(0))
            scores[candidate] += output_weight * activation
    return scores
