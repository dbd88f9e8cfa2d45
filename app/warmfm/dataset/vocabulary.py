"""The mapping from ids and token names to indices, in arrays that a snapshot can share."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from warmfm_kernels import vocabulary
from warmfm_kernels.jit import Array
from warmfm_kernels.vocabulary import REMOVED_BYTE, SEPARATOR_BYTE, ByteStrings
from xxhash import xxh3_64_intdigest

from warmfm.dataset.arrays import GrowableArray
from warmfm.schemas.event_log import PackedNames

_SEPARATOR = bytes([SEPARATOR_BYTE])
_MAX_LOAD_FACTOR = 0.7
_BUCKETS_PER_NAME = 2  # at least, after a resize
_NAMES_PER_CHUNK = 65_536


class Vocabulary:
    """Assigns indices in order of first occurrence, so they differ between processes.

    `hashes` (uint64 [names]) is equal in all processes.
    """

    def __init__(self) -> None:
        self.hashes = GrowableArray(np.uint64)
        self._data = GrowableArray(np.uint8)
        self._offsets = GrowableArray(np.int64)
        self._offsets.grow(1)
        self._table = np.zeros(1, np.int32)
        self._seed = secrets.randbits(62) | 1 << 62  # secret, so that ids cannot be made to collide

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def names(self) -> Sequence[str]:
        """A live view. `get_names` is faster for several indices."""
        return _NameView(self)

    def get_names(self, indices: Array | Sequence[int]) -> list[str]:
        """Return the name at each of `indices`. A removed name is empty."""
        return list(map(bytes.decode, self._get_encoded_names(indices)))

    def find_index(self, name: str | None) -> int:
        """Return the index of `name`, or -1."""
        if name is None:
            return -1
        key: Any = name.encode(errors="surrogatepass")
        data = self._data.array
        return vocabulary.find_string(self._table, self._seed, data, self._offsets.array, key)

    def find_indices(self, names: Iterable[str]) -> Array:
        """Return the index of each name (int32), or -1."""
        return self._find_strings(_encode_names(names))

    def find_packed_indices(self, names: PackedNames) -> Array:
        """Like `find_indices`, without encoding each name."""
        return self._find_strings(_split_strings(names, 0))

    def find_known_indices(self, names: Iterable[str]) -> Array:
        """Return the indices (int32) of `names`, skipping unknown names."""
        indices = self.find_indices(names)
        return np.asarray(indices[indices >= 0])

    def match_prefix(self, indices: Array, prefix: str) -> Array:
        """Return whether the name at each of `indices` starts with `prefix` (bool)."""
        starts = self._offsets.array[indices]
        is_match = np.ones(len(indices), bool)
        for offset, byte in enumerate(prefix.encode()):  # a shorter name differs at its separator
            is_match &= self._data.array.take(starts + offset, mode="clip") == byte
        return is_match

    def add_names(self, names: Iterable[str]) -> Array:
        """Return the index of each name (int32), adding those that are new."""
        return self._add_strings(_encode_names(names))

    def add_packed_names(self, names: PackedNames) -> Array:
        """Like `add_names`, without a Python object for each name that is already known."""
        return self._add_strings(_split_strings(names, 0))

    def remove_index(self, index: int) -> None:
        """Remove the name at `index`. If it is added again, it gets a new index."""
        start, stop = self._offsets.array[index : index + 2]
        self._data.array[start:stop] = REMOVED_BYTE
        self.hashes.array[index] = 0

    def select(self, indices: Array) -> Vocabulary:
        """Return a vocabulary of the names at `indices` (distinct, int [n]), in that order."""
        selected = Vocabulary()
        data, offsets = _split_strings(self._gather_names(indices), SEPARATOR_BYTE)
        selected._data.extend(data)
        selected._offsets.extend(offsets[1:])
        selected.hashes.extend(self.hashes.array[indices])
        selected._resize_table(len(indices))
        return selected

    def _gather_names(self, indices: Array | Sequence[int]) -> bytes:
        index_array = np.ascontiguousarray(indices, np.int64)
        data = self._data.array
        return vocabulary.gather_strings(data, self._offsets.array, index_array).tobytes()

    def _get_encoded_names(self, indices: Array | Sequence[int]) -> list[bytes]:
        return self._gather_names(indices).split(_SEPARATOR)[:-1]

    def _get_strings(self) -> ByteStrings:
        return ByteStrings(self._data.array, self._offsets.array)

    def _find_strings(self, keys: ByteStrings) -> Array:
        indices = np.empty(len(keys.offsets) - 1, np.int32)
        vocabulary.find_strings(self._table, self._seed, self._get_strings(), keys, indices)
        return indices

    def _add_strings(self, keys: ByteStrings) -> Array:
        indices = self._find_strings(keys)
        is_missing = indices < 0
        if not is_missing.any():
            return indices
        old_count = len(self)
        max_count = old_count + int(is_missing.sum())
        if max_count > _MAX_LOAD_FACTOR * len(self._table):
            self._resize_table(max_count)
        max_size = len(self._data) + int(np.diff(keys.offsets)[is_missing].sum())
        buffers = ByteStrings(self._data.reserve(max_size), self._offsets.reserve(max_count + 1))
        count = vocabulary.insert_strings(
            self._table, self._seed, buffers, old_count, keys, indices
        )
        self._data.grow(int(self._offsets.grow(count + 1)[-1]))
        new_names = self._get_encoded_names(np.arange(old_count, count))
        self.hashes.extend(np.fromiter(map(xxh3_64_intdigest, new_names), np.uint64))
        return indices

    def _resize_table(self, name_count: int) -> None:
        self._table = np.zeros(1 << (_BUCKETS_PER_NAME * name_count).bit_length(), np.int32)
        vocabulary.fill_table(self._table, self._seed, self._get_strings())


class _NameView(Sequence[str]):
    def __init__(self, source: Vocabulary) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return self._source.get_names(np.arange(*index.indices(len(self))))
        return self._source.get_names([range(len(self))[index]])[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _NAMES_PER_CHUNK):
            yield from self[start : start + _NAMES_PER_CHUNK]


def _encode_names(names: Iterable[str]) -> ByteStrings:
    """A numeric token contains NUL, so these are separated by a byte that UTF-8 lacks."""
    encoded_names = [name.encode("utf-8", "surrogatepass") for name in names]
    return _split_strings(_SEPARATOR.join([*encoded_names, b""]), SEPARATOR_BYTE)


def _split_strings(packed: bytes, terminator: int) -> ByteStrings:
    data = np.frombuffer(bytearray(packed), np.uint8)  # writable, or Numba would compile twice
    return ByteStrings(data, np.concatenate(([0], np.flatnonzero(data == terminator) + 1)))


def hash_name(name: str) -> int:
    return xxh3_64_intdigest(name.encode())
