"""The sparsity pattern of a SciPy matrix, in the dtypes that kernels take."""

from typing import Any, NamedTuple

import numpy as np

from warmfm_kernels.jit import Array


class CsrPattern(NamedTuple):
    """The sparsity pattern of a CSR matrix: row r is indices[indptr[r]:indptr[r + 1]].

    Attributes:
        indptr: int64 [rows + 1].
        indices: int32 [entries].
    """

    indptr: Array
    indices: Array


def build_csr_pattern(matrix: Any) -> CsrPattern:
    """Return the pattern of a CSR matrix, or that of the transpose of a CSC matrix."""
    return CsrPattern(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False))
