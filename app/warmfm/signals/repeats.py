"""Whether a user will have one of their own items again."""

import numpy as np
from warmfm_kernels.interactions import EFFECTIVE_POSITIVE
from warmfm_kernels.jit import Array
from warmfm_kernels.repeat_signal import summarize_items, write_repeat_inputs

from warmfm.retrieval.generators import CandidateProposal
from warmfm.retrieval.query import UserQuery
from warmfm.signals.base import RankingInput, Signal, SignalTrainingData

# float32 [item parameter rows]: the log of an item's repeat rate over that of all items. A model
# whose log had no repeats lacks it, and all inputs are then 0.
REPEAT_LIFTS_ARTIFACT = "repeat_lifts"

_MIN_REPEAT_FRACTION = 0.005  # of the pairs of a user and an item
_MIN_REPEATED_PAIRS = 20
_PRIOR_REPEATED_PAIRS = 3  # smooths the repeat rate of an item with few users


class RepeatSignal(Signal):
    inputs = (
        RankingInput("repeats", "repeats", 0.5),
        RankingInput("is_own_item", "repeats"),
        RankingInput("is_last_item", "repeats"),
        RankingInput("decayed_repeat_count", "repeats"),
        RankingInput("decayed_session_share", "repeats"),
        RankingInput("session_share_since_first", "repeats"),
        RankingInput("log_sessions_since_last", "repeats"),
        RankingInput("log_time_since_last", "repeats"),
        RankingInput("elapsed_interval_fraction", "repeats"),
        RankingInput("log_last_type_weight", "repeats"),
        RankingInput("item_repeat_lift", "repeats"),
        RankingInput("user_repeat_rate", "repeats"),
        RankingInput("log_session_count", "repeats"),
    )

    @classmethod
    def fit_artifacts(cls, data: SignalTrainingData) -> dict[str, Array]:
        model_view = data.model_view
        events = model_view.dataset.interactions.events
        is_ordered = events["time"] > model_view.popularity.ordered_since
        events = events[is_ordered & (events["flags"] & EFFECTIVE_POSITIVE > 0)]
        pairs = events["item"].astype(np.int64) << 32 | events["user"]
        pairs, event_counts = np.unique(pairs, return_counts=True)
        is_repeated = event_counts > 1
        min_count = max(_MIN_REPEATED_PAIRS, _MIN_REPEAT_FRACTION * len(pairs))
        if is_repeated.sum() < min_count and not model_view.metadata.return_types:
            return {}
        parameter_rows = model_view.item_encoder.id_rows.array[pairs >> 32]
        has_row = parameter_rows >= 0
        repeated_counts = np.bincount(parameter_rows[has_row], is_repeated[has_row])
        expected_counts = np.bincount(parameter_rows[has_row]) * is_repeated.mean()
        lifts = np.log(
            (repeated_counts + _PRIOR_REPEATED_PAIRS) / (expected_counts + _PRIOR_REPEATED_PAIRS)
        )
        return {REPEAT_LIFTS_ARTIFACT: lifts.astype(np.float32)}

    def propose_candidates(
        self, query: UserQuery, k: int, score_adjustments: Array
    ) -> CandidateProposal | None:
        if REPEAT_LIFTS_ARTIFACT not in self._artifacts:
            return None
        item_indices, _, scores, _ = self._summarize_items(query)
        return CandidateProposal(item_indices, scores, k)

    def compute_inputs(self, query: UserQuery, candidates: Array, out: Array) -> None:
        if REPEAT_LIFTS_ARTIFACT not in self._artifacts:
            out[:] = 0
            return
        item_indices, summaries, _, session_count = self._summarize_items(query)
        write_repeat_inputs(
            item_indices,
            summaries,
            session_count,
            self._artifacts[REPEAT_LIFTS_ARTIFACT],
            self._model_view.item_encoder.id_rows.array,
            candidates,
            self._model_view.dataset.interactions.arrays.item_scratch,
            out,
        )

    def compute_history_terms(self, query: UserQuery, candidates: Array) -> dict[str, Array]:
        return {"repeats": candidates[:, None] == query.history.item_indices}

    def _summarize_items(self, query: UserQuery) -> tuple[Array, Array, Array, int]:
        if RepeatSignal not in query.signal_cache:
            item_scratch = self._model_view.dataset.interactions.arrays.item_scratch
            summary = summarize_items(query.sequence, query.current_time, item_scratch)
            query.signal_cache[RepeatSignal] = summary
        result: tuple[Array, Array, Array, int] = query.signal_cache[RepeatSignal]
        return result
