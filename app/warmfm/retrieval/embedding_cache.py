"""Materialized item vectors and statistics, refreshed incrementally."""

import time
from collections.abc import Mapping

import numpy as np
from warmfm_kernels.content import compute_embeddings
from warmfm_kernels.jit import Array
from warmfm_kernels.popularity import (
    AGE_COLUMN,
    BIAS_COLUMN,
    COLD_LOG_PRIOR,
    ITEM_STATISTICS_WIDTH,
    NORM_COLUMN,
    POPULARITY_COLUMN,
    TRENDING_COLUMN,
)

from warmfm.dataset.arrays import NO_INDICES, GrowableArray
from warmfm.features.exposure import compute_exposures
from warmfm.features.metadata import ITEMS, SEQUENCE, USERS, ModelUpdate
from warmfm.features.model_view import ModelView
from warmfm.features.vector_regression import VectorRegression
from warmfm.retrieval.refresher import IncrementalRefresher
from warmfm.retrieval.sequence_index import SequenceIndex
from warmfm.retrieval.vector_index import IvfIndex, QuantizedFlatIndex

# Weights on the item statistics for two retrieval priors: one favors established items, and the
# other new and trending items.
_RETRIEVAL_PRIOR_WEIGHTS = np.zeros((2, ITEM_STATISTICS_WIDTH), np.float32)
_RETRIEVAL_PRIOR_WEIGHTS[0, [BIAS_COLUMN, POPULARITY_COLUMN]] = 0.4, 0.3
_RETRIEVAL_PRIOR_WEIGHTS[1, [POPULARITY_COLUMN, AGE_COLUMN]] = 0.1, -1.0
_RETRIEVAL_PRIOR_WEIGHTS[1, TRENDING_COLUMN : TRENDING_COLUMN + 3] = 0.8, 1.0, 0.6
_RETRIEVAL_PRIOR_WEIGHTS[:, COLD_LOG_PRIOR] = 0.3


class EmbeddingCache:
    """A model's embedding tables, and the per-item arrays that are derived from them.

    An update to a shared feature changes every item that has it, and the clock changes all items.
    So the items that a change names are refreshed immediately, and the rest one slice at a time.
    """

    def __init__(
        self, model_view: ModelView, mean_item_vector: Array, signal_arrays: Mapping[str, Array]
    ) -> None:
        """Item vectors are centered on `mean_item_vector`, float32 [components]."""
        self.model_view = model_view
        self.vector_regression = VectorRegression(signal_arrays)
        self._catalog = model_view.dataset.items
        self._mean_item_vector = mean_item_vector
        self.component_count = len(mean_item_vector)
        self.tables = (
            GrowableArray(np.float32, self.component_count + 1),
            GrowableArray(np.float32, self.component_count + 1),
        )
        self.sequence_index = SequenceIndex(model_view.sequence_rows)
        self.flat_index = QuantizedFlatIndex(self.component_count)
        self.ivf_index = IvfIndex(self.flat_index, self._catalog)
        self.item_statistics = GrowableArray(np.float32, ITEM_STATISTICS_WIDTH)
        self._prior_buffers = [GrowableArray(np.float32) for _ in _RETRIEVAL_PRIOR_WEIGHTS]
        self.feature_scratch = GrowableArray(np.int32)  # by item parameter row; zero between calls
        self._cold_masses = GrowableArray(np.float64)
        self.cold_mass = 0.0  # the sum of the available cold items' priors (see `exposure`)
        self.refresher = IncrementalRefresher()
        self._next_availability_change = np.inf
        self.invalidate_items(NO_INDICES)

    @property
    def retrieval_priors(self) -> tuple[Array, ...]:
        """Two arrays of float32 [padded items]; see `_RETRIEVAL_PRIOR_WEIGHTS`."""
        established, trending = self._prior_buffers
        return established.array, trending.array

    @property
    def availability_mask(self) -> Array:
        """float32 [padded items]: 0 for an item that is available now, and otherwise -inf.

        Reading it refreshes it if an item was published or has expired. Callers must not modify it.
        """
        if time.time() >= self._next_availability_change:
            self._next_availability_change = np.inf
            self._refresh_availability(np.arange(len(self._catalog)))
        return self.flat_index.availability_mask.array

    def apply_model_update(self, update: ModelUpdate) -> Array:
        """Return the indices of the items whose id embedding changed."""
        self.model_view.apply_model_update(update)
        for table_type, rows in update.changed_rows.items():
            if table_type == SEQUENCE:
                self.sequence_index.write_rows(rows)
            else:
                table = self.tables[table_type].grow(len(self.model_view.encoders[table_type]))
                table[rows.parameter_rows] = rows.values
        if ITEMS not in update.changed_rows:
            return NO_INDICES
        parameter_rows = update.changed_rows[ITEMS].parameter_rows
        item_indices = self.model_view.item_encoder.row_entities.array[parameter_rows]
        return np.asarray(item_indices[item_indices >= 0])

    def erase_user_rows(self, parameter_rows: Array) -> None:
        self.tables[USERS].array[parameter_rows] = 0

    def invalidate_items(self, item_indices: Array, *, affects_all: bool = True) -> None:
        """Grow all arrays and refresh `item_indices`. If `affects_all`, the others become stale."""
        for table, encoder in zip(self.tables, self.model_view.encoders, strict=True):
            table.grow(len(encoder))
        flat_index = self.flat_index
        flat_index.grow(len(self._catalog))
        self._cold_masses.grow(len(flat_index))
        for prior in self._prior_buffers:
            prior.grow(len(flat_index))
        self.item_statistics.grow(len(flat_index))
        self.feature_scratch.grow(len(self.model_view.item_encoder))
        if affects_all or len(self._catalog) > self.refresher.index_count:
            self.refresher.mark_all_stale(len(self._catalog))
        if len(item_indices):
            self._refresh_items(item_indices.astype(np.int32))

    def refresh_next_slice(self) -> bool:
        """Refresh a slice of the stale items. Return whether more remain."""
        return self.refresher.refresh_next_slice(self._refresh_items)

    def refresh_in_bulk(self, max_item_count: int) -> None:
        self.refresher.refresh_in_bulk(self._refresh_items, max_item_count)

    def compute_embeddings(self, entity_type: int, entity_indices: Array) -> Array:
        """Return the embeddings of `entity_indices`, float32 [n, components + 1], bias last."""
        encoder = self.model_view.encoders[entity_type]
        hyperparameters = self.model_view.metadata.hyperparameters
        feature_weights = hyperparameters.user_feature_weight, hyperparameters.feature_weight
        content = encoder.encode_entities(entity_indices)
        id_rows = encoder.id_rows.array[entity_indices]
        table = self.tables[entity_type].array
        feature_weight = float(feature_weights[entity_type] or 0)
        embeddings = compute_embeddings(content, id_rows, table, feature_weight)
        if entity_type == ITEMS:
            self.vector_regression.add_predictions(self.model_view, entity_indices, embeddings)
        return embeddings

    def _refresh_items(self, item_indices: Array) -> None:
        embeddings = self.compute_embeddings(ITEMS, item_indices)
        item_statistics = self.item_statistics.array
        self.flat_index.write_vectors(item_indices, embeddings[:, :-1] - self._mean_item_vector)
        item_statistics[item_indices, BIAS_COLUMN] = embeddings[:, -1]
        item_statistics[item_indices, NORM_COLUMN] = self.flat_index.norms.array[item_indices]
        exposures = compute_exposures(self.model_view, item_indices)
        self.model_view.popularity.write_item_statistics(item_indices, exposures, item_statistics)
        # Item indices differ between replicas, so ties are broken by id hash.
        jitter = self._catalog.ids.hashes.array[item_indices] * (1e-3 / 2**64)
        prior_values = _RETRIEVAL_PRIOR_WEIGHTS @ item_statistics[item_indices].T + jitter
        for prior, values in zip(self.retrieval_priors, prior_values, strict=True):
            prior[item_indices] = values
        self._refresh_availability(item_indices)

    def _refresh_availability(self, item_indices: Array) -> None:
        now = time.time()
        metadata = self._catalog.metadata
        is_available = self._catalog.get_availability_mask(item_indices, now)
        self.flat_index.availability_mask.array[item_indices] = np.where(is_available, 0, -np.inf)
        item_statistics = self.item_statistics.array
        is_cold = item_statistics[item_indices, POPULARITY_COLUMN] == 0
        masses = np.exp(item_statistics[item_indices, COLD_LOG_PRIOR]) * (is_available & is_cold)
        self.cold_mass += float((masses - self._cold_masses.array[item_indices]).sum())
        self._cold_masses.array[item_indices] = masses
        for times in metadata["published_at"][item_indices], metadata["expires_at"][item_indices]:
            next_change = times.min(where=times > now, initial=np.inf)
            self._next_availability_change = min(self._next_availability_change, next_change)
