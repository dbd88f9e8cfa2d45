"""Loads and saves the snapshot of one database."""

import os
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import structlog
from sqlalchemy import URL

from warmfm.dataset.dataset import Dataset
from warmfm.recommender.pipeline import Recommender
from warmfm.schemas.event_log import LogCursor
from warmfm.snapshots import file_format
from warmfm.snapshots.header import InvalidSnapshotError, SnapshotHeader, open_trusted_file
from warmfm.snapshots.paths import SnapshotPaths, get_file_version
from warmfm.storage.models import ModelVersion

log = structlog.get_logger()


class Snapshot(NamedTuple):
    dataset: Dataset
    cursor: LogCursor
    model: ModelVersion | None
    recommender: Recommender
    version: Hashable | None  # of the file that it is mapped from; None if it is only in memory


class SnapshotStore(SnapshotPaths):
    def __init__(self, data_dir: Path, database_url: URL, *, read_only: bool = False) -> None:
        """Commands pass `read_only`: no scheduler would apply later erasures to their file."""
        super().__init__(data_dir, database_url)
        self.read_only = read_only
        self._logged_version: Hashable | None = None

    def load(self) -> Snapshot | None:
        """Verify and map the file. Return None if it is missing, damaged or of another format."""
        version = self.get_version()
        if version is None:
            return None
        try:
            with open_trusted_file(self.path) as file:
                version = get_file_version(os.fstat(file.fileno()))
                header, (dataset, recommender) = file_format.read_file(file)
        except (InvalidSnapshotError, OSError) as error:
            self._reject_file(version, error)
            return None
        return Snapshot(dataset, header.cursor, header.model, recommender, version)

    def save(self, header: SnapshotHeader, recommender: Recommender, *, sync: bool = True) -> None:
        """Replace the file atomically, or raise OSError. The caller holds the build lock."""
        try:
            state = recommender.dataset, recommender
            file_format.write_file(self.partial_path, header, state, sync=sync)
            self.partial_path.replace(self.path)
        finally:
            self.partial_path.unlink(missing_ok=True)
        log.info("snapshot written", log_position=header.cursor.position)

    def _reject_file(self, version: Hashable, error: Exception) -> None:
        if version != self._logged_version:
            self._logged_version = version
            log.warning("snapshot rejected", file=str(self.path), reason=str(error))
        # The scheduler reads only the header, so it rebuilds a damaged file once that is deleted.
        is_damaged = type(error) is InvalidSnapshotError
        if is_damaged and not self.read_only and self.get_version() == version:
            with suppress(OSError):
                self.path.unlink()
