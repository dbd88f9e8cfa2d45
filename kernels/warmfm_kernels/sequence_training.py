"""The parts of a sequence encoder's training step that are not matrix products.

A batch is a concatenation of windows, each a run of one user's events. Events with one timestamp
form a step. Before each step of targets there is one query, which predicts all of its items.
The parameter rows that a batch reads are gathered into slots.
"""

from typing import NamedTuple

import numpy as np

from warmfm_kernels.arithmetic import dot
from warmfm_kernels.jit import Array, inline, kernel
from warmfm_kernels.sequence_encoder import AVERAGE_COUNT, COMPONENT_COUNT, DECAYS
from warmfm_kernels.softmax import MASKED_LOGIT, exponentiate_logits

STARTS_WINDOW = 1
STARTS_STEP = 2
IS_TARGET = 4
STARTS_QUERY = STARTS_STEP | IS_TARGET


class BatchEvents(NamedTuple):
    """The events of a batch, oldest first within each window.

    Attributes:
        slots: int64 [events].
        flags: uint8 [events], of STARTS_WINDOW, STARTS_STEP and IS_TARGET.
        mask_indices: int64 [events], rows of `dropout_masks`.
        dropout_masks: float32 [masks, COMPONENT_COUNT], factors for an event's input vector.
    """

    slots: Array
    flags: Array
    mask_indices: Array
    dropout_masks: Array


@kernel(allocates=False)
def compute_averages(
    events: BatchEvents, inputs: Array, sums: Array, weights: Array, averages: Array, scales: Array
) -> None:
    """Write each query's moving averages of `inputs`, float32 [slots, COMPONENT_COUNT].

    Args:
        sums, weights: float32 scratch, [AVERAGE_COUNT, COMPONENT_COUNT] and [AVERAGE_COUNT].
        averages: float32 [queries, AVERAGE_COUNT, COMPONENT_COUNT], written.
        scales: float32 [queries, AVERAGE_COUNT], written: 1 / sqrt(each average's total weight).
    """
    query = 0
    for event in range(len(events.slots)):
        flags = events.flags[event]
        vector = inputs[events.slots[event]]
        mask = events.dropout_masks[events.mask_indices[event]]
        starts_query = flags & STARTS_QUERY == STARTS_QUERY
        for average in range(AVERAGE_COUNT):
            if starts_query:
                scale = scales[query, average] = np.float32(1) / np.sqrt(weights[average])
                for column in range(len(vector)):
                    averages[query, average, column] = sums[average, column] * scale
            decay = _get_decay(flags, average)
            weights[average] = weights[average] * decay + np.float32(1)
            for column in range(len(vector)):
                value = vector[column] * mask[column]
                sums[average, column] = sums[average, column] * decay + value
        query += starts_query


@kernel(allocates=False)
def backpropagate_averages(
    events: BatchEvents,
    average_gradients: Array,
    scales: Array,
    sums: Array,
    input_gradients: Array,
) -> None:
    """Add to `input_gradients` the gradient through `compute_averages`. `sums` starts as zeros."""
    query = len(scales)
    for event in range(len(events.slots) - 1, -1, -1):
        flags = events.flags[event]
        gradient = input_gradients[events.slots[event]]
        mask = events.dropout_masks[events.mask_indices[event]]
        starts_query = flags & STARTS_QUERY == STARTS_QUERY
        query -= starts_query
        for average in range(AVERAGE_COUNT):
            decay = _get_decay(flags, average)
            for column in range(len(gradient)):
                gradient[column] += sums[average, column] * mask[column]
                sums[average, column] *= decay
            if starts_query:
                scale = scales[query, average]
                for column in range(len(gradient)):
                    sums[average, column] += average_gradients[query, average, column] * scale


@inline
def _get_decay(flags: int, average: int) -> np.float32:
    if flags & STARTS_WINDOW:
        return np.float32(0)
    return np.float32(DECAYS[average] if flags & STARTS_STEP else 1)


@kernel(allocates=False)
def compute_softmax_gradients(
    events: BatchEvents,
    values: Array,
    queries: Array,
    slot_columns: Array,
    logit_offsets: Array,
    masked_offsets: Array,
    logits: Array,
    query_gradients: Array,
    value_gradients: Array,
) -> float:
    """Return the loss, replace `logits` with their gradients, and add those of the targets.

    A target's loss is -log(e^s / (e^s + Z)), divided by the root of the size of its step. Z sums
    over the negatives that the window has not contained up to and including that step.

    Args:
        values: float32 [slots, COMPONENT_COUNT + 1], bias last. `value_gradients` is alike.
        queries: float32 [queries, COMPONENT_COUNT]. `query_gradients` is alike.
        slot_columns: int64 [slots], each slot's column of `logits`, or -1.
        logit_offsets: float32 [negatives], bias plus sampling correction. `masked_offsets` is
            scratch of that shape.
        logits: float32 [queries, negatives], dot products. `negatives` is a multiple of LANES.
    """
    loss = 0.0
    query = 0
    start = 0
    while start < len(events.slots):
        stop = start + 1
        while stop < len(events.slots) and not events.flags[stop] & STARTS_STEP:
            stop += 1
        if events.flags[start] & STARTS_WINDOW:
            for column in range(len(logit_offsets)):
                masked_offsets[column] = logit_offsets[column]
        for slot in events.slots[start:stop]:
            if slot_columns[slot] >= 0:
                masked_offsets[slot_columns[slot]] = MASKED_LOGIT
        if events.flags[start] & IS_TARGET:
            query_logits = logits[query]
            vector = queries[query]
            for column in range(len(query_logits)):
                query_logits[column] += masked_offsets[column]
            max_logit, exp_sum = exponentiate_logits(query_logits)
            exp_sum += np.float32(1e-30)
            weight = np.float32(1 / np.sqrt(stop - start))
            total_error = np.float32(0)
            for slot in events.slots[start:stop]:
                score = dot(vector, values[slot]) + values[slot, COMPONENT_COUNT]
                odds = exp_sum * np.exp(min(max_logit - score, np.float32(60)))
                loss += weight * np.log1p(odds)
                error = weight * odds / (np.float32(1) + odds)
                total_error += error
                for column in range(len(vector)):
                    query_gradients[query, column] -= error * values[slot, column]
                    value_gradients[slot, column] -= error * vector[column]
                value_gradients[slot, COMPONENT_COUNT] -= error
            scale = total_error / exp_sum
            for column in range(len(query_logits)):
                query_logits[column] *= scale
            query += 1
        start = stop
    return loss


@kernel(allocates=False)
def apply_adagrad_steps(
    values: Array,
    accumulators: Array,
    parameter_rows: Array,
    gradients: Array,
    learning_rate: np.float32,
) -> None:
    """Update `parameter_rows` (int64 [n], distinct) by `gradients`, float32 [n, columns]."""
    for index, row in enumerate(parameter_rows):
        for column in range(values.shape[1]):
            gradient = gradients[index, column]
            accumulator = accumulators[row, column] + gradient * gradient
            accumulators[row, column] = accumulator
            values[row, column] -= learning_rate * gradient / np.sqrt(accumulator)
