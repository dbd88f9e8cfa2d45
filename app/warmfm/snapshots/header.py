"""The first block of a snapshot file. Reading it needs neither Numba nor unpickling."""

import os
import stat
import struct
from pathlib import Path
from typing import BinaryIO

import xxhash
from pydantic import BaseModel, ValidationError

from warmfm.schemas.event_log import LogCursor
from warmfm.schemas.settings import Settings
from warmfm.storage.models import ModelVersion

HEADER_BYTES = 4096
_MAGIC = b"warmfmS1"
_PREFIX = struct.Struct("<8sQ")  # the magic number and the checksum
CHECKSUM_START = _PREFIX.size


class InvalidSnapshotError(Exception):
    """The file is damaged or untrusted. The message names the cause, and holds no user data."""


class SnapshotHeader(BaseModel, frozen=True):
    format: str = ""  # the fingerprint of the code that wrote the file
    cursor: LogCursor
    compacted_position: int  # the file holds nothing that was deleted up to this log position
    model: ModelVersion | None
    settings_hash: str
    created_at: float = 0  # Unix seconds
    build_seconds: float = 0

    def encode_block(self, checksum: int = 0) -> bytes:
        block = _PREFIX.pack(_MAGIC, checksum) + self.model_dump_json().encode()
        if len(block) > HEADER_BYTES:
            raise ValueError(f"a header of {len(block)} bytes exceeds {HEADER_BYTES} bytes")
        return block.ljust(HEADER_BYTES)


def hash_settings(settings: Settings) -> str:
    return xxhash.xxh3_64_hexdigest(settings.model_dump_json().encode())


def decode_header(block: bytes) -> tuple[SnapshotHeader, int]:
    """Return the header in the first `HEADER_BYTES` of a file, and the stored checksum."""
    if len(block) < HEADER_BYTES or not block.startswith(_MAGIC):
        raise InvalidSnapshotError("the file does not start with a snapshot header")
    _, checksum = _PREFIX.unpack_from(block)
    try:
        return SnapshotHeader.model_validate_json(block[CHECKSUM_START:]), checksum
    except ValidationError:
        raise InvalidSnapshotError("the header cannot be parsed") from None


def open_trusted_file(path: Path) -> BinaryIO:
    """Open `path` unless another user could have written it, since unpickling executes code."""
    # Without O_NONBLOCK, opening a FIFO blocks.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        reason = "the path is not a regular file"
    elif status.st_uid != os.geteuid():
        reason = f"the file belongs to uid {status.st_uid}, not to uid {os.geteuid()}"
    elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        reason = f"mode {stat.S_IMODE(status.st_mode):04o} lets other users write the file"
    else:
        return os.fdopen(descriptor, "rb", buffering=0)
    os.close(descriptor)
    raise InvalidSnapshotError(reason)
