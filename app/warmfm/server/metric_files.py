"""Recreates a worker's Prometheus files after a temporary-file cleaner has deleted them."""

import os
import threading
import time
from pathlib import Path

import structlog
from prometheus_client import values

from warmfm.errors import Unavailable
from warmfm.private_directory import ensure_private_directory

_CHECK_INTERVAL_SECONDS = 0.5

log = structlog.get_logger()


class _ProcessIdentifier:
    """Formats as the process id, which names the files, but equals no other instance."""

    def __str__(self) -> str:
        return str(os.getpid())


class MetricFiles:
    """Must be constructed before any metric is."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._identifier = _ProcessIdentifier()
        ensure_private_directory(directory)
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(directory)
        # prometheus_client reopens its files whenever the identifier changes.
        values.ValueClass = values.MultiProcessValue(lambda: self._identifier)  # type: ignore[no-untyped-call]

    def start_monitoring(self) -> None:
        threading.Thread(target=self._monitor_files, args=[self._list_files()], daemon=True).start()

    def _monitor_files(self, expected_files: set[Path]) -> None:
        while True:
            time.sleep(_CHECK_INTERVAL_SECONDS)
            files = self._list_files()
            try:
                if not files or expected_files - files:
                    ensure_private_directory(self._directory)
                    self._identifier = _ProcessIdentifier()
                expected_files = files
            except (Unavailable, OSError) as error:
                log.error("metric files cannot be recreated", reason=str(error))

    def _list_files(self) -> set[Path]:
        return set(self._directory.glob(f"*_{self._identifier}.db"))
