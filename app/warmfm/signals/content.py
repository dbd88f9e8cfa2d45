"""The features and words that a candidate shares with the history, weighted by TF-IDF."""

import numpy as np
import scipy.sparse as sp
from warmfm_kernels.content_signal import write_content_inputs
from warmfm_kernels.jit import Array

from warmfm.retrieval.query import UserQuery
from warmfm.signals.base import RankingInput, Signal, SignalTrainingData

_MAX_STATISTICS_COST = 20_000_000  # positives times features; above this, users are subsampled
_MIN_REPEAT_AFFINITY = 0.02
_STATISTICS_ARTIFACT = "habits"  # as named by format 0001
_NO_STATISTICS = np.zeros((0, 2), np.float32)


class ContentSignal(Signal):
    inputs = (
        RankingInput("content", "content", 3.0),
        RankingInput("content_cosine_l4_norm", "content"),
        RankingInput("max_content_cosine", "content"),
        RankingInput("weighted_feature_lift", "content"),
        RankingInput("total_feature_lift", "content"),
        RankingInput("seen_feature_fraction", "content"),
        RankingInput("repeat_affinity_cosine", "content"),
        RankingInput("cold_item_idf_norm", "content"),
        RankingInput("recent_content_cosine", "recent", 2.5),
    )

    @classmethod
    def fit_artifacts(cls, data: SignalTrainingData) -> dict[str, Array]:
        return {_STATISTICS_ARTIFACT: fit_feature_statistics(data.positives, data.item_content)}

    def compute_inputs(self, query: UserQuery, candidates: Array, out: Array) -> None:
        encoder = self._model_view.item_encoder
        write_content_inputs(
            encoder.entities.token_store,
            encoder.token_mapping,
            self._artifacts.get(_STATISTICS_ARTIFACT, _NO_STATISTICS),
            self._cache.item_statistics.array,
            query.history,
            candidates,
            self._cache.feature_scratch.array,
            out,
        )


def fit_feature_statistics(positives: sp.csr_matrix, content: sp.csr_matrix) -> Array:
    """Return each item feature's frequency and repeat affinity, float32 [parameter rows, 2].

    Frequency is the fraction of positives whose item has the feature. Repeat affinity is the log of
    how much more often two positives of one user share the feature than expected by chance. It is
    near 0 for a noise feature, and is scaled to a frequency-weighted mean of 1.

    `positives` is [users, items] and `content` is [items, parameter rows].
    """
    item_features = _binarize_matrix(content)[:, : content.indices.max(initial=-1) + 1]
    user_items = _binarize_matrix(positives)
    item_user_counts = user_items.getnnz(axis=0).astype(np.float64)
    frequency = item_features.T @ (item_user_counts + 1) / (item_user_counts + 1).sum()
    feature_positive_counts = item_features.T @ item_user_counts
    user_items = user_items[:: int(feature_positive_counts.sum()) // _MAX_STATISTICS_COST + 1]
    user_feature_counts = user_items @ item_features
    history_lengths = np.maximum(user_items.getnnz(axis=1), 1)
    # An item cannot pair with itself, which matters for a feature dominated by one popular item.
    other_item_frequency = (
        feature_positive_counts
        - item_features.T @ item_user_counts**2 / np.maximum(feature_positive_counts, 1)
    ) / item_user_counts.sum()
    expected_pairs = (1 - 1 / history_lengths) @ user_feature_counts * other_item_frequency
    user_feature_counts.data *= user_feature_counts.data - 1
    repeat_affinity = np.maximum(
        np.log((1 / history_lengths @ user_feature_counts + 1) / (expected_pairs + 1)),
        _MIN_REPEAT_AFFINITY,
    )
    mean_affinity = repeat_affinity @ frequency / frequency.sum() if len(frequency) else 1
    return np.column_stack([np.maximum(frequency, 1e-9), repeat_affinity / mean_affinity]).astype(
        np.float32
    )


def _binarize_matrix(matrix: sp.csr_matrix) -> sp.csr_matrix:
    ones = np.ones(matrix.nnz, np.float32)
    return sp.csr_matrix((ones, matrix.indices, matrix.indptr), matrix.shape, copy=True)
