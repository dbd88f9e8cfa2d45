"""Scalar functions that the signal kernels inline."""

import numpy as np

from warmfm_kernels.jit import Array, inline


@inline
def signed_log1p(value: np.float32) -> np.float32:
    """Return sign(value) * log(1 + |value|): linear near zero and logarithmic far from it."""
    if value == 0:
        return np.float32(0)
    return np.float32(np.copysign(np.log(np.float32(1) + abs(value)), value))


@inline
def dot(left: Array, right: Array) -> np.float32:
    result = np.float32(0)
    for column in range(len(left)):
        result += left[column] * right[column]
    return result
