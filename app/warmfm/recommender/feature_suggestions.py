"""Suggests features for an item or a user, from the items that rank highest for them."""

from typing import Any

import numpy as np
from warmfm_kernels.interactions import UserHistory
from warmfm_kernels.jit import Array

from warmfm.dataset.arrays import NO_INDICES
from warmfm.ranking.scored_items import ScoredItems
from warmfm.recommender.similar_entities import FeatureSimilarityIndex, format_top_k

RECOMMENDED_ITEM_COUNT = 60
SIMILAR_ITEM_COUNT = 200  # larger, because the nearest items have few features that the item lacks


def suggest_item_features(
    index: FeatureSimilarityIndex,
    item_index: int,
    similar_items: ScoredItems,
    field: str | None,
    k: int,
) -> list[dict[str, Any]]:
    """Return the `k` features of `similar_items` that the item lacks, weighted by similarity."""
    own_tokens, _ = index.encoder.get_feature_tokens(np.array([item_index]))
    item_weights = np.exp(4 * similar_items.scores)
    return _rank_features(index, similar_items.item_indices, item_weights, field, k, own_tokens)


def recommend_user_features(
    index: FeatureSimilarityIndex,
    history: UserHistory,
    recommended: ScoredItems,
    field: str | None,
    k: int,
) -> list[dict[str, Any]]:
    """The user's history and the user's recommendations each carry half of the weight."""
    odds = np.exp(recommended.scores - recommended.scores.max(initial=-np.inf))
    item_weights = [weights / (weights.sum() + 1e-9) for weights in (odds, history.weights)]
    item_indices = np.concatenate([recommended.item_indices, history.item_indices])
    return _rank_features(index, item_indices, np.concatenate(item_weights), field, k)


def _rank_features(
    index: FeatureSimilarityIndex,
    item_indices: Array,
    item_weights: Array,
    field: str | None,
    k: int,
    excluded_tokens: Array = NO_INDICES,
) -> list[dict[str, Any]]:
    """Score each feature by the fraction of `item_weights` on the items that have it.

    `item_indices` is int [items], `item_weights` float [items] and `excluded_tokens` int [tokens].
    """
    tokens, token_items = index.encoder.get_feature_tokens(item_indices)
    is_eligible = index.get_field_mask(field, tokens) & ~np.isin(tokens, excluded_tokens)
    unique_tokens, inverse_indices = np.unique(tokens[is_eligible], return_inverse=True)
    token_weights = item_weights[token_items[is_eligible]]
    weight_sums = np.bincount(inverse_indices, token_weights, len(unique_tokens))
    scores = weight_sums / (item_weights.sum() + 1e-9)
    return format_top_k(index.encoder.entities.tokens, unique_tokens, scores, k)
