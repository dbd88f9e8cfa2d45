"""Baselines that count training events, and use none of the serving code."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from warmfm_kernels.interactions import EFFECTIVE_POSITIVE
from warmfm_kernels.jit import Array

from warmfm.dataset.dataset import Dataset
from warmfm.evaluation.sequential_splits import select_order_lines


class CountBaseline(NamedTuple):
    """Ranks items by one row of a count matrix, and then by popularity.

    Attributes:
        counts: float64 CSR [contexts, items].
        user_contexts: integer [users], each user's row of `counts`.
        tie_breakers: float64 [items], increasing with popularity, in [0, 1).
    """

    counts: sp.csr_matrix
    user_contexts: Array
    tie_breakers: Array

    def score_items(self, user: int, item_indices: Array) -> Array:
        counts = self.counts[self.user_contexts[user], item_indices].toarray()[0]
        return np.asarray(counts + self.tie_breakers[item_indices])

    def get_counted_items(self, user: int) -> Array:
        """Return the indices of the items that have a count for `user`."""
        return np.asarray(self.counts[self.user_contexts[user]].indices)


def fit_count_baselines(dataset: Dataset) -> dict[str, CountBaseline]:
    """Return the baselines of the sequential splits, by their names in the report."""
    user_count = len(dataset.users)
    item_count = len(dataset.items)
    event_indices, _ = dataset.interactions.get_user_events(np.arange(user_count))
    events = dataset.interactions.events[event_indices]  # by user, and then by time
    events = events[events["flags"] & EFFECTIVE_POSITIVE > 0]
    users = events["user"]
    items = events["item"]
    popularity = np.bincount(items, minlength=item_count)
    tie_breakers = popularity / (popularity.max() + 1)

    lines = select_order_lines(dataset, events)
    purchase_counts = _count_pairs(lines["user"], lines["item"], (user_count, item_count))

    has_successor = np.append(users[:-1] == users[1:], False)
    successors = np.roll(items, -1)[has_successor]
    transition_counts = _count_pairs(items[has_successor], successors, (item_count + 1, item_count))
    last_items = np.full(user_count, item_count)  # the empty row, for a user without positives
    last_items[users[~has_successor]] = items[~has_successor]

    return {
        "most often bought by this user": CountBaseline(
            purchase_counts, np.arange(user_count), tie_breakers
        ),
        "follows the last item": CountBaseline(transition_counts, last_items, tie_breakers),
    }


def _count_pairs(rows: Array, columns: Array, shape: tuple[int, int]) -> sp.csr_matrix:
    return sp.csr_matrix((np.ones(len(rows)), (rows, columns)), shape)
