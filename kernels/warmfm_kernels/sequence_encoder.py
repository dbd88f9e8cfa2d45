"""The sequence encoder's forward pass for one query, and its scores for items.

    x       = normalize(an event's item vector), where normalize(v) = v / sqrt(mean(v^2) + EPSILON)
    average = the sum of x, decayed once per step, over the root of its total weight; one per decay
    query   = normalize(sum of average * average_gains + MLP(all averages)) * output_gains
    score   = query . item vector + item bias

Events with one timestamp form one step. All parameters are in one table, float32 [rows, ROW_WIDTH]:
the first NETWORK_ROW_COUNT rows hold the flattened arrays of NETWORK_SHAPES, and each later row an
item's vector and bias. These dimensions are part of the storage format.
"""

import math
from itertools import accumulate

import numpy as np

from warmfm_kernels.arithmetic import dot
from warmfm_kernels.event_sequence import EventSequence
from warmfm_kernels.jit import Array, inline, kernel
from warmfm_kernels.quantized_search import scan_quantized
from warmfm_kernels.simd import LANES, load_blocks, prefetch, reduce_sum, store, zeros
from warmfm_kernels.top_k import select_top_indices

COMPONENT_COUNT = 64
ROW_WIDTH = COMPONENT_COUNT + 1
HIDDEN_UNIT_COUNT = 128
DECAYS = np.array([0, 0.6, 0.87, 0.98], np.float32)
AVERAGE_COUNT = len(DECAYS)
CONTEXT_LENGTH = 64  # the number of newest events that a query reads
# Large enough that a new item, whose vector is near zero, has little effect on a query.
EPSILON = np.float32(1e-3)
NETWORK_SHAPES = (
    (AVERAGE_COUNT * COMPONENT_COUNT, HIDDEN_UNIT_COUNT),  # hidden weights
    (HIDDEN_UNIT_COUNT,),  # hidden biases
    (HIDDEN_UNIT_COUNT, COMPONENT_COUNT),  # output weights
    (AVERAGE_COUNT, COMPONENT_COUNT),  # average gains
    (COMPONENT_COUNT,),  # output gains
)
NETWORK_STOPS = tuple(accumulate(map(math.prod, NETWORK_SHAPES)))
NETWORK_ROW_COUNT = -(-NETWORK_STOPS[-1] // ROW_WIDTH)
_HIDDEN_BIASES, _OUTPUT_WEIGHTS, _AVERAGE_GAINS, _OUTPUT_GAINS, _ = NETWORK_STOPS
_BLOCKS = (0,) * (COMPONENT_COUNT // LANES)


@kernel
def encode_sequence(table: Array, id_rows: Array, sequence: EventSequence) -> Array:
    """Return the query vector, float32 [COMPONENT_COUNT], or no values if no item has a row.

    `id_rows` is int32 [items], each item's row of `table` or -1. An item with -1 is skipped.
    """
    parameter_rows = np.empty(CONTEXT_LENGTH, np.int32)
    times = np.empty(CONTEXT_LENGTH, np.float64)
    first = CONTEXT_LENGTH
    for index in range(len(sequence.times) - 1, -1, -1):
        row = id_rows[sequence.item_indices[index]]
        if row >= 0:
            first -= 1
            parameter_rows[first] = row
            times[first] = sequence.times[index]
            _prefetch_row(table, row)
            if not first:
                break
    query = np.empty(COMPONENT_COUNT, np.float32)
    if first == CONTEXT_LENGTH:
        return query[:0]
    averages = np.empty(AVERAGE_COUNT * COMPONENT_COUNT, np.float32)
    for average in range(AVERAGE_COUNT):
        total = zeros(_BLOCKS)
        total_weight = np.float32(0)
        for index in range(first, CONTEXT_LENGTH):
            # The items of a request's `history` all have the time inf, and are one step each.
            if index > first and (times[index] > times[index - 1] or times[index] == np.inf):
                total *= DECAYS[average]
                total_weight *= DECAYS[average]
            vector = load_blocks(table, (parameter_rows[index], 0), _BLOCKS)
            total += vector * _compute_inverse_rms(reduce_sum(vector * vector))
            total_weight += np.float32(1)
        store(averages, average * COMPONENT_COUNT, total * (np.float32(1) / np.sqrt(total_weight)))
    _apply_network(
        table.reshape(table.size), averages, np.empty(HIDDEN_UNIT_COUNT, np.float32), query
    )
    return query


@inline
def _apply_network(network: Array, averages: Array, hidden: Array, query: Array) -> None:
    for unit in range(0, HIDDEN_UNIT_COUNT, COMPONENT_COUNT):
        total = load_blocks(network, _HIDDEN_BIASES + unit, _BLOCKS)
        for index, value in enumerate(averages):
            total += load_blocks(network, index * HIDDEN_UNIT_COUNT + unit, _BLOCKS) * value
        store(hidden, unit, total)
    total = zeros(_BLOCKS)
    for unit, value in enumerate(hidden):
        if value > 0:
            total += load_blocks(network, _OUTPUT_WEIGHTS + unit * COMPONENT_COUNT, _BLOCKS) * value
    for offset in range(0, len(averages), COMPONENT_COUNT):
        gains = load_blocks(network, _AVERAGE_GAINS + offset, _BLOCKS)
        total += load_blocks(averages, offset, _BLOCKS) * gains
    total *= _compute_inverse_rms(reduce_sum(total * total))
    store(query, 0, total * load_blocks(network, _OUTPUT_GAINS, _BLOCKS))


@inline
def _compute_inverse_rms(sum_of_squares: np.float32) -> np.float32:
    return np.float32(1 / np.sqrt(sum_of_squares / np.float32(COMPONENT_COUNT) + EPSILON))


@inline
def _prefetch_row(table: Array, row: int) -> None:
    for column in range(0, ROW_WIDTH, LANES):
        prefetch(table, (row, column))


@kernel(allocates=False)
def write_sequence_inputs(
    table: Array, id_rows: Array, query: Array, candidates: Array, out: Array
) -> None:
    """Write to `out`, float32 [n, 3], each candidate's score, its bias, and 1.

    All three are 0 for a candidate without a row, and for every candidate if `query` is empty.
    """
    for item in candidates:
        _prefetch_row(table, max(id_rows[item], 0))
    for index, item in enumerate(candidates):
        row = id_rows[item]
        has_score = row >= 0 and len(query) > 0
        bias = table[row, COMPONENT_COUNT] if has_score else np.float32(0)
        out[index, 0] = dot(query, table[row]) + bias if has_score else np.float32(0)
        out[index, 1] = bias
        out[index, 2] = has_score


@kernel
def find_top_rows(
    codes: Array,
    scales: Array,
    biases: Array,
    row_items: Array,
    id_rows: Array,
    query: Array,
    score_adjustments: Array,
    excluded_items: Array,
    k: int,
) -> tuple[Array, Array]:
    """Return the item indices (int32) and approximate scores of the `k` best scanned rows.

    Args:
        codes, scales: the quantized vectors of the first item rows, as `scan_quantized` takes them.
        biases: float32, of the length of `scales`.
        row_items: int32, the item index of each of those rows, without padding.
        score_adjustments: float32 [padded items]; -inf excludes an item.
    """
    row_adjustments = np.empty(len(scales), np.float32)
    for index in range(len(row_items)):
        row_adjustments[index] = score_adjustments[np.uint32(row_items[index])]
    for index in range(len(row_items), len(scales)):
        row_adjustments[index] = -np.inf
    for item in excluded_items:
        index = id_rows[item] - NETWORK_ROW_COUNT
        if 0 <= index < len(row_items):
            row_adjustments[index] = -np.inf
    scores = np.empty(len(scales), np.float32)
    scan_quantized(codes, scales, query, row_adjustments, scores)
    top_indices = select_top_indices(scores, biases, k)
    top_scores = np.empty(len(top_indices), np.float32)
    for rank, index in enumerate(top_indices):
        top_scores[rank] = scores[index] + biases[index]
        top_indices[rank] = row_items[index]
    return top_indices, top_scores
