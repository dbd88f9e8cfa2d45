"""The strategies `buy_again` and `recently_viewed`, which list a user's own items."""

import numpy as np
from warmfm_kernels.event_sequence import EventSequence
from warmfm_kernels.jit import Array
from warmfm_kernels.popularity import TRENDING_COLUMN
from warmfm_kernels.repeat_signal import summarize_items
from warmfm_kernels.typed_events import read_typed_events

from warmfm.dataset.arrays import deduplicate_in_order
from warmfm.schemas.requests import RecommendationRequest
from warmfm.schemas.timestamps import SECONDS_PER_DAY
from warmfm.signals.repeats import REPEAT_LIFTS_ARTIFACT
from warmfm.strategies.base import Ranker, Strategy
from warmfm.strategies.relevance import Relevance, RelevanceRanker

MAX_EVENT_COUNT = 10_000  # the newest purchases or views that are read
_VIEW_TYPES = ("view", "click")
_OTHER_BUILT_IN_TYPES = ("like", "cart", "purchase", "rating", "dislike")

_PRIOR_ORDER_COUNT = 0.3  # keeps an item of long ago from being ruled out
_LINE_COUNT_WEIGHT = 0.5
_TRENDING_WEIGHTS = np.array([0, 0.2, 0.2], np.float32)  # by half-life; they follow the seasons
_REGULARITY_WEIGHT_WITH_MODEL = 0.25  # the ranking model has learned most of it
_DUE_WEIGHT = 1.5
_MIN_DUE_FRACTION = 0.1
_MIN_INTERVAL_SECONDS = 3_600


class _OwnItemsStrategy(Strategy):
    def _read_events(
        self, user_id: str | None, type_names: list[str], *, skips_retracted: bool
    ) -> tuple[Array, Array]:
        """Return the result of `read_typed_events`."""
        type_indices = self._dataset.interaction_types.indices
        return read_typed_events(
            self._dataset.interactions.arrays,
            self._dataset.users.ids.find_index(user_id),
            sum(1 << index for name, index in type_indices.items() if name in type_names),
            skips_retracted,
            MAX_EVENT_COUNT,
        )


class RecentlyViewedStrategy(_OwnItemsStrategy):
    def create_ranker(self, request: RecommendationRequest) -> Ranker:
        # A site can name its views anything, such as `play` or `read`.
        own_types = [
            name
            for name, entry in self._dataset.settings.types.items()
            if entry.weight > 0 and name not in _OTHER_BUILT_IN_TYPES
        ]
        stored_items, _ = self._read_events(
            request.user_id, [*_VIEW_TYPES, *own_types], skips_retracted=False
        )
        session_items = self._dataset.find_history_items(request.history or [])
        item_indices = deduplicate_in_order(np.concatenate([stored_items, session_items])[::-1])
        scores = np.log(1 / np.arange(1, len(item_indices) + 1, dtype=np.float32))
        relevance = Relevance("recently_viewed", item_indices, scores)
        return RelevanceRanker(
            self._context, request, self._context.build_query_including_seen(request), relevance
        )


class BuyAgainStrategy(_OwnItemsStrategy):
    """The user's own rhythm needs no training. The ranking model joins once it knows repeats."""

    def create_ranker(self, request: RecommendationRequest) -> Ranker:
        query = self._context.build_query_including_seen(request)
        item_indices, times = self._read_events(request.user_id, ["purchase"], skips_retracted=True)
        is_dated = times > -np.inf
        now = float(times.max(initial=query.current_time)) if is_dated.any() else 0.0
        # Undated purchases count as one order before all others.
        times[~is_dated] = times.min(where=is_dated, initial=now) - SECONDS_PER_DAY
        item_indices, summaries, _, order_count = summarize_items(
            EventSequence(item_indices, np.ones(len(times), np.float32), times),
            now,
            self._dataset.interactions.arrays.item_scratch,
        )
        scores = self._score_regularity(item_indices, summaries)
        has_model = REPEAT_LIFTS_ARTIFACT in self._context.artifacts
        if has_model:
            scores *= _REGULARITY_WEIGHT_WITH_MODEL
        if order_count > 1:
            scores += _DUE_WEIGHT * _score_due_dates(summaries, order_count)
        relevance = Relevance("buy_again", item_indices, scores)
        return RelevanceRanker(self._context, request, query, relevance, float(has_model))

    def _score_regularity(self, item_indices: Array, summaries: Array) -> Array:
        """Return float32 [n]. It decays by orders and not by time, so a pause changes nothing."""
        statistics = self._context.cache.item_statistics.array
        trending = statistics[item_indices, TRENDING_COLUMN : TRENDING_COLUMN + 3]
        return np.asarray(
            np.log(summaries["decayed_session_count"] + _PRIOR_ORDER_COUNT)
            + _LINE_COUNT_WEIGHT * np.log(summaries["event_count"])
            + trending @ _TRENDING_WEIGHTS
        )


def _score_due_dates(summaries: Array, order_count: int) -> Array:
    """Return the log of the fraction of each item's interval that is over at the next order.

    `summaries` is ITEM_SUMMARY_DTYPE [n], whose sessions are the user's `order_count` orders. The
    result, float32 [n], shrinks to 0 for an item with few purchases, whose interval is uncertain.
    """
    ages = summaries["newest_age"]
    order_interval = (summaries["oldest_age"].max() - ages.min()) / (order_count - 1)
    ages_at_next_order = ages + max(order_interval - ages.min(), 0)
    interval_counts = summaries["session_count"] - 1
    intervals = (summaries["oldest_age"] - ages) / np.maximum(interval_counts, 1)
    fractions = ages_at_next_order / (intervals + _MIN_INTERVAL_SECONDS)
    confidences = interval_counts / (interval_counts + 2)
    return np.asarray(confidences * np.log(np.clip(fractions, _MIN_DUE_FRACTION, 1)))
