"""Queries for a user's next event or order, at sampled moments of a replay.

A user's events with one timestamp, such as the lines of an order, form a group. A query is made
just before a group, when the user's history holds all of their earlier events.
"""

from collections.abc import Callable, Iterator

import numpy as np
from warmfm_kernels.interactions import EFFECTIVE_POSITIVE
from warmfm_kernels.jit import Array

from warmfm.recommender.pipeline import Recommender
from warmfm.training.incremental import IncrementalLearner
from warmfm.training.replay import (
    EvaluationQuery,
    ReplayStep,
    build_availability_mask,
    split_into_steps,
)
from warmfm.training.splits import TrainTestSplit

# The relevance of the next group and of those after it, since a list is often shown for longer.
GROUP_RELEVANCE = 1.0, 0.3, 0.1
_MAX_QUERIES_PER_USER = 200  # limits a bot's influence


def generate_next_event_queries(
    recommender: Recommender,
    learner: IncrementalLearner,
    split: TrainTestSplit,
    max_count: int,
    progress: Callable[[float], None],
    skipped_user_mask: Array,
) -> Iterator[EvaluationQuery]:
    """Replay the test events of a split by time, and yield up to `max_count` queries.

    `skipped_user_mask` (bool [users]) marks users who get no query.
    """
    events = split.test_events
    events = events[(events["flags"] & EFFECTIVE_POSITIVE > 0) & ~skipped_user_mask[events["user"]]]
    groups = _EventGroups(events)
    sampled_groups = groups.sample_groups(max_count)
    steps = split_into_steps(split.test_events)
    step_times = [step_events["time"][0] for step_events in steps[1:]]
    groups_by_step = np.split(
        sampled_groups, np.searchsorted(groups.times[sampled_groups], step_times)
    )
    for step_index, (step_events, step_groups) in enumerate(
        zip(steps, groups_by_step, strict=True)
    ):
        progress(step_index / len(steps))
        mask = build_availability_mask(recommender, learner.model_view, split, step_events)
        step = ReplayStep(recommender, learner, split, step_events)
        for group in step_groups.tolist():
            relevance = groups.compute_relevance(group, mask)
            if relevance:
                step.append_events_before(groups.times[group])
                item_indices = np.array(list(relevance), np.int32)
                values = np.array(list(relevance.values()))
                yield EvaluationQuery(int(groups.users[group]), item_indices, mask, values)
        step.finish(seed=step_index)


class _EventGroups:
    """The groups of `events` (EVENT_DTYPE [n], in time order), sorted by user and then by time."""

    def __init__(self, events: Array) -> None:
        events = events[np.argsort(events["user"], kind="stable")]
        is_first = np.ones(len(events), bool)
        is_first[1:] = (np.diff(events["user"]) != 0) | (np.diff(events["time"]) != 0)
        self.users = events["user"][is_first]
        self.times = events["time"][is_first]
        self._indptr = np.append(np.flatnonzero(is_first), len(events))
        self._item_indices = events["item"]

    def sample_groups(self, max_count: int) -> Array:
        """Return group indices in time order. A user's share grows as the root of their groups."""
        rng = np.random.default_rng(0)
        user_group_counts = np.bincount(self.users)[self.users]
        random_values = np.empty(len(self.users))
        # Drawn in time order, because user indices differ between processes.
        by_time = np.argsort(self.times, kind="stable")
        random_values[by_time] = rng.random(len(by_time))
        is_eligible = random_values * user_group_counts < _MAX_QUERIES_PER_USER
        keys = np.where(is_eligible, random_values * np.sqrt(user_group_counts), np.inf)
        is_sampled = np.zeros(len(keys), bool)
        is_sampled[np.argsort(keys)[:max_count]] = True
        return np.asarray(by_time[(is_sampled & is_eligible)[by_time]])

    def compute_relevance(self, group: int, availability_mask: Array) -> dict[int, float]:
        """Return the relevance of the available items in `group` and the user's next groups."""
        relevance = dict[int, float]()
        for later_group, value in enumerate(GROUP_RELEVANCE, group):
            if later_group == len(self.users) or self.users[later_group] != self.users[group]:
                break
            start, stop = self._indptr[later_group : later_group + 2]
            for item in self._item_indices[start:stop].tolist():
                if availability_mask[item] == 0:
                    relevance.setdefault(item, value)
        return relevance
