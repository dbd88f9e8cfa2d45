"""The trainer's dataset and learners, which follow the log together."""

import time
from collections.abc import Hashable

import structlog
from sqlalchemy import Connection, Engine

from warmfm.dataset.dataset import Dataset
from warmfm.errors import Unavailable
from warmfm.processes import release_free_memory
from warmfm.schemas.event_log import LogBatch
from warmfm.snapshots import catch_up
from warmfm.snapshots.builder import open_shared_snapshot
from warmfm.snapshots.store import SnapshotStore
from warmfm.storage import event_log, models
from warmfm.storage.connection import begin_snapshot
from warmfm.storage.models import ModelVersion
from warmfm.trainer.online_trainer import OnlineTrainer

# Adopting a snapshot reads the parameters again, and training pauses meanwhile.
_MIN_ADOPTION_INTERVAL_SECONDS = 60
_ADOPTION_COOLDOWN_FACTOR = 30  # multiplies the duration of the last read of the parameters

log = structlog.get_logger()


class TrainerState:
    """It remains consistent after Unavailable, and is obsolete after CursorInvalidError."""

    def __init__(self, engine: Engine, store: SnapshotStore) -> None:
        self._engine = engine
        self._store = store
        self.candidate_trainer: OnlineTrainer | None = None
        self._next_adoption_time = 0.0
        snapshot = open_shared_snapshot(engine, store)
        self._snapshot_version: Hashable | None = snapshot.version if snapshot else None
        with begin_snapshot(engine) as conn:
            self.dataset, self.cursor = catch_up.load_current_dataset(conn, snapshot)
            self.active_trainer = self._load_trainer(conn, self.dataset, _get_active_model(conn).id)
        log.info("trainer loaded", log_position=self.cursor.position)

    def follow_log(self, conn: Connection, limit: int) -> int:
        """Apply up to `limit` log positions, and return the head position.

        After a failed or ambiguous commit, it also reads the active model's parameters again.
        """
        batch = event_log.read_next_batch(conn, self.cursor, limit)
        self._apply_batch(batch)
        model = _get_active_model(conn)
        if self.active_trainer.has_uncommitted_step or self.active_trainer.version != model:
            self._follow_to_head(conn)
            self.active_trainer = self._load_trainer(conn, self.dataset, model.id)
        return batch.head_position

    def load_candidate(self, model_id: int) -> OnlineTrainer:
        """Return the trainer of a model that awaits activation, or raise NotFound."""
        if model_id == self.active_trainer.version.id:
            return self.active_trainer
        candidate = self.candidate_trainer
        if not candidate or candidate.version.id != model_id or candidate.has_uncommitted_step:
            with begin_snapshot(self._engine) as conn:
                self._follow_to_head(conn)
                candidate = self._load_trainer(conn, self.dataset, model_id)
        self.candidate_trainer = candidate
        return candidate

    def adopt_newer_snapshot(self) -> None:
        """Switch to a newer snapshot if one is due, to share its pages and drop deleted data."""
        if self.candidate_trainer or time.monotonic() < self._next_adoption_time:
            return
        version = self._store.get_version()
        if version in (None, self._snapshot_version):
            return
        try:
            self._switch_to_stored_snapshot()
        except Unavailable:
            raise
        except Exception:  # such as a MemoryError; the current state is unchanged
            log.exception("trainer cannot adopt the snapshot")
        self._snapshot_version = version

    def _switch_to_stored_snapshot(self) -> None:
        if not (snapshot := self._store.load()):
            return
        with begin_snapshot(self._engine) as conn:
            # After a restore, `follow_log` must still raise, so that running jobs are stopped.
            is_current_valid = event_log.is_cursor_valid(conn, self.cursor)
            if not is_current_valid or not catch_up.is_cursor_usable(conn, snapshot.cursor):
                return
            dataset, cursor = catch_up.load_current_dataset(conn, snapshot)
            self.active_trainer = self._load_trainer(conn, dataset, _get_active_model(conn).id)
            self.dataset = dataset
            self.cursor = cursor
        log.info("trainer adopted a snapshot", snapshot_position=snapshot.cursor.position)

    def _load_trainer(self, conn: Connection, dataset: Dataset, model_id: int) -> OnlineTrainer:
        start_time = time.monotonic()
        online_trainer = OnlineTrainer(conn, dataset, model_id)
        release_free_memory()
        end_time = time.monotonic()
        cooldown_seconds = _ADOPTION_COOLDOWN_FACTOR * (end_time - start_time)
        self._next_adoption_time = end_time + max(cooldown_seconds, _MIN_ADOPTION_INTERVAL_SECONDS)
        return online_trainer

    def _follow_to_head(self, conn: Connection) -> None:
        for batch in catch_up.read_batches_to_head(conn, self.cursor):
            self._apply_batch(batch)

    def _apply_batch(self, batch: LogBatch) -> None:
        if batch.cursor.position != self.cursor.position:
            changes = self.dataset.apply_batch(batch)
            for online_trainer in filter(None, (self.active_trainer, self.candidate_trainer)):
                if not online_trainer.has_uncommitted_step:
                    online_trainer.apply_changes(changes)
        self.cursor = batch.cursor


def _get_active_model(conn: Connection) -> ModelVersion:
    model = models.get_active_model(conn)
    if model is None:
        raise event_log.CursorInvalidError
    return model
