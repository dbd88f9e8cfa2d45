"""Keeps the items' text vectors in line with their texts and with the setting `text_model`."""

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterable
from itertools import batched, chain

import structlog
from sqlalchemy import Engine
from threadpoolctl import threadpool_limits
from warmfm_kernels.jit import Array
from xxhash import xxh3_64_intdigest

from warmfm.config import Config
from warmfm.errors import Unavailable, summarize_error
from warmfm.features.text_model import TextModel, extract_text
from warmfm.processes import exit_with_parent
from warmfm.schemas.vectors import pack_mapping
from warmfm.storage import event_log, settings, text_vectors
from warmfm.storage.connection import (
    begin_snapshot,
    begin_transaction,
    create_database_engine,
    get_database_url,
)
from warmfm.storage.text_vectors import ScannedItem, ScanState, TextSketch
from warmfm.tasks.pool import TaskPool, use_cluster

_ITEMS_PER_BATCH = 500  # bounds how long a batch holds the write lock
_BATCHES_PER_CLUSTER_SCAN = 32
_POLL_SECONDS = 0.2
_POLL_SECONDS_WITHOUT_MODEL = 1.0
_RETRY_SECONDS = 60

log = structlog.get_logger()


def run_text_vector_updater(
    engine: Engine, stop_event: threading.Event, configure_logs: Callable[[], None]
) -> None:
    """With a Ray cluster it runs in a child process, which Ray may terminate, and restarts that."""
    ray_address = Config().ray_address
    if not ray_address:
        TextVectorUpdater(engine).run_until_stopped(stop_event)
    while not stop_event.is_set():
        process = multiprocessing.get_context("spawn").Process(
            target=_run_updater_process,
            args=(get_database_url(engine), ray_address, configure_logs),
            daemon=True,
        )
        process.start()
        while not stop_event.wait(_POLL_SECONDS_WITHOUT_MODEL) and process.is_alive():
            pass
        process.kill()
        process.join()
        if not stop_event.is_set():
            log.warning("text vector process died", exit_code=process.exitcode)
            stop_event.wait(_RETRY_SECONDS)


def _run_updater_process(url: str, ray_address: str, configure_logs: Callable[[], None]) -> None:
    configure_logs()
    exit_with_parent()
    threadpool_limits(1)
    TextVectorUpdater(create_database_engine(url), ray_address).run_until_stopped(threading.Event())


class TextVectorUpdater:
    """Scans the items in log order. Only a new text or a new model computes a vector."""

    def __init__(self, engine: Engine, ray_address: str | None = None) -> None:
        self._engine = engine
        self._ray_address = ray_address
        self._cluster_pool: TaskPool[Array] | None = None  # holds the uploaded model
        self._setting: str | None = None
        self._model: TextModel | None = None
        self._error: str | None = None
        self._retry_time = 0.0

    def run_until_stopped(self, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            try:
                if self.update_next_batch():
                    continue
            except Unavailable:
                pass  # the training loop logs the outage
            except Exception:
                log.exception("text vectors interrupted")
                stop_event.wait(_RETRY_SECONDS)
            stop_event.wait(_POLL_SECONDS if self._model else _POLL_SECONDS_WITHOUT_MODEL)

    def update_next_batch(self) -> bool:
        """Return whether more work may be pending."""
        with begin_snapshot(self._engine) as conn:
            setting = settings.read_settings(conn).text_model
            state = text_vectors.read_scan_state(conn)
        if setting != self._setting or (self._error and time.monotonic() >= self._retry_time):
            self._load_model(setting)
        if (expected_state := self._derive_state(state)) != state:
            return self._replace_state(state, expected_state)
        if state.error or state.vector_name is None:
            return False
        item_count = _ITEMS_PER_BATCH * (_BATCHES_PER_CLUSTER_SCAN if self._ray_address else 1)
        with begin_snapshot(self._engine) as conn:
            items = text_vectors.read_items_after(conn, state.position, item_count)
        if not items:
            return not self._model and self._replace_state(state, ScanState(None, None, None, 0))
        batches = list(batched(items, _ITEMS_PER_BATCH, strict=False))
        try:
            sketches_by_batch = self._compute_changed_sketches(batches)
        except Exception as error:
            self._record_error(error)
            return True
        for batch, sketches in zip(batches, sketches_by_batch, strict=True):
            with begin_transaction(self._engine) as conn:
                text_vectors.write_sketches(conn, state, sketches, batch[-1].position)
            state = state._replace(position=batch[-1].position)
        return True

    def _load_model(self, setting: str | None) -> None:
        self._setting = setting
        self._model = None
        self._cluster_pool = None
        self._error = None
        if setting is None:
            log.info("text model off")
            return
        try:
            self._model = TextModel(setting)
        except Exception as error:  # the network, the hub and three file parsers share no base
            self._record_error(error)
        else:
            log.info("text model loaded", model=setting)

    def _record_error(self, error: Exception) -> None:
        self._model = None
        self._error = (
            f"New and changed items get no text vector, because {self._setting!r} cannot be used: "
            f"{summarize_error(error)}"
        )
        self._retry_time = time.monotonic() + _RETRY_SECONDS
        log.warning("text model failed", model=self._setting, reason=self._error)

    def _derive_state(self, state: ScanState) -> ScanState:
        """Return the state for the loaded model. After a failure, the stored vectors stay."""
        vector_name = state.vector_name
        if self._model:
            vector_name = self._model.vector_name
        elif vector_name and not self._error:
            vector_name = ""
        position = state.position if vector_name == state.vector_name else 0
        return ScanState(self._setting, self._error, vector_name, position)

    def _replace_state(self, state: ScanState, new_state: ScanState) -> bool:
        with begin_transaction(self._engine) as conn:
            return text_vectors.replace_scan_state(conn, state, new_state)

    def _compute_changed_sketches(
        self, batches: list[tuple[ScannedItem, ...]]
    ) -> list[list[TextSketch]]:
        vector_name = self._model.vector_name if self._model else ""
        changes_by_batch = [self._find_changed_texts(batch, vector_name) for batch in batches]
        texts_by_batch = [[text for _, _, text in changes if text] for changes in changes_by_batch]
        codes = chain.from_iterable(self._encode_batches(list(filter(None, texts_by_batch))))
        return [
            [
                TextSketch(item, text_hash, pack_mapping({vector_name: next(codes).tobytes()}))
                if text
                else TextSketch(item, None, None)
                for item, text_hash, text in changes
            ]
            for changes in changes_by_batch
        ]

    def _find_changed_texts(
        self, items: Iterable[ScannedItem], vector_name: str
    ) -> list[tuple[ScannedItem, int | None, str]]:
        """Return (item, text hash, text). The text is empty if the vector must be removed."""
        changes = []
        for item in items:
            text = extract_text(item.record) if self._model else ""
            text_hash = xxh3_64_intdigest(f"{vector_name} {text}".encode()) >> 1 if text else None
            if text_hash != item.text_hash:
                changes.append((item, text_hash, text))
        return changes

    def _encode_batches(self, text_batches: list[list[str]]) -> Iterable[Array]:
        """Only a backlog uses the cluster, so a single write never depends on it."""
        if not self._model:
            return []
        if sum(map(len, text_batches)) <= _ITEMS_PER_BATCH:
            return map(self._model.compute_sketches, text_batches)
        if not self._cluster_pool:
            with use_cluster(self._ray_address):
                self._cluster_pool = TaskPool(self._model.compute_sketches)
        return self._cluster_pool.map(text_batches)


def wait_for_text_vectors(engine: Engine, progress: Callable[[float], None]) -> None:
    """Wait until the items written so far have their vectors, or the model has failed to load."""
    with begin_snapshot(engine) as conn:
        head_position = event_log.get_head_position(conn)
    while True:
        with begin_snapshot(engine) as conn:
            state = text_vectors.read_status(conn, head_position)["state"]
        if state not in ("loading", "updating"):
            return
        progress(0)
        time.sleep(_POLL_SECONDS)
