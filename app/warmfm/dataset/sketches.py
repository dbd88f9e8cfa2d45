"""Sketches: dense vectors of any length as SKETCH_LENGTH bytes, which preserve their cosines.

A sketch is computed once, when its vector is written, so every process holds the same bytes.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.sketches import SIGN_WORD_COUNT, SKETCH_LENGTH, Sketches

from warmfm.dataset.arrays import GrowableArray
from warmfm.schemas.vectors import PackedMapping, unpack_mapping


def compute_sketches(vectors: Array) -> Array:
    """Return int8 [n, SKETCH_LENGTH] for `vectors`, float [n, length]. It is a storage format.

    Random signs and a cosine transform spread a vector evenly over all components. That is a
    rotation up to SKETCH_LENGTH components, and a random projection above.
    """
    from scipy.fft import dct  # imported lazily, since most processes never write a vector

    length = vectors.shape[1]
    random_bytes = np.frombuffer(hashlib.shake_128(b"warmfm").digest(length), np.int8)
    signed_vectors = vectors * np.where(random_bytes < 0, -1.0, 1.0)
    rotated = dct(signed_vectors, n=max(length, SKETCH_LENGTH), norm="ortho")
    # Evenly spaced frequencies, since the lowest cannot tell neighboring components apart.
    sampled = rotated[:, np.arange(SKETCH_LENGTH) * rotated.shape[1] // SKETCH_LENGTH]
    maxima = np.abs(sampled).max(axis=1, keepdims=True)
    return np.asarray(np.rint(127 * sampled / np.where(maxima > 0, maxima, 1)), np.int8)


def decode_sketches(sketches: Sketches, item_indices: Array) -> Array:
    """Return float32 [n, SKETCH_LENGTH]: unit vectors, and zeros for items without one."""
    slots = sketches.slots[item_indices]
    return np.asarray(sketches.codes[slots] * sketches.scales[slots, None])


def has_sketch(sketches: Sketches, item_indices: Array | slice | int) -> Array:
    return np.asarray(sketches.scales[sketches.slots[item_indices]] > 0)


class _SketchColumn:
    """The arrays of `Sketches` for one name, and the number of slots that have a sketch."""

    def __init__(self) -> None:
        self.codes = GrowableArray(np.int8, SKETCH_LENGTH)
        self.scales = GrowableArray(np.float32)
        self.signs = GrowableArray(np.uint64, SIGN_WORD_COUNT)
        self.sketch_count = 0

    def grow(self, slot_count: int) -> None:
        for array in self.codes, self.scales, self.signs:
            array.grow(slot_count)

    def write_codes(self, slots: Array, codes: Array) -> Array:
        """Store `codes`, where zeros mean no sketch. Return whether each slot changed (bool)."""
        is_changed = (self.codes.array[slots] != codes).any(axis=1)
        slots = slots[is_changed]
        codes = codes[is_changed]
        norms = np.sqrt(np.einsum("ij,ij->i", codes, codes, dtype=np.int32))
        previous_count = np.count_nonzero(self.scales.array[slots])
        self.sketch_count += int(np.count_nonzero(norms) - previous_count)
        self.codes.array[slots] = codes
        self.scales.array[slots] = (norms > 0) / np.maximum(norms, 1)
        self.signs.array[slots] = np.packbits(codes > 0, axis=1).view(np.uint64)
        return np.asarray(is_changed)


class SketchStore:
    """The sketches of the catalog's records, by vector name and slot."""

    def __init__(self) -> None:
        self._columns: dict[str, _SketchColumn] = {}  # in order of name, in every process
        self._slot_count = 0

    @property
    def names(self) -> list[str]:
        """The names that some record has."""
        return [name for name, column in self._columns.items() if column.sketch_count]

    def iterate_sketches(self, item_slots: Array) -> Iterator[tuple[str, Sketches]]:
        """Yield each of `names` and its arrays. `item_slots` is the catalog's `slots`."""
        for name, column in self._columns.items():
            if column.sketch_count:
                arrays = column.codes.array, column.scales.array, column.signs.array
                yield name, Sketches(item_slots, *arrays)

    def grow(self, slot_count: int) -> None:
        self._slot_count = slot_count
        for column in self._columns.values():
            column.grow(slot_count)

    def write_sketches(self, slots: Array, packed_sketches: Sequence[PackedMapping]) -> Array:
        """Replace all sketches of `slots`, which differ. Return whether each changed (bool)."""
        codes_by_name: defaultdict[str, Array] = defaultdict(
            lambda: np.zeros((len(slots), SKETCH_LENGTH), np.int8)
        )
        for index, packed in enumerate(packed_sketches):
            if packed:
                for name, sketch in unpack_mapping(packed).items():
                    codes_by_name[name][index] = np.frombuffer(sketch, np.int8)
        is_changed = np.zeros(len(slots), bool)
        for name in {*codes_by_name, *self.names}:
            is_changed |= self._ensure_column(name).write_codes(slots, codes_by_name[name])
        return is_changed

    def copy_sketches(self, source: SketchStore, source_slots: Array, slots: Array) -> None:
        for name in source.names:
            codes = source._columns[name].codes.array[source_slots]
            self._ensure_column(name).write_codes(slots, codes)

    def _ensure_column(self, name: str) -> _SketchColumn:
        if name not in self._columns:
            self._columns = dict(sorted((self._columns | {name: _SketchColumn()}).items()))
            self._columns[name].grow(self._slot_count)
        return self._columns[name]
