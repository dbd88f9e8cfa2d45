"""The ranking inputs that depend on the item alone."""

import numpy as np

from warmfm_kernels.jit import Array, kernel
from warmfm_kernels.popularity import AGE_COLUMN, COLD_LOG_PRIOR, POPULARITY_COLUMN, TRENDING_COLUMN


@kernel(allocates=False)
def write_popularity_inputs(
    item_statistics: Array, cold_item_offset: float, candidates: Array, out: Array
) -> None:
    """Write the inputs of `PopularitySignal` for `candidates` (int32 [n]) to `out`, [n, 7].

    `item_statistics` is float32 [items, ITEM_STATISTICS_WIDTH].
    """
    for index, item in enumerate(candidates):
        statistics = item_statistics[item]
        is_cold = np.float32(statistics[POPULARITY_COLUMN] == 0)
        out[index, 0] = statistics[POPULARITY_COLUMN]
        out[index, 1] = statistics[TRENDING_COLUMN]
        out[index, 2] = statistics[TRENDING_COLUMN + 1]
        out[index, 3] = statistics[TRENDING_COLUMN + 2]
        out[index, 4] = statistics[AGE_COLUMN]
        out[index, 5] = (statistics[COLD_LOG_PRIOR] + np.float32(cold_item_offset)) * is_cold
        out[index, 6] = is_cold
