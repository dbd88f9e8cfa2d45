"""How often, how recently and how regularly a user has had each of their own items."""

import numpy as np

from warmfm_kernels.event_sequence import EventSequence
from warmfm_kernels.jit import Array, kernel
from warmfm_kernels.sessions import MAX_SESSION_GAP_SECONDS

EVENT_DECAY = 0.7
SESSION_DECAY = 0.85
SECONDS_PER_DAY = 86_400.0

ITEM_SUMMARY_DTYPE = np.dtype(
    [
        ("event_count", np.float32),
        ("decayed_event_count", np.float32),
        ("session_count", np.float32),
        ("decayed_session_count", np.float32),
        ("last_type_weight", np.float32),
        # Sessions are numbered from the newest, which is 0.
        ("newest_session", np.int32),
        ("oldest_session", np.int32),
        ("newest_age", np.float32),  # seconds
        ("oldest_age", np.float32),
    ]
)


@kernel
def summarize_items(
    sequence: EventSequence, now: float, item_scratch: Array
) -> tuple[Array, Array, Array, int]:
    """Summarize the events of `sequence` that have an order, by item.

    `item_scratch` is int32 [items, 2], zero on entry and on return.

    Returns:
        The distinct items, newest first (int32 [n]); their summaries (ITEM_SUMMARY_DTYPE [n]);
        their scores for retrieval (float32 [n]); and the number of sessions.
    """
    item_indices = np.empty(len(sequence.times), np.int32)
    summaries = np.zeros(len(sequence.times), ITEM_SUMMARY_DTYPE)
    item_count = 0
    session = -1
    event_weight = 1.0
    session_weight = 1 / SESSION_DECAY
    previous_age = -np.inf
    for index in range(len(sequence.times) - 1, -1, -1):
        if sequence.times[index] == -np.inf:
            break
        age = max(now - sequence.times[index], 0.0)
        if age - previous_age > MAX_SESSION_GAP_SECONDS:
            session += 1
            session_weight *= SESSION_DECAY
        previous_age = age
        item = sequence.item_indices[index]
        if not item_scratch[item, 0]:
            item_indices[item_count] = item
            summary = summaries[item_count]
            summary.last_type_weight = sequence.type_weights[index]
            summary.newest_session = session
            summary.oldest_session = -1
            summary.newest_age = age
            item_count += 1
            item_scratch[item, 0] = item_count
        summary = summaries[item_scratch[item, 0] - 1]
        summary.event_count += 1
        summary.decayed_event_count += event_weight
        event_weight = event_weight * EVENT_DECAY if event_weight > 1e-6 else 0.0
        if summary.oldest_session != session:
            summary.oldest_session = session
            summary.oldest_age = age
            summary.session_count += 1
            summary.decayed_session_count += session_weight
    scores = np.empty(item_count, np.float32)
    for index in range(item_count):
        item_scratch[item_indices[index], 0] = 0
        scores[index] = summaries[index].decayed_session_count + summaries[index].session_count / 4
    return item_indices[:item_count], summaries[:item_count], scores, session + 1


@kernel(allocates=False)
def write_repeat_inputs(
    item_indices: Array,
    summaries: Array,
    session_count: int,
    repeat_lifts: Array,
    id_rows: Array,
    candidates: Array,
    item_scratch: Array,
    out: Array,
) -> None:
    """Write the inputs of `RepeatSignal` for `candidates` (int32 [n]) to `out`.

    The first three arguments come from `summarize_items`. `repeat_lifts` is float32, by the
    parameter rows that `id_rows` (int32 [items]) maps to.
    """
    event_count = 0.0
    for index, item in enumerate(item_indices):
        item_scratch[item, 0] = index + 1
        event_count += summaries[index].event_count
    user_repeat_rate = (event_count - len(item_indices)) / (event_count + 1)
    total_session_weight = (1 - SESSION_DECAY**session_count) / (1 - SESSION_DECAY)
    log_session_count = np.log1p(session_count)
    for index, item in enumerate(candidates):
        inputs = out[index]
        slot = item_scratch[item, 0]
        if not slot:
            inputs[:] = 0
            continue
        summary = summaries[slot - 1]
        inputs[0] = np.log1p(summary.event_count)
        inputs[1] = 1
        inputs[2] = slot == 1
        inputs[3] = summary.decayed_event_count
        inputs[4] = summary.decayed_session_count / total_session_weight
        inputs[5] = summary.session_count / (summary.oldest_session + 2)
        inputs[6] = np.log1p(summary.newest_session)
        inputs[7] = np.log1p(summary.newest_age / MAX_SESSION_GAP_SECONDS)
        inputs[8] = 0
        if summary.session_count > 1:
            interval = (summary.oldest_age - summary.newest_age) / (summary.session_count - 1)
            inputs[8] = min(summary.newest_age / (interval + SECONDS_PER_DAY), 1)
        inputs[9] = np.log(summary.last_type_weight)
        inputs[10] = repeat_lifts[id_rows[item]] if 0 <= id_rows[item] < len(repeat_lifts) else 0
        inputs[11] = user_repeat_rate
        inputs[12] = log_session_count
    for item in item_indices:
        item_scratch[item, 0] = 0
