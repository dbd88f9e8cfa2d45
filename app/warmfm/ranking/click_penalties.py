"""Penalizes the items that get fewer clicks than their slots would lead one to expect."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.optimize import isotonic_regression
from warmfm_kernels.jit import Array

from warmfm.schemas.timestamps import SECONDS_PER_DAY

MAX_PENALTY = 3.0  # divides an item's odds by 20
HALF_LIFE_SECONDS = 7 * SECONDS_PER_DAY
# Otherwise one crawler or test account could demote its items for everyone.
MAX_LISTS_PER_USER = 100
_MAX_CLICKS_PER_PAIR = 3  # of one user on one item
_MIN_PENALTY = 0.05
_DECIMALS = 2


class Impressions(NamedTuple):
    """The impressions of one scenario.

    Attributes:
        items: int [n], codes from 0.
        ranks: int [n].
        weights: float [n], positive.
        is_clicked: bool [n].
        users: int [n], codes from 0, or -1 without a user.
    """

    items: Array
    ranks: Array
    weights: Array
    is_clicked: Array
    users: Array


def compute_list_weights(ages: Array, user_codes: Array) -> Array:
    """Return float [lists], from ages in seconds and user codes, which are -1 without a user."""
    list_counts = np.bincount(user_codes + 1)[user_codes + 1]
    user_weights = np.where(user_codes < 0, 1, np.minimum(MAX_LISTS_PER_USER / list_counts, 1))
    return np.asarray(user_weights * 0.5 ** (np.maximum(ages, 0) / HALF_LIFE_SECONDS))


def compute_penalties(impressions: Impressions) -> tuple[Array, Array]:
    """Return the codes of the penalized items, and their negative score adjustments.

    An adjustment is the log of clicks over expected clicks. The clicks are replaced by an upper
    confidence bound, so that little evidence has no effect.

    No single user can cause a penalty: an item's expected clicks omit the user who adds most to
    them, and the click rates omit the user who clicks most.
    """
    impressions = _limit_repeated_clicks(impressions)
    items, ranks, weights, is_clicked, users = impressions
    expected_weights = weights * _fit_click_rates(_omit_top_clicker(impressions))[ranks]
    has_user = users >= 0
    expected_by_user = sp.csr_array((expected_weights * has_user, (items, users + 1)))
    expected_clicks = np.bincount(items, expected_weights) - expected_by_user.max(axis=1).toarray()
    clicks = np.bincount(items, weights * is_clicked)
    # About the 95% bound of a Poisson mean, which is 3 for a count of 0.
    upper_bounds = clicks + 2 * np.sqrt(clicks) + 3
    codes = np.flatnonzero(expected_clicks > upper_bounds * np.exp(_MIN_PENALTY))
    log_ratios = np.log(upper_bounds[codes] / expected_clicks[codes])
    return codes, np.maximum(log_ratios, -MAX_PENALTY).round(_DECIMALS)


def _limit_repeated_clicks(impressions: Impressions) -> Impressions:
    """Otherwise one user could lift any item's penalty."""
    items, _, weights, is_clicked, users = impressions
    indices = np.flatnonzero(is_clicked & (users >= 0))
    pair_keys = items[indices].astype(np.int64) << 32 | users[indices]
    pair_codes = np.unique_inverse(pair_keys).inverse_indices
    pair_weights = np.bincount(pair_codes, weights[indices])[pair_codes]
    weights = weights.copy()
    weights[indices] /= np.maximum(pair_weights / _MAX_CLICKS_PER_PAIR, 1)
    return impressions._replace(weights=weights)


def _omit_top_clicker(impressions: Impressions) -> Impressions:
    """Return `impressions` without the clicks of the user whose clicks weigh most."""
    _, _, weights, is_clicked, users = impressions
    is_counted = is_clicked & (users >= 0)
    top_user = np.bincount(users[is_counted], weights[is_counted], minlength=1).argmax()
    return impressions._replace(is_clicked=is_clicked & (users != top_user))


def _fit_click_rates(impressions: Impressions) -> Array:
    """Return the click rate by rank.

    It may not rise with the rank. Otherwise an ignored item that always holds the first slot would
    make that slot look unpopular, and go unpenalized.
    """
    _, ranks, weights, is_clicked, _ = impressions
    exposures = np.bincount(ranks, weights)
    clicks = np.bincount(ranks, weights * is_clicked)
    is_used = exposures > 0
    rates = np.zeros(len(exposures))
    rates[is_used] = isotonic_regression(
        clicks[is_used] / exposures[is_used], weights=exposures[is_used], increasing=False
    ).x
    return rates
