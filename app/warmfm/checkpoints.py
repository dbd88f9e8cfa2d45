"""Loads datasets and models from a database snapshot, and saves fitted models."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain

import numpy as np
from sqlalchemy import Connection

from warmfm.dataset.dataset import Dataset
from warmfm.features.metadata import (
    TABLE_TYPES,
    ModelMetadata,
    ModelUpdate,
    NewRowNames,
)
from warmfm.features.model_view import ModelView
from warmfm.recommender.artifacts import ModelArtifacts
from warmfm.recommender.loading import ROWS_PER_STEP, RecommenderLoader, StoredModel, StoredRows
from warmfm.recommender.pipeline import Recommender
from warmfm.retrieval.item_graph import relabel_graph_nodes
from warmfm.schemas.event_log import LogBatch, LogCursor, pack_names
from warmfm.storage import event_log, models, parameters
from warmfm.storage.parameters import ParameterChunk
from warmfm.training.factorization import create_model
from warmfm.training.incremental import IncrementalLearner

# A switch to a model of a longer log starts from stored counts, and recounts in the background.
MIN_EVENTS_FOR_STORED_COUNTERS = 500_000
_ITEM_COUNTERS_ARTIFACT = "item_counters"
# Records are slow to apply and interactions slow to read, so a deep queue lets the two overlap.
_PREFETCHED_BATCHES = 192
_SAVED_ROWS_PER_CHUNK = 100_000


def load_dataset(conn: Connection) -> tuple[Dataset, LogCursor]:
    """Read the whole log. Postgres produces later batches while earlier ones are applied."""
    batches = event_log.read_all_batches(conn)
    first_batch = next(batches)
    with closing(_prefetch_batches(batches)) as later_batches:
        dataset = Dataset.from_batches(chain([first_batch], later_batches))
    return dataset, first_batch.cursor._replace(position=first_batch.head_position)


def _prefetch_batches(batches: Iterator[LogBatch]) -> Generator[LogBatch]:
    executor = ThreadPoolExecutor(1)
    try:
        futures = deque(executor.submit(next, batches, None) for _ in range(_PREFETCHED_BATCHES))
        while batch := futures.popleft().result():
            futures.append(executor.submit(next, batches, None))
            yield batch
    finally:
        executor.shutdown(cancel_futures=True)


def load_model_metadata(conn: Connection, model_id: int) -> ModelMetadata:
    return ModelMetadata.model_validate(models.read_metadata(conn, model_id))


def load_learner(conn: Connection, dataset: Dataset, model_id: int) -> IncrementalLearner:
    model_view = ModelView(dataset, load_model_metadata(conn, model_id), is_deferred=True)
    model_view.sync_sizes()
    model_view.popularity.count_totals_only()
    hyperparameters = model_view.metadata.hyperparameters
    model = create_model(hyperparameters, hyperparameters.random_state)
    learner = IncrementalLearner(model_view, model)
    trained_position = models.get_model(conn, model_id).cursor
    for table_type, table in enumerate(learner.tables):
        for chunk in parameters.read_chunks(conn, model_id, table_type, with_accumulators=True):
            new_rows = [(table_type, NewRowNames(chunk.first_row, chunk.names, chunk.weights))]
            model_view.apply_model_update(
                ModelUpdate(new_rows, {}, trained_position, adds_users=True)
            )
            table.grow(len(model_view.row_maps[table_type]))
            parameter_rows = np.arange(len(chunk.names)) + chunk.first_row
            table.write(parameter_rows, chunk.values, chunk.accumulators)
    return learner


def load_recommender(conn: Connection, dataset: Dataset, model_id: int) -> Recommender:
    """`dataset` must be at the head of the log as `conn` sees it."""
    stored_model = read_stored_model(conn, model_id)._replace(item_counters=None)
    return RecommenderLoader(dataset, stored_model).run_remaining_steps()


def read_stored_model(conn: Connection, model_id: int) -> StoredModel:
    """It needs no dataset, so it can run in a thread while requests are served."""
    version = models.get_model(conn, model_id)
    artifacts = ModelArtifacts.from_file(models.open_artifacts(conn, model_id))
    item_counters = artifacts.signal_arrays.pop(_ITEM_COUNTERS_ARTIFACT, None)
    stored_rows: deque[StoredRows] = deque()
    for table_type in TABLE_TYPES:
        for chunk in parameters.read_chunks(conn, model_id, table_type):
            for start in range(0, len(chunk.names), ROWS_PER_STEP):
                rows = slice(start, start + ROWS_PER_STEP)
                columns = pack_names(chunk.names[rows]), chunk.weights[rows], chunk.values[rows]
                stored_rows.append(StoredRows(table_type, chunk.first_row + start, *columns))
    metadata = load_model_metadata(conn, model_id)
    return StoredModel(
        metadata, artifacts, stored_rows, version.cursor, version.fitted_position, item_counters
    )


def save_model(
    conn: Connection,
    learner: IncrementalLearner,
    artifacts: ModelArtifacts,
    position: int,
) -> int:
    """Store an inactive model and return its id. The item graph is stored by parameter row."""
    model_view = learner.model_view
    item_encoder = model_view.item_encoder
    graph = relabel_graph_nodes(artifacts.graph, item_encoder.id_rows.array, len(item_encoder))
    signal_arrays = dict(artifacts.signal_arrays)
    if len(model_view.dataset.interactions) >= MIN_EVENTS_FOR_STORED_COUNTERS:
        row_items = item_encoder.row_entities.array
        signal_arrays[_ITEM_COUNTERS_ARTIFACT] = model_view.popularity.export_counters(row_items)
    artifact_bytes = artifacts._replace(graph=graph, signal_arrays=signal_arrays).to_bytes()
    model_id = models.create_model(conn, model_view.metadata.model_dump(), artifact_bytes, position)
    for table_type, table in enumerate(learner.tables):
        row_map = model_view.row_maps[table_type]
        for first_row in range(0, len(row_map), _SAVED_ROWS_PER_CHUNK):
            row_names = row_map.get_row_names(first_row, first_row + _SAVED_ROWS_PER_CHUNK)
            parameter_rows = np.arange(len(row_names.names)) + first_row
            chunk = ParameterChunk(*row_names, *table.read(parameter_rows))
            parameters.insert_rows(conn, model_id, table_type, chunk)
    return model_id
