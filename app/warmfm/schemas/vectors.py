"""An item's own embeddings: their validation, and their packed form in the database."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from warmfm import limits
from warmfm.schemas.validators import check_name

# For each entry: a UTF-8 name, NUL, the length of a value as 4 bytes, and the value. The
# concatenation of two packed mappings is their union.
type PackedMapping = bytes

TEXT_VECTOR_PREFIX = "$text:"  # then the text model's hash; no user's name starts with $
_LENGTH_BYTES = 4


def check_vectors(vectors: object) -> dict[str, list[float] | None]:
    """Raise ValueError unless `vectors` maps names to vectors, or to None, which removes one."""
    if not isinstance(vectors, dict):
        raise ValueError('expected an object such as {"image": [0.1, 0.2]}')
    if len(vectors) > limits.MAX_VECTOR_NAMES:
        raise ValueError(f"more than {limits.MAX_VECTOR_NAMES} names")
    for name, vector in vectors.items():
        try:
            check_name(name)
            if vector is not None:
                _check_vector(vector)
        except ValueError as error:
            short_name = str(name)[: limits.MAX_NAME_CHARACTERS]
            raise ValueError(f"vector {short_name!r}: {error}") from None
    return vectors


def _check_vector(vector: object) -> None:
    if not isinstance(vector, list) or not set(map(type, vector)) <= {int, float}:
        raise ValueError("expected a list of numbers")
    if not 1 <= len(vector) <= limits.MAX_VECTOR_LENGTH:
        raise ValueError(f"has {len(vector):,} numbers; expected 1 to {limits.MAX_VECTOR_LENGTH:,}")
    try:
        is_in_range = np.abs(np.array(vector, np.float64)).max() <= limits.MAX_FLOAT
    except OverflowError:
        is_in_range = False
    if not is_in_range:
        raise ValueError(f"a number must be finite and at most {limits.MAX_FLOAT:g} in magnitude")


def pack_mapping(values: Mapping[str, bytes]) -> PackedMapping:
    """Entries are in order of name, so that equal mappings give equal bytes."""
    return b"".join(
        name.encode() + b"\0" + len(value).to_bytes(_LENGTH_BYTES) + value
        for name, value in sorted(values.items())
    )


def unpack_mapping(packed: PackedMapping) -> dict[str, bytes]:
    values = {}
    while packed:
        name, _, rest = packed.partition(b"\0")
        stop = _LENGTH_BYTES + int.from_bytes(rest[:_LENGTH_BYTES])
        values[name.decode()] = rest[_LENGTH_BYTES:stop]
        packed = rest[stop:]
    return values


def encode_vector(vector: list[float]) -> bytes:
    return np.array(vector, "<f4").tobytes()


def decode_vector(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(data, "<f4")
