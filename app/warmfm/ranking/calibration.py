"""Calibration of the fraction of list slots that cold items get.

The ranking model estimates each item's probability, but a list keeps only the highest scores. A
small bias, or a large batch of new items, can then give cold items every slot. Calibration finds
the score offsets under which the validation lists give them the fraction that they win.
"""

import math

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import log_expit
from warmfm_kernels.jit import Array
from warmfm_kernels.popularity import MAX_AGE_TICKS, MIN_AGE_TICKS

from warmfm.ranking.fitting import RankingExample
from warmfm.ranking.model import RankingModel
from warmfm.signals.popularity import MIN_RELATIVE_COLD_MASS

# New items get some slots even where the log has had none.
MIN_COLD_SLOT_FRACTION = 0.03

_LIST_LENGTH = 10
_RELATIVE_MASSES = np.geomspace(MIN_RELATIVE_COLD_MASS, 1e2, 15)  # cold mass per warm item
_MIN_EXAMPLE_COUNT = 30
_MAX_EXAMPLE_COUNT = 1_500
_MAX_COLD_CANDIDATES = 40
_MIN_OFFSET = -20.0
_MAX_OFFSET = 3.0
_UNREACHABLE_SCORE = -1e6


def fit_new_item_offsets(
    model: RankingModel, examples: list[RankingExample], warm_item_count: int, cold_fraction: float
) -> Array:
    """Return the offset of all cold items by their total mass, as NEW_ITEM_OFFSETS_ARTIFACT.

    It simulates lists in which the holdout items have just been written, at each mass.
    `cold_fraction` is the fraction of recent interactions that cold items won. They get at most
    that fraction of the slots. Below it, they get at least their fraction of the mass.
    """
    examples = [
        example for example in examples if (example.is_holdout_item & example.is_retrieved).any()
    ]
    if len(examples) < _MIN_EXAMPLE_COUNT:
        return np.zeros((2, 1))
    examples = [_reset_holdout_ages(model, example) for example in _subsample_examples(examples)]
    simulation = _SlotSimulation(model, examples, [example.is_holdout_item for example in examples])
    holdout_item_counts = np.array([[example.holdout_item_count] for example in examples])
    max_fraction = max(cold_fraction, MIN_COLD_SLOT_FRACTION)
    offsets = []
    for mass in _RELATIVE_MASSES:
        copies = mass * warm_item_count / holdout_item_counts
        offsets.append(simulation.solve_offset(copies, mass / (1 + mass), max_fraction))
    return np.array([np.log(_RELATIVE_MASSES), offsets])


def fit_unsold_item_offset(model: RankingModel, examples: list[RankingExample]) -> float:
    """Return the offset of the items that really were on offer without an interaction.

    It is negative if they get more slots than they won. It is positive where they won more than
    their exposure predicts, as in a sparse log in which most items have one interaction.
    """
    examples = _subsample_examples(examples)
    column = model.columns["is_cold_item"]
    masks = [(example.inputs[:, column] > 0) & ~example.is_holdout_item for example in examples]
    if not any(mask.any() for mask in masks):
        return 0.0
    is_positive = [(example.labels > 0) & ~example.is_holdout_item for example in examples]
    unsold_positives = np.concatenate(masks)[np.concatenate(is_positive)]
    won_fraction = unsold_positives.sum() / max(len(unsold_positives), 1)
    offset = 0.0
    if unsold_positives.sum() >= _MIN_EXAMPLE_COUNT:
        offset = _estimate_likelihood_offset(model, examples, masks)
    max_fraction = max(won_fraction, MIN_COLD_SLOT_FRACTION)
    return _SlotSimulation(model, examples, masks).solve_offset(1.0, 0, max_fraction, offset)


def _estimate_likelihood_offset(
    model: RankingModel, examples: list[RankingExample], masks: list[Array]
) -> float:
    """Return the offset of the masked candidates, at least 0, that minimizes the softmax loss."""
    log_odds = []
    label_sums = []
    for example, mask in zip(examples, masks, strict=True):
        if mask.any():
            logits = model.predict(example.inputs) + example.logit_corrections
            log_odds.append(np.logaddexp.reduce(logits[mask]) - np.logaddexp.reduce(logits[~mask]))
            label_sums.append((example.labels[mask].sum(), example.labels[~mask].sum()))
    masked_labels, other_labels = np.array(label_sums).T

    def compute_loss(offset: float) -> float:
        shifted = np.clip(np.array(log_odds) + offset, -30, 30)
        return float(masked_labels @ -log_expit(shifted) + other_labels @ -log_expit(-shifted))

    return float(minimize_scalar(compute_loss, bounds=(0, _MAX_OFFSET)).x)


def _subsample_examples(examples: list[RankingExample]) -> list[RankingExample]:
    return examples[:: len(examples) // _MAX_EXAMPLE_COUNT + 1]


def _reset_holdout_ages(model: RankingModel, example: RankingExample) -> RankingExample:
    inputs = example.inputs.copy()
    inputs[example.is_holdout_item, model.columns["age"]] = math.log(MIN_AGE_TICKS / MAX_AGE_TICKS)
    return example._replace(inputs=inputs)


class _SlotSimulation:
    """Merges each example's best warm items with the cold items in its mask, bool [candidates]."""

    def __init__(
        self, model: RankingModel, examples: list[RankingExample], cold_masks: list[Array]
    ) -> None:
        warm_scores = []
        cold_scores = []
        for example, cold_mask in zip(examples, cold_masks, strict=True):
            scores = model.predict(example.inputs)
            scores[~example.is_retrieved] = _UNREACHABLE_SCORE
            is_warm = example.inputs[:, model.columns["is_cold_item"]] == 0
            warm_scores.append(_select_highest(scores[is_warm], _LIST_LENGTH))
            cold_scores.append(_select_highest(scores[cold_mask], _MAX_COLD_CANDIDATES))
        # [examples, cold candidates, warm items]
        self._margins = np.array(warm_scores)[:, None, :] - np.array(cold_scores)[:, :, None]
        self._is_candidate = np.array(cold_scores) > _UNREACHABLE_SCORE

    def solve_offset(
        self, copies: Array | float, min_fraction: float, max_fraction: float, start: float = 0
    ) -> float:
        """Return the offset nearest to `start` that keeps the cold slots within the fractions.

        Each cold candidate stands for `copies` items, a scalar or float [examples, 1].
        `max_fraction` takes precedence.
        """
        free_slots = _LIST_LENGTH - copies * np.arange(_MAX_COLD_CANDIDATES)

        def compute_fraction(offset: float) -> float:
            slots = np.clip(free_slots - (self._margins > offset).sum(axis=2), 0, copies)
            return float(slots[self._is_candidate].sum() / len(slots) / _LIST_LENGTH)

        fraction = compute_fraction(start)
        target = min(max(fraction, min_fraction), max_fraction)
        limit = _MAX_OFFSET if target > fraction else _MIN_OFFSET
        if (compute_fraction(limit) - target) * (fraction - target) >= 0:
            # The target is met, or out of reach: too few warm items to fill a list, for example.
            return start
        return float(
            brentq(lambda offset: compute_fraction(offset) - target, start, limit, xtol=1e-3)
        )


def _select_highest(scores: Array, count: int) -> Array:
    return np.sort(np.append(scores, np.full(count, _UNREACHABLE_SCORE)))[::-1][:count]
