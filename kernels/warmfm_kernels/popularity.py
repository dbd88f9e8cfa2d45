"""Item popularity: total and exponentially decayed sums of interaction weights."""

import numpy as np

from warmfm_kernels.jit import Array, kernel

HALF_LIVES = (0.001, 0.01, 0.1)  # in ticks; a model's training log spans one tick
# Columns of the counters: the total, one decayed sum per half-life, and the tick that those sums
# are decayed to.
TOTAL_COLUMN = 0
DECAYED_COLUMN = 1
TICK_COLUMN = 4
COUNTER_WIDTH = 5
MAX_COLD_TOTAL = 1e-3  # above 0, because subtracting weights leaves rounding errors


@kernel(allocates=False)
def update_counters(
    counters: Array, item_indices: Array, ticks: Array, weight_deltas: Array
) -> int:
    """Add weights to items' counters. A negative delta undoes an earlier one.

    Args:
        counters: float64 [items, COUNTER_WIDTH], updated in place.
        item_indices: int32 [n].
        ticks: float64 [n]. An entry with -inf changes only the total.
        weight_deltas: float32 [n].

    Returns:
        The change in the number of warm items, those with a total above MAX_COLD_TOTAL.
    """
    warm_count_change = 0
    for entry, item in enumerate(item_indices):
        warm_count_change -= counters[item, TOTAL_COLUMN] > MAX_COLD_TOTAL
        counters[item, TOTAL_COLUMN] += weight_deltas[entry]
        warm_count_change += counters[item, TOTAL_COLUMN] > MAX_COLD_TOTAL
        if ticks[entry] == -np.inf:
            continue
        elapsed_ticks = ticks[entry] - counters[item, TICK_COLUMN]
        for half_life_index, half_life in enumerate(HALF_LIVES):
            decay = np.exp2(-abs(elapsed_ticks) / half_life)
            old_sum = counters[item, DECAYED_COLUMN + half_life_index]
            if elapsed_ticks > 0:
                new_sum = old_sum * decay + weight_deltas[entry]
            else:
                new_sum = old_sum + weight_deltas[entry] * decay
            counters[item, DECAYED_COLUMN + half_life_index] = new_sum
        counters[item, TICK_COLUMN] = max(counters[item, TICK_COLUMN], ticks[entry])
    return warm_count_change


# Columns of the item statistics that ranking reads. One row is half a cache line.
BIAS_COLUMN = 0
NORM_COLUMN = 1
POPULARITY_COLUMN = 2
TRENDING_COLUMN = 3
AGE_COLUMN = 6
COLD_LOG_PRIOR = 7
ITEM_STATISTICS_WIDTH = 8
# an undated item has the maximum age
MIN_AGE_TICKS = 1e-4
MAX_AGE_TICKS = 2.0


@kernel(allocates=False)
def write_item_statistics(
    counters: Array,
    item_indices: Array,
    first_seen_ticks: Array,
    current_tick: float,
    item_statistics: Array,
) -> None:
    """Write the popularity, trending and age statistics of items, on a logarithmic scale.

    Args:
        counters: float64 [items, COUNTER_WIDTH].
        item_indices: int32 [n].
        first_seen_ticks: float64 [n], -inf for an undated item.
        current_tick: the present on the activity clock.
        item_statistics: float32 [items, ITEM_STATISTICS_WIDTH], the output.
    """
    for index, item in enumerate(item_indices):
        total = counters[item, TOTAL_COLUMN]
        log_total = np.log1p(np.float32(total)) if total > MAX_COLD_TOTAL else 0
        item_statistics[item, POPULARITY_COLUMN] = log_total
        for half_life_index, half_life in enumerate(HALF_LIVES):
            elapsed_half_lives = (current_tick - counters[item, TICK_COLUMN]) / half_life
            stored_sum = counters[item, DECAYED_COLUMN + half_life_index]
            trending = np.float32(0)
            if elapsed_half_lives < 30 and stored_sum > 1e-6:
                decayed_sum = np.float32(stored_sum) * np.exp2(np.float32(-elapsed_half_lives))
                trending = np.log1p(np.float32(4) * decayed_sum)
            item_statistics[item, TRENDING_COLUMN + half_life_index] = trending
        age = min(current_tick - first_seen_ticks[index], MAX_AGE_TICKS) + MIN_AGE_TICKS
        item_statistics[item, AGE_COLUMN] = np.log(np.float32(age / MAX_AGE_TICKS))
