"""Arrays that grow in amortized constant time per row, and arrays of indices."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from warmfm_kernels.jit import Array
from warmfm_kernels.simd import allocate_aligned

NO_INDICES = np.empty(0, np.int32)


def concatenate_indices(index_arrays: Iterable[Array]) -> Array:
    """Like `np.concatenate` for int32 arrays, of which there may be none."""
    return np.concatenate([NO_INDICES, *index_arrays])


def deduplicate_in_order(values: Array) -> Array:
    """Return the distinct values in order of first occurrence, which is equal in every process."""
    return np.asarray(values[np.sort(np.unique(values, return_index=True)[1])])


class GrowableArray:
    """`array` is a view of the rows in use. Growth replaces it, so do not cache the view."""

    def __init__(self, dtype: DTypeLike, *row_shape: int, fill_value: Any = 0) -> None:
        self._buffer = np.zeros((0, *row_shape), dtype)
        self.fill_value = fill_value
        self.array: Array = self._buffer

    @classmethod
    def from_buffer(cls, buffer: Array, length: int, fill_value: Any = 0) -> Self:
        """Adopt `buffer`, whose first `length` rows are in use and whose other rows are zero."""
        growable = cls(buffer.dtype, fill_value=fill_value)
        growable._buffer = buffer
        growable.array = buffer[:length]
        return growable

    def __len__(self) -> int:
        return len(self.array)

    def reserve(self, size: int) -> Array:
        """Make room for at least `size` rows, and return the whole buffer."""
        if size > len(self._buffer):
            # Untouched pages are not resident, so the spare capacity costs no memory.
            length = len(self.array)
            shape = size + size // 2, *self.array.shape[1:]
            self._buffer = allocate_aligned(shape, self.array.dtype)
            self._buffer[:length] = self.array
            self.array = self._buffer[:length]
        return self._buffer

    def grow(self, size: int) -> Array:
        """Extend to at least `size` rows, filled with `fill_value`, and return `array`."""
        length = len(self.array)
        if size > length:
            self.array = self.reserve(size)[:size]
            if self.fill_value:
                self.array[length:] = self.fill_value
        return self.array

    def extend(self, rows: ArrayLike) -> None:
        new_rows = np.asarray(rows, self.array.dtype)
        length = len(self.array)
        self.grow(length + len(new_rows))[length:] = new_rows
