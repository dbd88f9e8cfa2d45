"""File locks. The kernel releases them however their process exits, `kill -9` included."""

import fcntl
from pathlib import Path
from typing import BinaryIO


def acquire_file_lock(path: Path, *, shared: bool = False) -> BinaryIO:
    """Block until the lock is acquired. It is held until every duplicate of the file is closed."""
    file = path.open("ab")
    fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    return file


def is_locked(path: Path) -> bool:
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
