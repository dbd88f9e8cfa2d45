"""The sequence encoder's loss and gradients for one batch. `sequence_encoder` has the formulas."""

from typing import NamedTuple, Self

import numpy as np
from warmfm_kernels import sequence_training
from warmfm_kernels.jit import Array
from warmfm_kernels.sequence_encoder import (
    AVERAGE_COUNT,
    COMPONENT_COUNT,
    EPSILON,
    NETWORK_ROW_COUNT,
    NETWORK_SHAPES,
    NETWORK_STOPS,
    ROW_WIDTH,
)
from warmfm_kernels.sequence_training import STARTS_QUERY, BatchEvents
from warmfm_kernels.simd import LANES
from warmfm_kernels.softmax import MASKED_LOGIT


class Network(NamedTuple):
    """Views of the first rows of a table, with the shapes NETWORK_SHAPES."""

    hidden_weights: Array
    hidden_biases: Array
    output_weights: Array
    average_gains: Array
    output_gains: Array

    @classmethod
    def from_table(cls, table: Array) -> Self:
        parts = np.split(table.reshape(-1, copy=False), NETWORK_STOPS)[:-1]
        return cls(*map(np.reshape, parts, NETWORK_SHAPES, strict=True))

    def initialize_weights(self, rng: np.random.Generator) -> None:
        for weights, gain in (self.hidden_weights, 1), (self.output_weights, 0.5):
            weights[:] = rng.normal(0, gain / np.sqrt(len(weights)), weights.shape)
        self.average_gains[:] = 0.5
        self.output_gains[:] = 0.3


class Negatives(NamedTuple):
    """The sampled items that all queries of a batch share.

    Attributes:
        indices: int64 [n], distinct parameter rows, or slots within a batch.
        log_weights: float32 [n], the log of the number of items that each represents.
    """

    indices: Array
    log_weights: Array


class BatchGradients(NamedTuple):
    """A batch's summed loss, and its gradients.

    Attributes:
        loss: as `compute_softmax_gradients` defines it.
        network: float32 [NETWORK_ROW_COUNT, ROW_WIDTH].
        items: float32 [slots, ROW_WIDTH].
    """

    loss: float
    network: Array
    items: Array


def compute_gradients(
    network: Network, item_values: Array, events: BatchEvents, negatives: Negatives
) -> BatchGradients:
    """`item_values` is float32 [slots, ROW_WIDTH], the table rows that the batch reads."""
    query_count = np.count_nonzero(events.flags & STARTS_QUERY == STARTS_QUERY)
    inputs, input_scales = _normalize_rows(item_values[:, :-1])
    averages = np.empty((query_count, AVERAGE_COUNT, COMPONENT_COUNT), np.float32)
    average_scales = np.empty(averages.shape[:2], np.float32)
    sums = np.zeros(averages.shape[1:], np.float32)
    weights = np.zeros(AVERAGE_COUNT, np.float32)
    sequence_training.compute_averages(events, inputs, sums, weights, averages, average_scales)
    flat_averages = averages.reshape(query_count, -1)
    hidden = flat_averages @ network.hidden_weights
    hidden += network.hidden_biases
    is_active = hidden > 0
    hidden *= is_active
    combined = hidden @ network.output_weights
    combined += np.einsum("qac,ac->qc", averages, network.average_gains)
    outputs, output_scales = _normalize_rows(combined)

    loss, query_gradients, item_gradients = _compute_loss_gradients(
        outputs * network.output_gains, item_values, events, negatives
    )

    network_gradients = np.zeros((NETWORK_ROW_COUNT, ROW_WIDTH), np.float32)
    gradients = Network.from_table(network_gradients)
    np.einsum("qc,qc->c", query_gradients, outputs, out=gradients.output_gains)
    query_gradients *= network.output_gains
    combined_gradients = _backpropagate_normalization(query_gradients, outputs, output_scales)
    np.einsum("qac,qc->ac", averages, combined_gradients, out=gradients.average_gains)
    np.matmul(hidden.T, combined_gradients, out=gradients.output_weights)
    hidden_gradients = combined_gradients @ network.output_weights.T
    hidden_gradients *= is_active
    hidden_gradients.sum(axis=0, out=gradients.hidden_biases)
    np.matmul(flat_averages.T, hidden_gradients, out=gradients.hidden_weights)
    average_gradients = (hidden_gradients @ network.hidden_weights.T).reshape(averages.shape)
    average_gradients += combined_gradients[:, None] * network.average_gains
    input_gradients = np.zeros_like(inputs)
    sequence_training.backpropagate_averages(
        events, average_gradients, average_scales, np.zeros_like(sums), input_gradients
    )
    item_gradients[:, :-1] += _backpropagate_normalization(input_gradients, inputs, input_scales)
    return BatchGradients(loss, network_gradients, item_gradients)


def _compute_loss_gradients(
    queries: Array, item_values: Array, events: BatchEvents, negatives: Negatives
) -> tuple[float, Array, Array]:
    """Return the sampled softmax loss, and its gradients for `queries` and for `item_values`."""
    slots = negatives.indices
    column_count = -(-len(slots) // LANES) * LANES
    negative_vectors = np.zeros((column_count, COMPONENT_COUNT), np.float32)
    negative_vectors[: len(slots)] = item_values[slots, :-1]
    logit_offsets = np.full(column_count, MASKED_LOGIT, np.float32)
    logit_offsets[: len(slots)] = item_values[slots, -1] + negatives.log_weights
    slot_columns = np.full(len(item_values), -1)
    slot_columns[slots] = np.arange(len(slots))
    logits = queries @ negative_vectors.T
    query_gradients = np.zeros_like(queries)
    item_gradients = np.zeros_like(item_values)
    loss = sequence_training.compute_softmax_gradients(
        events,
        item_values,
        queries,
        slot_columns,
        logit_offsets,
        np.empty_like(logit_offsets),
        logits,
        query_gradients,
        item_gradients,
    )
    query_gradients += logits @ negative_vectors
    item_gradients[slots, :-1] += (logits.T @ queries)[: len(slots)]
    item_gradients[slots, -1] += logits.sum(axis=0)[: len(slots)]
    return loss, query_gradients, item_gradients


def _normalize_rows(vectors: Array) -> tuple[Array, Array]:
    """Return `vectors` ([n, COMPONENT_COUNT]) over their RMS, and the factors, [n, 1]."""
    scales = 1 / np.sqrt(np.einsum("ij,ij->i", vectors, vectors) / COMPONENT_COUNT + EPSILON)
    return vectors * scales[:, None], scales[:, None]


def _backpropagate_normalization(gradients: Array, normalized: Array, scales: Array) -> Array:
    """Return the gradient before `_normalize_rows`. It overwrites `gradients`."""
    projections = np.einsum("ij,ij->i", gradients, normalized) / COMPONENT_COUNT
    gradients -= normalized * projections[:, None]
    gradients *= scales
    return gradients
