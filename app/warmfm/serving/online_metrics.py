"""The hit rate at 10 on live interactions, for the model and for the trending baseline."""

import time
from collections import deque

import numpy as np
from warmfm_kernels.interactions import POSITIVE_TYPE

from warmfm.recommender.pipeline import Recommender
from warmfm.schemas.event_log import InteractionColumns, pack_names
from warmfm.schemas.requests import RecommendationRequest
from warmfm.signals.popularity import TRENDING_WEIGHTS

_TOP_K = 10
_WINDOW_SIZE = 1_000
_MAX_INTERACTION_AGE_SECONDS = 3_600
_COOLDOWN_FACTOR = 100  # multiplies the duration of a sample


class HitRateMonitor:
    def __init__(self) -> None:
        self._hits: deque[tuple[bool, bool]] = deque(maxlen=_WINDOW_SIZE)
        self._next_sample_time = 0.0

    def record_sample(self, recommender: Recommender, interactions: InteractionColumns) -> None:
        """Sample the first of `interactions`. Call this before they are applied to the dataset."""
        start_time = time.monotonic()
        dataset = recommender.dataset
        is_recent = interactions.times[0] > time.time() - _MAX_INTERACTION_AGE_SECONDS
        if start_time < self._next_sample_time or not is_recent:
            return
        user_id, item_id, type_name = (
            names.partition(b"\0")[0].decode()
            for names in (interactions.user_ids, interactions.item_ids, interactions.types)
        )
        item_index = dataset.items.ids.find_index(item_id)
        type_table = dataset.interaction_types
        flags = type_table.compute_flags(
            type_table.encode_types(pack_names([type_name])),
            interactions.values[:1].astype(np.float32),
            interactions.is_expired[:1],
        )
        if item_index < 0 or not flags[0] & POSITIVE_TYPE:
            return
        request = RecommendationRequest.model_construct(user_id=user_id, n=_TOP_K)
        result = recommender.rank_items(request)
        if item_index not in result.query.excluded_items:
            trending_request = request.model_copy(update={"signals": TRENDING_WEIGHTS})
            trending_items = recommender.rank_items(trending_request).items.item_indices
            is_hit = item_index in result.items.item_indices
            self._hits.append((is_hit, item_index in trending_items))
        self._next_sample_time = start_time + _COOLDOWN_FACTOR * (time.monotonic() - start_time)

    def get_summary(self) -> dict[str, float] | None:
        if not self._hits:
            return None
        model_hit_rate, trending_hit_rate = (
            sum(hits) / len(hits) for hits in zip(*self._hits, strict=True)
        )
        return {"warmfm": model_hit_rate, "trending": trending_hit_rate, "samples": len(self._hits)}
