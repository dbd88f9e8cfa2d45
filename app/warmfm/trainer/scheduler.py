"""When to start an automatic retrain."""

import time

import numpy as np

from warmfm.dataset.dataset import Dataset
from warmfm.features.metadata import ModelMetadata
from warmfm.storage.models import ModelVersion
from warmfm.storage.retrain_baseline import RetrainBaseline

# The number of untrained interactions at which a full fit is faster than incremental steps.
BULK_LOAD_BACKLOG = 250_000
_PURGE_RETRY_HOURS = 1
_WRITE_IDLE_SECONDS = 3.0
_MAX_DELAY_SECONDS = 60.0
_MAX_BULK_LOAD_DELAY_SECONDS = 600.0
_COOLDOWN_FACTOR = 4  # multiplies the last job's duration, so retraining takes a fifth of the time
_MIN_GROWTH_COUNT = 100
_ITEM_COUNT_COOLDOWN_FACTOR = 100  # multiplies the CPU time of a scan of the catalog


def count_events_after(dataset: Dataset, position: int) -> int:
    """Return the number of interactions in `dataset` whose log position exceeds `position`."""
    first_event = dataset.interactions.find_first_event_after(position)
    return int(dataset.interactions.count_events_from(np.array([first_event]))[0])


class GrowthMonitor:
    """Measures growth in interactions and items. Updates and deletions also take log positions."""

    def __init__(self) -> None:
        self._counted_range = 0, 0
        self._item_count = 0  # of items with a record, like `_new_item_count`
        self._new_item_count = 0
        self._next_count_time = 0.0

    def has_grown(self, dataset: Dataset, start_position: int, position: int) -> bool:
        """Return whether `dataset`, at `position`, grew by `retrain.growth` since the start."""
        new_count = count_events_after(dataset, start_position)
        new_count += self._count_new_items(dataset, start_position, position)
        earlier_count = len(dataset.interactions) + self._item_count - new_count
        return new_count >= max(dataset.settings.retrain.growth * earlier_count, _MIN_GROWTH_COUNT)

    def _count_new_items(self, dataset: Dataset, start_position: int, position: int) -> int:
        counted_start, counted_position = self._counted_range
        is_due = position != counted_position and time.monotonic() >= self._next_count_time
        if is_due or start_position != counted_start:
            start_cpu_time = time.thread_time()
            created_positions = dataset.items.metadata["created_position"]
            self._item_count = int(np.count_nonzero(created_positions))
            self._new_item_count = int(np.count_nonzero(created_positions > start_position))
            self._counted_range = start_position, position
            cpu_seconds = time.thread_time() - start_cpu_time
            self._next_count_time = time.monotonic() + _ITEM_COUNT_COOLDOWN_FACTOR * cpu_seconds
        return self._new_item_count


def is_retrain_due(
    dataset: Dataset,
    model: ModelVersion,
    metadata: ModelMetadata,
    baseline: RetrainBaseline,
    position: int,
    has_grown: bool,
) -> bool:
    """Apply the `retrain` settings to the changes since `model` was fitted or since `baseline`."""
    schedule = dataset.settings.retrain
    start_position = max(model.fitted_position, baseline.log_position)
    if not schedule.automatic or position <= start_position:
        return False
    if baseline.is_rollback:
        return has_grown
    elapsed_hours = (time.time() - max(model.created_at, baseline.recorded_at.timestamp())) / 3600
    return (
        has_grown
        or count_events_after(dataset, max(model.cursor, start_position)) >= BULK_LOAD_BACKLOG
        or (schedule.every_hours is not None and elapsed_hours >= schedule.every_hours)
        or (
            model.id > 0
            and dataset.settings_fingerprint
            not in (metadata.settings_fingerprint, baseline.settings_fingerprint)
        )
    )


def is_purge_retrain_due(model: ModelVersion, baseline: RetrainBaseline) -> bool:
    """Return whether `model` was trained on purged rows and must be replaced.

    This completes a purge whose own retrain was cancelled or failed, so `retrain.automatic` does
    not apply. A later rollback takes precedence.
    """
    if model.fitted_position >= baseline.purge_position or baseline.is_rollback:
        return False
    is_first_attempt = baseline.log_position < baseline.purge_position
    elapsed_hours = (time.time() - baseline.recorded_at.timestamp()) / 3600
    return is_first_attempt or elapsed_hours >= _PURGE_RETRY_HOURS


class RetrainScheduler:
    """Delays a due retrain until writes pause and the cooldown after the last one has elapsed."""

    def __init__(self) -> None:
        self._position = 0
        self._last_write_time = 0.0
        self._due_since: float | None = None
        self._job_id = 0
        self._job_start_time = 0.0
        self._cooldown_deadline = 0.0

    def should_start(self, is_due: bool, position: int, backlog: int) -> bool:
        """Return True once writes pause or the maximum delay ends. A bulk load extends it."""
        now = time.monotonic()
        if position != self._position:
            self._position = position
            self._last_write_time = now
        self._due_since = (self._due_since or now) if is_due else None
        is_bulk_load = backlog >= BULK_LOAD_BACKLOG
        if self._due_since is None or (now < self._cooldown_deadline and not is_bulk_load):
            return False
        max_delay_seconds = _MAX_BULK_LOAD_DELAY_SECONDS if is_bulk_load else _MAX_DELAY_SECONDS
        return (
            now - self._last_write_time >= _WRITE_IDLE_SECONDS
            or now - self._due_since >= max_delay_seconds
        )

    def record_running_retrain(self, job_id: int) -> None:
        """Extend the cooldown. Call this on every iteration while `job_id` is pending."""
        now = time.monotonic()
        if job_id != self._job_id:
            self._job_id = job_id
            self._job_start_time = now
            self._due_since = None
        self._cooldown_deadline = now + _COOLDOWN_FACTOR * (now - self._job_start_time)
