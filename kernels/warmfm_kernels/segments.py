"""Variable-length segments of one array, which are rewritten in place where they fit.

The arrays may be mapped copy-on-write, so an element is written only if its value changes.
"""

import numpy as np

from warmfm_kernels.jit import Array, kernel

SEGMENT_DTYPE = np.dtype([("start", np.int64), ("length", np.int32), ("capacity", np.int32)])


@kernel(allocates=False)
def resize_segments(
    segments: Array, indices: Array, lengths: Array, spare_capacity: int, array_size: int
) -> int:
    """Set the lengths of `segments[indices]`, and return the new size of their array.

    A segment that exceeds its capacity moves to the end of the array, without its contents. It
    then gets 50% extra capacity, so that the space it abandons over time stays proportional.
    """
    for position, index in enumerate(indices):
        segment, length = segments[index], lengths[position]
        if length > segment["capacity"]:
            extra_capacity = (length + 1) // 2 if segment["capacity"] else 0
            segment["start"] = array_size
            segment["capacity"] = length + extra_capacity + spare_capacity
            array_size += segment["capacity"]
        if length != segment["length"]:
            segment["length"] = length
    return array_size


@kernel(allocates=False)
def write_segments(segments: Array, indices: Array, source: Array, target: Array) -> None:
    """Copy `source`, the concatenated contents of `segments[indices]`, into `target`."""
    offset = 0
    for index in indices:
        start, length = segments[index]["start"], segments[index]["length"]
        new_values, old_values = source[offset : offset + length], target[start : start + length]
        difference_count = 0
        for position in range(length):
            difference_count += new_values[position] != old_values[position]
        if difference_count:
            for position in range(length):
                old_values[position] = new_values[position]
        offset += length


@kernel
def read_segments(segments: Array, indices: Array, source: Array) -> Array:
    """Return the concatenated contents of `segments[indices]` in `source`."""
    size = 0
    for index in indices:
        size += segments[index]["length"]
    result = np.empty(size, source.dtype)
    offset = 0
    for index in indices:
        start, length = segments[index]["start"], segments[index]["length"]
        values, target = source[start : start + length], result[offset : offset + length]
        for position in range(length):
            target[position] = values[position]
        offset += length
    return result
