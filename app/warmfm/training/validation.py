"""Holdout NDCG, by which hyperparameters are compared."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from warmfm_kernels.jit import Array

from warmfm.features.encoder import EntityFeatures
from warmfm.metrics import ndcg_at_k
from warmfm.model.hybrid import HybridModel
from warmfm.model.input_validation import Matrix
from warmfm.schemas.hyperparameters import Hyperparameters
from warmfm.training.factorization import TrainingData

_NDCG_CUTOFF = 50  # longer than a result page, because more hits reduce the variance
_COLD_ITEM_TASK_WEIGHT = 0.5  # cold items have fewer competitors, so their NDCG is higher
_MAX_VALIDATION_USERS = 2_000
_MAX_CANDIDATES = 20_000
_MIN_STANDARD_ERRORS = 1.5
_MIN_RELATIVE_GAIN = 0.005


class ValidationSet(NamedTuple):
    """Held-out positives.

    Attributes:
        warm_positives: CSR [users, items], of items that are in the training data.
        cold_positives: CSR [users, items], of items that were removed from the training data.
        cold_item_mask: bool [items], those removed items.
    """

    warm_positives: Matrix
    cold_positives: Matrix
    cold_item_mask: Array


class _ValidationTask(NamedTuple):
    """The sampled users' positives among a subset of the items, as bool CSR [users, subset]."""

    test_positives: Matrix
    known_positives: Matrix
    items: EntityFeatures
    weight: float


class Validator:
    """Scores models on a bounded sample of the holdout, equal for all hyperparameters."""

    def __init__(self, training_data: TrainingData, validation_set: ValidationSet) -> None:
        positives = training_data.positives
        warm_positives, cold_positives, cold_item_mask = validation_set
        has_training_data = np.bincount(positives.row, minlength=positives.shape[0]) > 0
        has_test_data = np.diff(warm_positives.indptr) + np.diff(cold_positives.indptr) > 0
        eligible_users = np.flatnonzero(has_training_data & has_test_data)
        user_indices = np.sort(_permute_deterministically(eligible_users)[:_MAX_VALIDATION_USERS])
        self._user_features = _select_entities(training_data.users, user_indices)
        build_task = partial(_build_validation_task, training_data, user_indices)
        warm_task = build_task(warm_positives, training_data.popularity > 0, 1)
        cold_task = build_task(cold_positives, cold_item_mask, _COLD_ITEM_TASK_WEIGHT)
        self._tasks = [task for task in (warm_task, cold_task) if task.test_positives.nnz]

    def score_model(self, model: HybridModel, hyperparameters: Hyperparameters) -> Array:
        """Return each sampled user's warm-item NDCG plus their weighted cold-item NDCG."""
        user_features = self._user_features.build_matrix(hyperparameters.user_feature_weight)
        scores = np.zeros(user_features.shape[0])
        for test_positives, known_positives, entity_features, weight in self._tasks:
            item_features = entity_features.build_matrix(hyperparameters.feature_weight)
            scores += weight * ndcg_at_k(
                model,
                test_positives,
                known_positives,
                _NDCG_CUTOFF,
                user_features,
                item_features,
                preserve_rows=True,
            )
        return scores


def is_significantly_better(scores: Array, baseline_scores: Array) -> bool:
    """Compare two score arrays of the same users. Pairing cancels most of the variance."""
    if len(scores) < 2:
        return False
    gains = scores - baseline_scores
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
    min_gain = max(
        _MIN_STANDARD_ERRORS * standard_error, _MIN_RELATIVE_GAIN * baseline_scores.mean()
    )
    return bool(gains.mean() > min_gain)


def compute_mean_score(scores: Array) -> float:
    return float(scores.sum() / max(len(scores), 1))


def _build_validation_task(
    training_data: TrainingData,
    user_indices: Array,
    holdout_positives: Matrix,
    is_eligible: Array,
    weight: float,
) -> _ValidationTask:
    known_positives = sparse.csr_array(training_data.known_positives[user_indices], dtype=bool)
    test_positives = sparse.csr_array(holdout_positives[user_indices], dtype=bool) > known_positives
    candidates = _sample_candidates(np.flatnonzero(is_eligible), training_data.popularity)
    test_items = test_positives.indices
    item_indices = np.union1d(candidates, test_items[is_eligible[test_items]])
    return _ValidationTask(
        test_positives[:, item_indices],
        known_positives[:, item_indices],
        _select_entities(training_data.items, item_indices),
        weight,
    )


def _sample_candidates(item_indices: Array, popularity: Array) -> Array:
    """Return up to _MAX_CANDIDATES items: if there are more, half popular and half random."""
    shuffled = _permute_deterministically(item_indices)
    order = np.argsort(-popularity[shuffled], kind="stable")
    popular, rest = np.split(order, [_MAX_CANDIDATES // 2])
    return shuffled.take(np.concatenate([popular, np.sort(rest)[: _MAX_CANDIDATES // 2]]))


def _permute_deterministically(values: Array) -> Array:
    return np.random.default_rng(0).permutation(values)


def _select_entities(entity_features: EntityFeatures, entity_indices: Array) -> EntityFeatures:
    return EntityFeatures(
        entity_features.id_rows[entity_indices], entity_features.content[entity_indices]
    )
