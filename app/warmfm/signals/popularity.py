"""A candidate's total and decayed counts, its age, and the corrections for cold items."""

import math

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.popularity_signal import write_popularity_inputs

from warmfm.retrieval.query import UserQuery
from warmfm.signals.base import BASELINE_GROUP, RankingInput, Signal

# float64 [2, knots]: log(cold mass / warm item count), and the score offset of cold items at it.
NEW_ITEM_OFFSETS_ARTIFACT = "cold_start_calibration"
# float64 [2]: a log position, and a further offset for the cold items created up to it.
UNSOLD_ITEM_OFFSET_ARTIFACT = "unsold_item_offset"
MIN_RELATIVE_COLD_MASS = 1e-5
# The `signals` of the two non-personalized baselines.
POPULAR_WEIGHTS = {"counts": 1.0}
TRENDING_WEIGHTS = {"trending": 1.0, "counts": 0.01}

_OFFSET_COLUMN = 5
_IS_COLD_COLUMN = 6


class PopularitySignal(Signal):
    inputs = (
        RankingInput("counts", "counts", 0.5),
        RankingInput("trending_short", "trending", 0.05),
        RankingInput("trending", "trending", 0.1),
        RankingInput("trending_long", "trending", 0.1),
        RankingInput("age", "age", -0.03),
        RankingInput("cold_start_offset", BASELINE_GROUP, 1.0),
        RankingInput("is_cold_item", BASELINE_GROUP),
    )

    def compute_inputs(self, query: UserQuery, candidates: Array, out: Array) -> None:
        item_statistics = self._cache.item_statistics.array
        write_popularity_inputs(item_statistics, self._get_cold_item_offset(), candidates, out)
        if (unsold_offset := self._artifacts.get(UNSOLD_ITEM_OFFSET_ARTIFACT)) is not None:
            last_position, offset = unsold_offset
            created_positions = self._model_view.dataset.items.metadata["created_position"]
            is_unsold = out[:, _IS_COLD_COLUMN] * (created_positions[candidates] <= last_position)
            out[:, _OFFSET_COLUMN] += offset * is_unsold

    def _get_cold_item_offset(self) -> float:
        calibration = self._artifacts.get(NEW_ITEM_OFFSETS_ARTIFACT)
        if calibration is None:
            return 0.0
        relative_mass = self._cache.cold_mass / max(self._model_view.popularity.warm_item_count, 1)
        log_mass = math.log(max(relative_mass, MIN_RELATIVE_COLD_MASS))
        return float(np.interp(log_mass, calibration[0], calibration[1]))
