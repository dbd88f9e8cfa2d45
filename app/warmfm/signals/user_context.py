"""Properties of the user. They are equal for all candidates, and modulate the other inputs."""

import math

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.sessions import MAX_SESSION_GAP_SECONDS

from warmfm.retrieval.query import UserQuery
from warmfm.signals.base import BASELINE_GROUP, RankingInput, Signal


class UserContextSignal(Signal):
    inputs = (
        RankingInput("is_cold_user", BASELINE_GROUP),
        RankingInput("has_no_embedding", BASELINE_GROUP),
        RankingInput("log_history_length", BASELINE_GROUP),
        RankingInput("mean_history_popularity", BASELINE_GROUP),
        RankingInput("log_idle_time", BASELINE_GROUP),
        RankingInput("log_session_length", BASELINE_GROUP),
        RankingInput("log_time_since_session", BASELINE_GROUP),
        RankingInput("log_newest_type_weight", BASELINE_GROUP),
    )

    def compute_inputs(self, query: UserQuery, candidates: Array, out: Array) -> None:
        history_length = len(query.history.item_indices)
        values = (
            not history_length,
            not query.has_embedding,
            math.log1p(history_length),
            query.mean_history_popularity,
            self._model_view.popularity.compute_log_idle_time(query.last_event_time),
            *_describe_last_session(query),
        )
        out[:] = np.array(values, np.float32)


def _describe_last_session(query: UserQuery) -> tuple[float, float, float]:
    """Return the logs of its length, of its age and of its last event's type weight."""
    sequence = query.sequence
    session_length = len(sequence.times) - query.session_start
    if not session_length:
        return 0, 0, 0
    age = max(query.current_time - float(sequence.times[-1]), 0)
    return (
        math.log1p(session_length),
        math.log(max(age / MAX_SESSION_GAP_SECONDS, 1)),
        math.log(sequence.type_weights[-1]),
    )
