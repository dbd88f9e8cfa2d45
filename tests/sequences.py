"""A log in which the next item depends on the last two together, which no pairwise count shows."""

import numpy as np

from tests.in_memory_service import YEAR_2015

GROUP_COUNT = 4
ITEMS_PER_GROUP = 12
FAST_HYPERPARAMETERS = {"no_components": 8, "epochs": 1}


def get_next_group(second_last_group, last_group):
    return (second_last_group + last_group + 1) % GROUP_COUNT


def make_sequence_events(user_count=1_000, events_per_user=10, *, is_random=False):
    """Return views of the items g0-0, g0-1, ..., g3-11, one user after another."""
    rng = np.random.default_rng(0)
    events = []
    for user in range(user_count):
        groups = rng.integers(GROUP_COUNT, size=events_per_user if is_random else 2).tolist()
        while len(groups) < events_per_user:
            groups.append(get_next_group(*groups[-2:]))
        for group in groups:
            item_id = f"g{group}-{rng.integers(ITEMS_PER_GROUP)}"
            timestamp = YEAR_2015 + 600 * len(events)
            events.append({"user_id": f"u{user}", "item_id": item_id, "timestamp": timestamp})
    return events
