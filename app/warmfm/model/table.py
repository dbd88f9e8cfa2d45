"""The embedding table of user features or of item features."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from warmfm_kernels.adagrad import initialize_rows
from warmfm_kernels.jit import Array
from warmfm_kernels.simd import LANES, allocate_aligned


class Table:
    """One row for each feature: a vector, a bias, and their Adagrad accumulators."""

    def __init__(self, components: int, seed: int) -> None:
        self.components = components
        self.width = -(-components // LANES) * LANES
        self._seed = seed
        self._length = 0
        self._memory = allocate_aligned((0, 2 * self.width + LANES))

    def __len__(self) -> int:
        return self._length

    @property
    def array(self) -> Array:
        """float32 [rows, 2 * width + LANES] in the kernels' layout: a view, valid until growth."""
        return self._memory[: self._length]

    def grow(self, rows: int) -> None:
        """Extend to at least `rows` rows. A new row depends only on the seed and on its index."""
        if rows <= self._length:
            return
        if rows > len(self._memory):
            self._reallocate_memory(max(rows, len(self._memory) * 3 // 2))
        initialize_rows(self._memory, self._length, int(rows), self.components, self._seed)
        self._length = int(rows)

    def read(self, rows: ArrayLike) -> tuple[Array, Array]:
        """Return copies of the values and accumulators, float32 [n, components + 1], bias last."""
        parameter_rows = self._validate_rows(rows)
        table = self.array
        k = self.components
        width = self.width
        values = np.column_stack([table[parameter_rows, :k], table[parameter_rows, width]])
        vector_accumulators = table[parameter_rows, width + LANES : width + LANES + k]
        return values, np.column_stack([vector_accumulators, table[parameter_rows, width + 1]])

    def write(self, rows: ArrayLike, values: Array, accumulators: Array) -> None:
        """The inverse of `read`."""
        parameter_rows = self._validate_rows(rows)
        table = self.array
        k = self.components
        width = self.width
        shape = len(parameter_rows), k + 1
        if not values.shape == accumulators.shape == shape:
            raise ValueError(f"values and accumulators must have the shape {shape}")
        table[parameter_rows, :k] = values[:, :k]
        table[parameter_rows, width] = values[:, k]
        table[parameter_rows, width + LANES : width + LANES + k] = accumulators[:, :k]
        table[parameter_rows, width + 1] = accumulators[:, k]

    def _validate_rows(self, rows: ArrayLike) -> Array:
        parameter_rows = np.asarray(rows, np.intp)
        if ((parameter_rows < 0) | (parameter_rows >= self._length)).any():
            raise IndexError(f"the table has {self._length} rows")
        return parameter_rows

    def _reallocate_memory(self, capacity: int) -> None:
        memory = allocate_aligned((capacity, self._memory.shape[1]))
        memory[: self._length] = self.array
        self._memory = memory

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_memory": self.array}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._reallocate_memory(self._length)  # unpickled memory may be unaligned or read-only
