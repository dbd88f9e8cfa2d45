"""The files of one database's snapshot, and the operations on them that need no Numba."""

import fcntl
import hashlib
import os
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import URL

from warmfm.errors import Unavailable
from warmfm.private_directory import ensure_private_directory
from warmfm.snapshots.header import HEADER_BYTES, SnapshotHeader, decode_header, open_trusted_file

# A shorter log loads from Postgres in less time than it takes to start a builder process.
MIN_LOG_POSITIONS = 10_000
# A file that still holds erased data this long after the erasure is deleted. The documented
# limit is one hour.
ERASURE_TIMEOUT_SECONDS = 55 * 60
_ADDRESS_PARAMETERS = ("host", "hostaddr", "port", "dbname", "user", "service", "options")


class SnapshotPaths:
    def __init__(self, data_dir: Path, database_url: URL) -> None:
        self.data_dir = data_dir
        self.directory = data_dir / "snapshots"
        parameters = [database_url.query.get(name) for name in _ADDRESS_PARAMETERS]
        address = repr((database_url.username, database_url.database, parameters))
        self.path = self.directory / f"{hashlib.sha256(address.encode()).hexdigest()[:32]}.snapshot"
        self.partial_path = self.path.with_suffix(".partial")
        self._lock_path = self.path.with_suffix(".lock")

    def get_version(self) -> Hashable | None:
        """Return a value that changes when the file is replaced, or None without a file."""
        try:
            return get_file_version(self.path.lstat())
        except OSError:
            return None

    def delete_files(self) -> None:
        """Delete the snapshot and a partial one. Existing mappings remain valid."""
        # In this order, a concurrent rename cannot leave a file.
        for path in (self.partial_path, self.path):
            with suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()

    @contextmanager
    def acquire_build_lock(self, *, blocking: bool) -> Iterator[bool]:
        """Yield whether the lock was acquired. The kernel releases it after `kill -9`."""
        try:
            ensure_private_directory(self.directory)
        except Unavailable as error:
            raise PermissionError(str(error)) from None
        self.directory.chmod(0o700)
        descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with os.fdopen(descriptor, "rb") as lock_file:
            is_acquired = False
            with suppress(BlockingIOError):
                fcntl.flock(lock_file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
                is_acquired = True
            if is_acquired:
                self.record_heartbeat()
                self.partial_path.unlink(missing_ok=True)
            yield is_acquired

    def is_build_running(self) -> bool:
        with self.acquire_build_lock(blocking=False) as is_acquired:
            return not is_acquired

    def delete_orphaned_partial_file(self) -> None:
        """Delete the partial file of a killed process, as each holder of the build lock does."""
        if self.partial_path.exists():
            with self.acquire_build_lock(blocking=False):
                pass

    def record_heartbeat(self) -> None:
        """Record that a process still enforces this database's erasures on its snapshot."""
        with suppress(OSError):
            os.utime(self._lock_path)

    def delete_abandoned_files(self, timeout_seconds: float) -> None:
        """Delete the snapshots of other databases that had no heartbeat for `timeout_seconds`."""
        for lock_path in self.directory.glob("*.lock"):
            age_seconds = time.time() - lock_path.stat().st_mtime
            if lock_path != self._lock_path and age_seconds > timeout_seconds:
                for suffix in (self.partial_path.suffix, self.path.suffix):
                    lock_path.with_suffix(suffix).unlink(missing_ok=True)


def get_file_version(status: os.stat_result) -> Hashable:
    return status.st_ino, status.st_mtime_ns, status.st_size


def read_header(path: Path) -> SnapshotHeader | None:
    """Return None without a file. The checksum is not verified."""
    with suppress(FileNotFoundError), open_trusted_file(path) as file:
        return decode_header(file.read(HEADER_BYTES))[0]
    return None
