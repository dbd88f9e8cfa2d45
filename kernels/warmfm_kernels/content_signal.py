"""Similarity between the features of candidates and those of a user's history."""

import numpy as np

from warmfm_kernels.arithmetic import dot, signed_log1p
from warmfm_kernels.content import (
    PRIOR_POSITIVE_COUNT,
    TokenMapping,
    TokenStore,
    compute_content_cosines,
    compute_feature_overlap,
    encode_content,
)
from warmfm_kernels.interactions import UserHistory
from warmfm_kernels.jit import Array, kernel
from warmfm_kernels.popularity import POPULARITY_COLUMN


@kernel
def write_content_inputs(
    token_store: TokenStore,
    token_mapping: TokenMapping,
    feature_statistics: Array,
    item_statistics: Array,
    history: UserHistory,
    candidates: Array,
    feature_scratch: Array,
    out: Array,
) -> None:
    """Write the inputs of `ContentSignal` for `candidates` (int32 [n]) to `out`, [n, 9].

    `item_statistics` is float32 [items, ITEM_STATISTICS_WIDTH]. `feature_statistics` and
    `feature_scratch` are as in `compute_feature_overlap`.
    """
    candidate_content = encode_content(token_store, token_mapping, candidates)
    history_content = encode_content(token_store, token_mapping, history.item_indices)
    cosines = compute_content_cosines(candidate_content, history_content, feature_scratch)
    overlap = compute_feature_overlap(
        candidate_content,
        history_content,
        history.weights,
        token_mapping.idf,
        feature_statistics,
        feature_scratch,
    )
    overlap[:, 0] -= np.log(np.float32(1) + history.weights.sum() / PRIOR_POSITIVE_COUNT)
    history_fractions = history.weights / (history.weights.sum() + np.float32(1e-9))
    recent_fractions = history.weights * history.recency
    recent_fractions /= recent_fractions.sum() + np.float32(1e-9)
    _summarize_similarities(
        cosines, overlap, history_fractions, recent_fractions, item_statistics, candidates, out
    )


@kernel(allocates=False)
def _summarize_similarities(
    cosines: Array,
    overlap: Array,
    history_fractions: Array,
    recent_fractions: Array,
    item_statistics: Array,
    candidates: Array,
    out: Array,
) -> None:
    """`cosines` is float32 [n, history items], and each of the fractions sums to 1 over those."""
    for index, item in enumerate(candidates):
        fourth_power_sum = np.float32(0)
        max_cosine_millionths = np.int32(0)
        for history_index in range(cosines.shape[1]):
            cosine = cosines[index, history_index]
            square = cosine * cosine
            fourth_power_sum += square * square
            # An integer maximum is vectorized, unlike a floating-point one.
            max_cosine_millionths = max(max_cosine_millionths, np.int32(np.float32(1e6) * cosine))
        out[index, 0] = np.sqrt(max(dot(cosines[index], history_fractions), np.float32(0)))
        out[index, 1] = np.sqrt(np.sqrt(fourth_power_sum))
        out[index, 2] = np.float32(1e-6) * np.float32(max_cosine_millionths)
        out[index, 3] = overlap[index, 0]
        out[index, 4] = signed_log1p(overlap[index, 1])
        out[index, 5] = overlap[index, 2]
        out[index, 6] = np.sqrt(max(overlap[index, 3], np.float32(0)))
        # How specific a cold item's features are is a proxy for its unknown popularity.
        is_cold = item_statistics[item, POPULARITY_COLUMN] == 0
        out[index, 7] = signed_log1p(np.sqrt(overlap[index, 4])) if is_cold else np.float32(0)
        out[index, 8] = np.sqrt(max(dot(cosines[index], recent_fractions), np.float32(0)))
