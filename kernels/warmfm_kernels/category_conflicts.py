"""Finds the words that items of different categories share."""

import numpy as np

from warmfm_kernels.content import CsrMatrix
from warmfm_kernels.jit import Array, kernel

# The roles of parameter rows.
UNCLASSIFIED = 0
WORD = 1
CATEGORY = 2
OTHER = 3


@kernel
def compute_conflicting_word_cosines(content: CsrMatrix, roles: Array, scratch: Array) -> Array:
    """Compare the last row of `content` with each other row, and return float32 [rows - 1].

    The result is the words' part of the cosine if both rows have a category and share none, and
    otherwise 0. `roles` is uint8 [entries]. `scratch` is int32 [parameter rows], zero on entry and
    on return.
    """
    row_count = len(content.indptr) - 2
    query_entries = range(content.indptr[row_count], content.indptr[row_count + 1])
    query_has_category = False
    for entry in query_entries:
        scratch[content.parameter_rows[entry]] = entry + 1
        query_has_category |= roles[entry] == CATEGORY
    cosines = np.zeros(row_count, np.float32)
    for row in range(row_count):
        has_category = shares_category = False
        cosine = np.float32(0)
        for entry in range(content.indptr[row], content.indptr[row + 1]):
            query_entry = scratch[content.parameter_rows[entry]] - 1
            if roles[entry] == CATEGORY:
                has_category = True
                shares_category |= query_entry >= 0
            elif roles[entry] == WORD and query_entry >= 0:
                cosine += content.values[entry] * content.values[query_entry]
        if query_has_category and has_category and not shares_category:
            cosines[row] = cosine
    for entry in query_entries:
        scratch[content.parameter_rows[entry]] = 0
    return cosines
