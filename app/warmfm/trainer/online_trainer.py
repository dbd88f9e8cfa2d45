"""Incremental training of a stored model, with a checkpoint after each step."""

import numpy as np
from sqlalchemy import Connection, Engine

from warmfm.checkpoints import load_learner
from warmfm.dataset.changes import DatasetChanges
from warmfm.dataset.dataset import Dataset
from warmfm.features.metadata import USERS, EmbeddingRows, ModelMetadata
from warmfm.recommender.artifacts import ModelArtifacts
from warmfm.storage import deltas, lease, models, parameters
from warmfm.storage.parameters import ParameterChunk
from warmfm.trainer.scheduler import count_events_after
from warmfm.training.incremental import TableUpdate

MAX_INTERACTIONS_PER_STEP = 20_000


class OnlineTrainer:
    """If `has_uncommitted_step` after an error, it is ahead of the database: load it again."""

    def __init__(self, conn: Connection, dataset: Dataset, model_id: int) -> None:
        self.version = models.get_model(conn, model_id)
        self.has_uncommitted_step = False
        self._dataset = dataset
        self.learner = load_learner(conn, dataset, model_id)
        self.metadata = self.learner.model_view.metadata
        self._released_rows = self.learner.model_view.release_stale_user_rows().tolist()

    def apply_changes(self, changes: DatasetChanges) -> None:
        self._released_rows += self.learner.model_view.apply_changes(changes).tolist()
        if changes.removed_tokens:  # an erased user's earlier records may have had unique features
            self._released_rows += self.learner.model_view.release_stale_user_rows().tolist()

    def count_untrained_events(self) -> int:
        return count_events_after(self._dataset, self.version.cursor)

    def train_step(self, engine: Engine, lease_epoch: int, position: int) -> None:
        """Train one step towards `position`, which the dataset must have reached.

        Parameters, accumulators, the delta and the cursor are committed together, under the lease.
        """
        if position == self.version.cursor and not self._released_rows:
            return
        start = self._dataset.interactions.find_first_event_after(self.version.cursor)
        events = self._dataset.interactions.events
        stop = min(start + MAX_INTERACTIONS_PER_STEP, len(events))
        cursor = position if stop == len(events) else int(events["position"][stop - 1])
        seed = self.version.id << 40 | self.version.cursor
        self.has_uncommitted_step = True
        table_updates = self.learner.train_step(start, stop, seed)
        changed_rows = [update.changed_rows for update in table_updates]
        changed_rows[USERS] = _append_zeroed_rows(changed_rows[USERS], self._released_rows)
        with lease.begin_fenced_transaction(engine, lease_epoch) as conn:
            version = models.record_step(conn, self.version, cursor)
            for table_type, table_update in enumerate(table_updates):
                _save_table_update(conn, version.id, table_type, table_update)
            if self._released_rows:
                parameters.erase_rows(conn, version.id, self._released_rows)
            deltas.append_delta(conn, version, changed_rows)
        self.version = version
        self.has_uncommitted_step = False
        self._released_rows = []


def ensure_initial_model(conn: Connection) -> None:
    """Create model 0 if none is active. It has no rows, and trains from the first write on."""
    if models.get_active_model(conn) is None:
        metadata = ModelMetadata().model_dump()
        artifact_bytes = ModelArtifacts.create_default().to_bytes()
        model_id = models.create_model(conn, metadata, artifact_bytes, 0, model_id=0)
        models.activate_model(conn, model_id, {})


def _append_zeroed_rows(changed_rows: EmbeddingRows, released_rows: list[int]) -> EmbeddingRows:
    """Append zeros for `released_rows`, which a replica may have loaded after an erasure."""
    if not released_rows:
        return changed_rows
    parameter_rows, values = changed_rows
    parameter_rows = np.append(parameter_rows, np.array(released_rows, parameter_rows.dtype))
    return EmbeddingRows(parameter_rows, np.pad(values, [(0, len(released_rows)), (0, 0)]))


def _save_table_update(
    conn: Connection, model_id: int, table_type: int, table_update: TableUpdate
) -> None:
    new_rows, (parameter_rows, values), accumulators = table_update
    existing_count = int(np.searchsorted(parameter_rows, new_rows.first_row))
    parameters.update_rows(
        conn,
        model_id,
        table_type,
        parameter_rows[:existing_count].tolist(),
        values[:existing_count],
        accumulators[:existing_count],
    )
    new_chunk = ParameterChunk(*new_rows, values[existing_count:], accumulators[existing_count:])
    parameters.insert_rows(conn, model_id, table_type, new_chunk)
