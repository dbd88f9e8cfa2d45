"""An array of variable-length segments that can be rewritten in place."""

import numpy as np
from numpy.typing import DTypeLike
from warmfm_kernels.jit import Array
from warmfm_kernels.segments import SEGMENT_DTYPE, read_segments, resize_segments, write_segments

from warmfm.dataset.arrays import GrowableArray


class SegmentedArray:
    """A segment that outgrows its capacity moves to the end of `values`, and leaves a gap.

    In every method, `indices` is int64 [n] and `lengths` is int64 [n].

    Attributes:
        segments: SEGMENT_DTYPE [segments], ranges in `values`. A new segment is empty.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self.segments = GrowableArray(SEGMENT_DTYPE)
        self.values = GrowableArray(dtype)

    def get_lengths(self, indices: Array) -> Array:
        return self.segments.array["length"][indices].astype(np.int64)

    def read_segments(self, indices: Array) -> Array:
        """Return the concatenated contents of the segments at `indices`."""
        return read_segments(self.segments.array, indices, self.values.array)

    def resize_segments(self, indices: Array, lengths: Array, spare_capacity: int = 0) -> None:
        """Set the lengths of segments. One that moves loses its contents."""
        size = len(self.values)
        self.values.grow(
            resize_segments(self.segments.array, indices, lengths, spare_capacity, size)
        )

    def write_segments(
        self, indices: Array, lengths: Array, values: Array, spare_capacity: int = 0
    ) -> None:
        """Replace the segments at `indices` with `values`, their concatenated contents."""
        self.resize_segments(indices, lengths, spare_capacity)
        write_segments(self.segments.array, indices, values, self.values.array)


def get_segment_pairs(slots: Array) -> Array:
    """Return the indices 2s and 2s + 1 for each s of `slots`, in that order (int64)."""
    indices = (2 * slots.astype(np.int64)).repeat(2)
    indices[1::2] += 1
    return indices
