"""Embedding tables: entity representations as sums of feature rows, and their Adagrad updates.

A table is float32 [features, 2 * width + LANES], where width is the number of components rounded
up to whole cache lines. A row is its vector, one cache line with its bias and the bias's Adagrad
accumulator, and then the vector's accumulators. Padding stays zero, since its gradient is zero.
"""

from typing import Any, NamedTuple

import numpy as np

from warmfm_kernels.jit import Array, inline, kernel
from warmfm_kernels.rng import generate_random_bits
from warmfm_kernels.simd import (
    LANES,
    Vector,
    disable_unrolling,
    load,
    load_blocks,
    maximum,
    minimum,
    prefetch,
    reduce_sum,
    rsqrt,
    splat,
    store,
    zeros,
)


class EntityParameters(NamedTuple):
    """The embedding table, CSR feature matrix and optimizer settings of users or of items.

    Attributes:
        table: float32 [features, 2 * width + LANES].
        indptr: int32 [entities + 1]; empty for identity features, where entity i is row i.
        indices: int32 [entries], parameter rows.
        weights: float32 [entries].
        blocks: a tuple of length width / LANES, which makes the width a compile-time constant.
        alpha: the L2 penalty.
        learning_rate: Adagrad's initial step size.
        max_accumulator: the cap on Adagrad's accumulators.
    """

    table: Array
    indptr: Array
    indices: Array
    weights: Array
    blocks: tuple[int, ...]
    alpha: np.float32
    learning_rate: np.float32
    max_accumulator: np.float32


@inline
def compute_representation(parameters: EntityParameters, entity: int) -> tuple[Vector, Any]:
    """Return an entity's vector and bias: the weighted sums of those of its features."""
    if len(parameters.indptr) == 0:
        return load_representation(parameters.table, entity, parameters.blocks)
    vector = zeros(parameters.blocks)
    bias = np.float32(0)
    for entry in get_feature_range(parameters, entity):
        disable_unrolling()
        feature_representation = load_representation(
            parameters.table, parameters.indices[entry], parameters.blocks
        )
        vector += parameters.weights[entry] * feature_representation[0]
        bias += parameters.weights[entry] * feature_representation[1]
    return vector, bias


@inline
def update_entity(
    parameters: EntityParameters, entity: int, gradient: Vector, bias_gradient: Any
) -> tuple[Vector, Any]:
    """Apply the gradients of an entity's vector and bias to its features; return the new values."""
    if len(parameters.indptr) == 0:
        return apply_adagrad_step(
            parameters, np.uint32(entity), gradient, np.float32(bias_gradient), parameters.alpha
        )
    vector = zeros(parameters.blocks)
    bias = np.float32(0)
    for entry in get_feature_range(parameters, entity):
        disable_unrolling()
        parameter_row = np.uint32(parameters.indices[entry])
        weight = parameters.weights[entry]
        updated = apply_adagrad_step(
            parameters,
            parameter_row,
            weight * gradient,
            weight * np.float32(bias_gradient),
            parameters.alpha,
        )
        vector += weight * updated[0]
        bias += weight * updated[1]
    return vector, bias


@inline
def apply_adagrad_step(
    parameters: EntityParameters,
    parameter_row: Any,
    gradient: Vector,
    bias_gradient: Any,
    alpha: Any,
    bounded: bool = False,
) -> tuple[Vector, Any]:
    """Adagrad: value -= learning_rate * g / sqrt(accumulator), and then accumulator += g**2.

    If `bounded`, g**2 is added first, so that no value changes by more than the learning rate.
    Returns the row's updated vector and bias.
    """
    table = parameters.table
    width = LANES * len(parameters.blocks)
    vector = load_blocks(table, (parameter_row, 0), parameters.blocks)
    accumulators = load_blocks(table, (parameter_row, width + LANES), parameters.blocks)
    gradient += alpha * vector
    new_accumulators = accumulators + gradient * gradient
    step_sizes = parameters.learning_rate * rsqrt(new_accumulators if bounded else accumulators)
    vector -= gradient * step_sizes
    store(table, (parameter_row, 0), vector)
    capped_accumulators = minimum(parameters.max_accumulator, new_accumulators)
    store(table, (parameter_row, width + LANES), capped_accumulators)

    bias_accumulator = table[parameter_row, width + 1]
    new_bias_accumulator = bias_accumulator + bias_gradient * bias_gradient
    bias_scale = rsqrt(new_bias_accumulator if bounded else bias_accumulator)
    bias = table[parameter_row, width] - parameters.learning_rate * bias_gradient * bias_scale
    table[parameter_row, width] = bias
    table[parameter_row, width + 1] = min(new_bias_accumulator, parameters.max_accumulator)
    return vector, bias


@inline
def get_feature_range(parameters: EntityParameters, entity: int) -> range:
    start = parameters.indptr[np.uint32(entity)]
    end = parameters.indptr[np.uint32(entity + 1)]
    return range(np.uint32(start), np.uint32(end))


@inline
def store_representation(array: Array, row: int, representation: tuple[Vector, Any]) -> None:
    """Write a vector and a bias to one row of `array`, float32 [n, width + LANES]."""
    store(array, (row, 0), representation[0])
    array[np.uint64(row), np.uint64(array.shape[1] - LANES)] = representation[1]


@inline
def load_representation(array: Array, row: int, blocks: tuple[int, ...]) -> tuple[Vector, Any]:
    """Read the vector and bias that `store_representation` wrote, or those of a table's row."""
    return load_blocks(array, (row, 0), blocks), array[np.uint64(row), LANES * len(blocks)]


@inline
def prefetch_entity(parameters: EntityParameters, entity: int) -> None:
    """Prefetch an entity's first feature, usually its id: shared features tend to be cached."""
    parameter_row = np.uint32(entity)
    if len(parameters.indptr):
        first_entry = np.uint32(parameters.indptr[parameter_row])
        if first_entry == len(parameters.indices):
            return
        prefetch(parameters.weights, first_entry)
        parameter_row = np.uint32(parameters.indices[first_entry])
    for cache_line in range(2 * len(parameters.blocks) + 1):
        prefetch(parameters.table, (parameter_row, cache_line * LANES))


@kernel(allocates=False)
def compute_representations(parameters: EntityParameters, representations: Array) -> None:
    """Fill `representations`, float32 [n, width + LANES], with those of the first n entities."""
    for entity in range(len(representations)):
        store_representation(representations, entity, compute_representation(parameters, entity))


@kernel(allocates=False)
def score_pairs(
    users: EntityParameters,
    items: EntityParameters,
    user_indices: Array,
    item_indices: Array,
    scores: Array,
) -> None:
    """Write to `scores` (float32 [n]) the score of each pair of indices (both int32 [n])."""
    for index in range(len(scores)):
        user_vector, user_bias = compute_representation(users, user_indices[index])
        item_vector, item_bias = compute_representation(items, item_indices[index])
        scores[index] = reduce_sum(user_vector * item_vector) + user_bias + item_bias


@kernel(allocates=False)
def initialize_rows(table: Array, start: int, end: int, components: int, seed: int) -> None:
    """Initialize zeroed rows [start, end): vectors uniform in ±0.5 / components, accumulators 1."""
    width = (table.shape[1] - LANES) // 2
    scale = np.float32(2.0**-32 / components)
    for parameter_row in range(start, end):
        row_seed = generate_random_bits(seed, parameter_row)
        values = table[parameter_row]
        for component in range(components):
            random_integer = np.int32(generate_random_bits(row_seed, component))
            values[component] = np.float32(random_integer) * scale
        values[width + 1] = 1
        for column in range(width + LANES, table.shape[1], LANES):
            store(values, column, splat(1))


@kernel(allocates=False)
def are_rows_finite(table: Array, parameter_rows: Array) -> bool:
    """Return whether these rows are finite, with vectors small enough for finite dot products."""
    width = (table.shape[1] - LANES) // 2
    valid_lanes = 2**LANES - 1
    for parameter_row in parameter_rows:
        for column in range(0, table.shape[1], LANES):
            values = load(table, (parameter_row, column))
            limit = splat(1e15 if column < width else np.inf)
            valid_lanes &= limit > maximum(0 - values, values)
    return bool(valid_lanes == 2**LANES - 1)
