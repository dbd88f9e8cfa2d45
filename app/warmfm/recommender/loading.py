"""Builds a recommender from a stored model, beside a dataset that keeps serving and changing."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from warmfm_kernels.jit import Array

from warmfm.dataset.changes import DatasetChanges
from warmfm.dataset.dataset import Dataset
from warmfm.features.encoder import ID_PREFIX
from warmfm.features.metadata import USERS, EmbeddingRows, ModelMetadata, ModelUpdate, NewRowNames
from warmfm.features.model_view import ModelView
from warmfm.recommender.artifacts import ModelArtifacts
from warmfm.recommender.pipeline import Recommender
from warmfm.retrieval.embedding_cache import EmbeddingCache
from warmfm.retrieval.item_graph import create_relabeled_graph, relabel_graph_in_slices
from warmfm.schemas.event_log import PackedNames, unpack_names

ROWS_PER_STEP = 1_000


class StoredRows(NamedTuple):
    """Consecutive rows of an embedding table. `values` is float32 [rows, components + 1]."""

    table_type: int
    first_row: int
    names: PackedNames
    idf: Array
    values: Array


class StoredModel(NamedTuple):
    """A model as read from the database, in no process's indices. Loading consumes it.

    Attributes:
        artifacts: its graph's nodes are parameter rows.
        item_counters: `PopularityCounters.export_counters` at `fitted_position`, by item
            parameter row, or None.
    """

    metadata: ModelMetadata
    artifacts: ModelArtifacts
    rows: deque[StoredRows]
    trained_position: int
    fitted_position: int
    item_counters: Array | None


class RecommenderLoader:
    """Works in steps of about a millisecond. Between them, pass it every change of the dataset.

    It adds item ids and tokens to the dataset's vocabularies, and changes nothing else there.
    """

    def __init__(self, dataset: Dataset, stored_model: StoredModel) -> None:
        self._dataset = dataset
        self._stored_model = stored_model
        self._change_handler: Callable[[DatasetChanges], object] | None = None
        self._steps = self._generate_steps()
        self.recommender: Recommender | None = None  # set by the last step

    def apply_changes(self, changes: DatasetChanges) -> None:
        if self._change_handler:
            self._change_handler(changes)

    def run_next_step(self) -> None:
        next(self._steps, None)

    def run_remaining_steps(self) -> Recommender:
        while not self.recommender:
            next(self._steps, None)
        return self.recommender

    def _generate_steps(self) -> Iterator[None]:
        stored_model = self._stored_model
        artifacts = stored_model.artifacts
        model_view = ModelView(self._dataset, stored_model.metadata, is_deferred=True)
        model_view.trained_position = stored_model.trained_position
        for encoder in model_view.encoders:
            while encoder.sync_next_tokens():
                yield
        cache = EmbeddingCache(model_view, artifacts.mean_item_vector, artifacts.signal_arrays)
        self._change_handler = lambda changes: cache.erase_user_rows(
            model_view.apply_changes(changes)
        )
        yield from self._load_rows(cache)
        graph = create_relabeled_graph(artifacts.graph, len(self._dataset.items))
        row_items = model_view.item_encoder.row_entities.array  # their rows never change
        yield from relabel_graph_in_slices(artifacts.graph, row_items, graph)
        yield from self._import_counters(model_view)
        while model_view.popularity.count_next_slice():
            yield
        recommender = Recommender(model_view, artifacts._replace(graph=graph), loaded_cache=cache)
        self._change_handler = recommender.apply_changes
        while recommender.load_next_signal_slice():
            yield
        while not cache.refresher.has_completed_pass and cache.refresh_next_slice():
            yield
        self.recommender = recommender

    def _load_rows(self, cache: EmbeddingCache) -> Iterator[None]:
        stored_rows = self._stored_model.rows
        for table_type, table in enumerate((*cache.tables, cache.sequence_index.table)):
            table.reserve(
                sum(len(rows.idf) for rows in stored_rows if rows.table_type == table_type)
            )
        while stored_rows:
            table_type, first_row, packed_names, idf, values = stored_rows.popleft()
            names = unpack_names(packed_names)
            parameter_rows = np.arange(len(names)) + first_row
            update = ModelUpdate(
                [(table_type, NewRowNames(first_row, names, idf))],
                {table_type: EmbeddingRows(parameter_rows, values)},
                self._stored_model.trained_position,
            )
            cache.apply_model_update(update)
            if table_type == USERS:
                # An id that the dataset lacks was erased while a training step ran.
                is_id = np.array([name.startswith(ID_PREFIX) for name in names])
                is_unmapped = cache.model_view.user_encoder.row_entities.array[parameter_rows] < 0
                cache.erase_user_rows(parameter_rows[is_id & is_unmapped])
            yield

    def _import_counters(self, model_view: ModelView) -> Iterator[None]:
        """Start from the counts at the fit, so that only the interactions since then are read."""
        counters = self._stored_model.item_counters
        if counters is None:
            return
        fitted_position = self._stored_model.fitted_position
        event_count = self._dataset.interactions.find_first_event_after(fitted_position)
        for start in range(0, len(counters), 8 * ROWS_PER_STEP):
            chunk = counters[start : start + 8 * ROWS_PER_STEP]
            item_indices = model_view.item_encoder.row_entities.array[start : start + len(chunk)]
            is_item = item_indices >= 0
            model_view.popularity.import_counters(item_indices[is_item], chunk[is_item])
            yield
        model_view.popularity.skip_events(event_count)
