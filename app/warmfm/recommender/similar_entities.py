"""Similarity indexes over user and feature embeddings. Each is built on first use."""

from typing import Any

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.top_k import sort_top_indices

from warmfm.dataset.arrays import NO_INDICES, GrowableArray
from warmfm.dataset.tokenizer import WORD_FIELD
from warmfm.dataset.vocabulary import Vocabulary
from warmfm.errors import InvalidInput, NotFound
from warmfm.features.encoder import FeatureEncoder
from warmfm.features.metadata import USERS
from warmfm.retrieval.embedding_cache import EmbeddingCache
from warmfm.retrieval.refresher import IncrementalRefresher
from warmfm.retrieval.vector_index import QuantizedFlatIndex
from warmfm.schemas.validators import normalize_text


class SimilarityIndex:
    """A cosine index that is refreshed incrementally. Candidates are refreshed before scoring."""

    def __init__(self, cache: EmbeddingCache, vocabulary: Vocabulary) -> None:
        self._cache = cache
        self._vocabulary = vocabulary
        self._flat_index = QuantizedFlatIndex(cache.component_count)
        self._size = 0
        self._refresher = IncrementalRefresher()
        self.apply_changes()

    def apply_changes(self) -> None:
        self._flat_index.grow(len(self._vocabulary))
        self._refresh_vectors(np.arange(self._size, len(self._vocabulary), dtype=np.int32))
        self._size = len(self._vocabulary)
        self._refresher.mark_all_stale(self._size)

    def refresh_next_slice(self) -> bool:
        return self._refresher.refresh_next_slice(self._refresh_vectors)

    def _refresh_vectors(self, indices: Array) -> None:
        """Recompute the vectors and availability of `indices`, int32 [n]."""
        raise NotImplementedError

    def _find_nearest(self, index: int, k: int, score_adjustments: Array) -> list[dict[str, Any]]:
        flat_index = self._flat_index
        self._refresh_vectors(np.array([index], np.int32))
        vector = flat_index.vectors.array[index]
        indices = (
            flat_index.find_nearest(vector, score_adjustments, k + 1)
            if vector.any()
            else NO_INDICES
        )
        self._refresh_vectors(indices)
        indices = indices[
            (indices != index) & (flat_index.availability_mask.array[indices] > -np.inf)
        ]
        scores = (
            flat_index.compute_cosines(vector, indices)
            + flat_index.availability_mask.array[indices]
        )
        return format_top_k(self._vocabulary, indices, scores, k)


class UserSimilarityIndex(SimilarityIndex):
    def __init__(self, cache: EmbeddingCache) -> None:
        super().__init__(cache, cache.model_view.dataset.users.ids)

    def find_similar(self, user_index: int, k: int) -> list[dict[str, Any]]:
        return self._find_nearest(user_index, k, self._flat_index.availability_mask.array)

    def _refresh_vectors(self, user_indices: Array) -> None:
        vectors = self._cache.compute_embeddings(USERS, user_indices)[:, :-1]
        self._flat_index.write_vectors(user_indices, vectors)
        is_searchable = self._cache.model_view.dataset.has_user(user_indices) & vectors.any(axis=1)
        self._flat_index.availability_mask.array[user_indices] = np.where(is_searchable, 0, -np.inf)


class FeatureSimilarityIndex(SimilarityIndex):
    """Scores a feature by its cosine plus the adjustment of `compute_feature_adjustments`."""

    def __init__(self, cache: EmbeddingCache, entity_type: int) -> None:
        self._entity_type = entity_type
        self.encoder = cache.model_view.encoders[entity_type]
        self._field_vocabulary = Vocabulary()
        self.token_fields = GrowableArray(np.int32)
        super().__init__(cache, self.encoder.entities.tokens)

    def apply_changes(self) -> None:
        new_names = self._vocabulary.names[len(self.token_fields) :]
        self.token_fields.extend(
            self._field_vocabulary.add_names([name.partition(":")[0] for name in new_names])
        )
        self._entity_counts = self.encoder.count_features(self.encoder.entities.token_counts.array)
        super().apply_changes()

    def find_token(self, feature: str) -> int:
        return find_feature_token(self.encoder, self._entity_counts, feature)

    def get_field_mask(self, field: str | None, tokens: Array | slice = slice(None)) -> Array:
        """Return bool [tokens]: which are in `field`. None matches every field except words."""
        if field is None:
            return np.asarray(
                self.token_fields.array[tokens] != self._field_vocabulary.find_index(WORD_FIELD)
            )
        field_index = self._field_vocabulary.find_index(normalize_text(field))
        if field_index < 0:
            raise InvalidInput(f"field: no record has the feature {field!r}")
        return np.asarray(self.token_fields.array[tokens] == field_index)

    def find_similar(self, token: int, field: str | None, k: int) -> list[dict[str, Any]]:
        score_adjustments = self._flat_index.availability_mask.array.copy()
        score_adjustments[: self._size] = np.where(
            self.get_field_mask(field), score_adjustments[: self._size], -np.inf
        )
        return self._find_nearest(token, k, score_adjustments)

    def _refresh_vectors(self, tokens: Array) -> None:
        parameter_rows = self.encoder.token_mapping.parameter_rows[tokens]
        score_adjustments = compute_feature_adjustments(parameter_rows, self._entity_counts[tokens])
        has_embedding = score_adjustments > -np.inf
        vectors = np.zeros((len(tokens), self._cache.component_count), np.float32)
        vectors[has_embedding] = self._cache.tables[self._entity_type].array[
            parameter_rows[has_embedding], :-1
        ]
        self._flat_index.write_vectors(tokens, vectors)
        self._flat_index.availability_mask.array[tokens] = score_adjustments


class SimilarEntitySearch:
    """One model's similarity indexes. An index costs nothing until it is first used."""

    def __init__(self, cache: EmbeddingCache) -> None:
        self._cache = cache
        self._user_index: UserSimilarityIndex | None = None
        self._feature_indexes: dict[int, FeatureSimilarityIndex] = {}

    def get_user_similarity_index(self) -> UserSimilarityIndex:
        self._user_index = self._user_index or UserSimilarityIndex(self._cache)
        return self._user_index

    def get_feature_similarity_index(self, entity_type: int) -> FeatureSimilarityIndex:
        if entity_type not in self._feature_indexes:
            self._feature_indexes[entity_type] = FeatureSimilarityIndex(self._cache, entity_type)
        return self._feature_indexes[entity_type]

    def apply_changes(self) -> None:
        for index in self._list_built_indexes():
            index.apply_changes()

    def refresh_next_slice(self) -> bool:
        """Refresh a slice of stale vectors. Return whether more remain."""
        return any(index.refresh_next_slice() for index in self._list_built_indexes())

    def _list_built_indexes(self) -> list[SimilarityIndex]:
        return [index for index in (self._user_index, *self._feature_indexes.values()) if index]


def find_feature_token(encoder: FeatureEncoder, entity_counts: Array, feature: str) -> int:
    """Return the token of `feature`, which is `field:value`. `entity_counts` is int [tokens]."""
    field, _, value = feature.partition(":")
    token = encoder.find_feature(normalize_text(field), normalize_text(value))
    if token < 0 or not entity_counts[token]:
        raise NotFound(f"No feature {feature!r}. A feature is written as field:value.")
    return token


def compute_feature_adjustments(parameter_rows: Array, entity_counts: Array) -> Array:
    """Return the terms added to n features' cosines, float64 [n]. Both arguments are int [n].

    A rare feature has a noisy vector, so its term is -0.5 / sqrt(entity count). It is -inf for a
    feature without a parameter row or without entities.
    """
    has_embedding = (parameter_rows >= 0) & (entity_counts > 0)
    return np.where(has_embedding, -0.5 / np.sqrt(entity_counts + 1e-9), -np.inf)


def format_top_k(
    vocabulary: Vocabulary, indices: Array, scores: Array, k: int
) -> list[dict[str, Any]]:
    """Return the top `k` as `id` and `score`. `indices` is int [n], and `scores` float [n]."""
    indices = indices.astype(np.int32)
    scores = scores.astype(np.float32)
    top_indices = sort_top_indices(scores, indices, vocabulary.hashes.array, k)
    pairs = zip(
        vocabulary.get_names(indices[top_indices]), scores[top_indices].tolist(), strict=True
    )
    return [{"id": name, "score": round(score, 5)} for name, score in pairs]
