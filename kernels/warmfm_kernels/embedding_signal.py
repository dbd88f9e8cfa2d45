"""A user's query vectors, and their similarity to item embeddings.

`item_vectors` is float32 [items, components], centered on their mean, and `item_statistics` is
float32 [items, ITEM_STATISTICS_WIDTH].
"""

import numpy as np

from warmfm_kernels.arithmetic import dot
from warmfm_kernels.interactions import UserHistory
from warmfm_kernels.jit import Array, kernel
from warmfm_kernels.popularity import BIAS_COLUMN, NORM_COLUMN, POPULARITY_COLUMN
from warmfm_kernels.simd import LANES, prefetch

# The rows of the query vectors.
USER_VECTOR = 0
HISTORY_VECTOR = 1
RECENT_VECTOR = 2


@kernel
def build_query_vectors(
    item_vectors: Array,
    item_statistics: Array,
    moments: Array,
    history: UserHistory,
    user_vector: Array,
    has_embedding: bool,
) -> tuple[Array, float, Array, float]:
    """Build the query vectors from a user's embedding and history.

    `moments` (float32 [2, components, components]) holds the covariance C of the item vectors and
    its inverse. If the item vectors were Gaussian, the maximum-likelihood user vector would be C^-1
    times the mean of the history. That is added to `user_vector` unless `has_embedding`.

    Returns:
        The query vectors (float32 [3, components]), the standard deviation over items of the dot
        product with USER_VECTOR, the vector for the retrieval scan (float32 [components]), and the
        mean log popularity of the history items.
    """
    component_count = item_vectors.shape[1]
    vectors = np.zeros((3, component_count), np.float32)
    history_mean = np.zeros(component_count, np.float32)
    mean_history_popularity = 0.0
    total_weight = history.weights.sum()
    for index, item in enumerate(history.item_indices):
        weight = history.weights[index]
        norm = item_statistics[item, NORM_COLUMN] + np.float32(1e-9)
        coefficient = weight / (total_weight + np.float32(2))
        recency = history.recency[index]
        for column in range(component_count):
            value = item_vectors[item, column]
            history_mean[column] += coefficient * value
            vectors[HISTORY_VECTOR, column] += weight / norm * value
            vectors[RECENT_VECTOR, column] += weight * recency / norm * value
        item_popularity = item_statistics[item, POPULARITY_COLUMN]
        mean_history_popularity += item_popularity / len(history.item_indices)
    for column in range(component_count):
        history_term = 0 if has_embedding else dot(moments[1, column], history_mean)
        vectors[USER_VECTOR, column] = user_vector[column] + history_term
    retrieval_vector = np.zeros(component_count, np.float32)
    score_stds = np.zeros(3)
    for vector_index, coefficient in enumerate((1.0, 1.0, 0.5)):
        vector = vectors[vector_index]
        if vector_index != USER_VECTOR:
            vector /= np.sqrt(dot(vector, vector)) + np.float32(1e-9)
        for column in range(component_count):
            score_stds[vector_index] += vector[column] * dot(moments[0, column], vector)
        score_stds[vector_index] = np.sqrt(max(score_stds[vector_index], 0.0)) + 1e-9
        retrieval_vector += np.float32(coefficient / score_stds[vector_index]) * vector
    return vectors, score_stds[USER_VECTOR], retrieval_vector, mean_history_popularity


@kernel(allocates=False)
def write_embedding_inputs(
    item_vectors: Array,
    item_statistics: Array,
    query_vectors: Array,
    score_std: float,
    candidates: Array,
    out: Array,
) -> None:
    """Write the inputs of `EmbeddingSignal` for `candidates` (int32 [n]) to `out`, [n, 6]."""
    for item in candidates:
        prefetch(item_statistics, (item, 0))
        for column in range(0, item_vectors.shape[1], LANES):
            prefetch(item_vectors, (item, column))
    for index, item in enumerate(candidates):
        vector = item_vectors[item]
        bias = item_statistics[item, BIAS_COLUMN]
        norm = item_statistics[item, NORM_COLUMN] + np.float32(1e-9)
        dot_product = dot(query_vectors[USER_VECTOR], vector)
        out[index, 0] = dot_product + bias
        out[index, 1] = dot_product / np.float32(score_std)
        out[index, 2] = dot(query_vectors[HISTORY_VECTOR], vector) / norm
        out[index, 3] = bias
        out[index, 4] = norm
        out[index, 5] = dot(query_vectors[RECENT_VECTOR], vector) / norm
