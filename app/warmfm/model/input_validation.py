"""Validation and conversion of callers' matrices, since the kernels check no bounds."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from warmfm_kernels.jit import Array

Matrix = Any
_MAX_MATRIX_SIZE = 2**31 - 2


class CooEntries(NamedTuple):
    """A sparse matrix's stored entries. Duplicates are not summed.

    Attributes:
        shape: the numbers of rows and columns.
        rows: int32 [entries].
        columns: int32 [entries].
        values: float32 [entries].
    """

    shape: tuple[int, int]
    rows: Array
    columns: Array
    values: Array


def validate_coo(name: str, matrix: Matrix) -> CooEntries:
    _check_sparse(name, matrix)
    coo = matrix.tocoo(copy=False)
    rows = validate_indices(f"the rows of {name}", coo.row, coo.shape[0])
    columns = validate_indices(f"the columns of {name}", coo.col, coo.shape[1])
    return CooEntries(coo.shape, rows, columns, _validate_finite(name, coo.data))


def align_sample_weights(interactions: CooEntries, sample_weight: Matrix) -> Array:
    """Return `sample_weight` in the order of the entries of `interactions`, float32 [entries]."""
    weights = validate_coo("sample_weight", sample_weight)
    check_shape("sample_weight", weights.shape, interactions.shape)
    if (weights.values < 0).any():
        raise ValueError("sample_weight must not be negative")
    has_same_rows = np.array_equal(weights.rows, interactions.rows)
    if has_same_rows and np.array_equal(weights.columns, interactions.columns):
        return weights.values
    interaction_indices = _compute_flat_indices(interactions)
    weight_indices = _compute_flat_indices(weights)
    interaction_order = np.argsort(interaction_indices, kind="stable")
    weight_order = np.argsort(weight_indices, kind="stable")
    if not np.array_equal(interaction_indices[interaction_order], weight_indices[weight_order]):
        raise ValueError("sample_weight must have one entry for each entry of interactions")
    return weights.values[weight_order[np.argsort(interaction_order)]]


def validate_csr(name: str, matrix: Matrix) -> tuple[Array, Array, Array]:
    """Return a matrix's CSR indptr (int32), indices (int32) and values (float32)."""
    _check_sparse(name, matrix)
    csr = matrix.tocsr(copy=False)
    indices = validate_indices(f"the columns of {name}", csr.indices, csr.shape[1])
    indptr = validate_indices(f"the row pointers of {name}", csr.indptr, len(indices) + 1)
    return indptr, indices, _validate_finite(name, csr.data)


def validate_indices(name: str, values: ArrayLike, bound: int) -> Array:
    """Return `values` as int32 [n], checked to be in [0, bound). `name` is for error messages."""
    array = np.atleast_1d(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be an integer or a list of integers")
    if array.size and not 0 <= array.min() <= array.max() < bound:
        invalid_index = array.min() if array.min() < 0 else array.max()
        raise ValueError(f"{name} must be at least 0 and below {bound}, not {invalid_index}")
    return _require_contiguous(array, np.int32)


def validate_mask(name: str, values: ArrayLike, length: int) -> Array:
    array = np.asarray(values)
    if array.dtype != bool or array.shape != (length,):
        raise ValueError(f"{name} must be an array of {length} booleans, one for each item")
    return array


def validate_positive_weights(name: str, values: ArrayLike, length: int) -> Array:
    array = _validate_finite(name, np.asarray(values))
    if array.shape != (length,) or (array <= 0).any():
        raise ValueError(f"{name} must be an array of {length} positive numbers, one for each item")
    return array


def check_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(f"{name} must have the interactions' shape {expected}, not {shape}")


def _compute_flat_indices(matrix: CooEntries) -> Array:
    return matrix.rows.astype(np.int64) * matrix.shape[1] + matrix.columns


def _check_sparse(name: str, matrix: Matrix) -> None:
    if not sparse.issparse(matrix) or matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a two-dimensional SciPy sparse matrix of real numbers")
    if max(*matrix.shape, matrix.nnz) > _MAX_MATRIX_SIZE:
        raise ValueError(f"{name} may have at most {_MAX_MATRIX_SIZE} rows, columns and entries")


def _validate_finite(name: str, values: Array) -> Array:
    with np.errstate(over="ignore"):
        floats = _require_contiguous(values, np.float32)
    if not np.isfinite(floats).all():
        raise ValueError(f"{name} holds NaN, infinity or a value too large for float32")
    return floats


def _require_contiguous(values: Array, dtype: type) -> Array:
    """A read-only or strided array would make Numba compile every kernel again."""
    return np.require(values, dtype, ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED", "ENSUREARRAY"])
