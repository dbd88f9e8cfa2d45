"""Scores all items for a search query, one word at a time.

A cell (uint16) is an item's best match for one word, or 0. From the highest bit, it has the weight,
the field, ANCHOR_BIT and the position, so that the better of two matches has the larger cell.
"""

import heapq
from typing import NamedTuple

import numpy as np

from warmfm_kernels.jit import Array, inline, kernel
from warmfm_kernels.search_postings import (
    DESCRIPTION,
    FIELD_COUNT,
    MAX_POSITION,
    POSITION_BITS,
    TITLE,
    PostingLists,
)
from warmfm_kernels.simd import prefetch

MAX_WEIGHT = 100
ANCHOR_BIT = 1 << POSITION_BITS  # an item that lacks some words needs one match with this bit
_FIELD_SHIFT = POSITION_BITS + 1
_WEIGHT_SHIFT = _FIELD_SHIFT + 2

# Relevance is a whole number of levels, which leaves ties for taste to break.
LEVEL_SCORE = 0.02  # in log odds
COMPLETE_LEVELS = 200  # for having all required words
PHRASE_LEVELS = 12  # for having them in the query's order
SHORT_TITLE_LEVELS = 2  # for a title with one other word, and twice for one with none
_BLOCK_SIZE = 64
_PREFETCH_DISTANCE = 8  # terms; a short prefix has thousands of short lists
_ZERO = np.float32(0)


class MatchTotals(NamedTuple):
    """Sums over the words of a query. Each is [padded items].

    Attributes:
        weights: float32, of the matches' weights times the words' importance.
        required_counts: uint8, the required words that match.
        title_counts: uint8, the words that match in the title.
        adjacent_counts: uint8, the words that directly follow the query's previous word.
        anchors: uint8, ANCHOR_BIT if any match has it.
    """

    weights: Array
    required_counts: Array
    title_counts: Array
    adjacent_counts: Array
    anchors: Array


def encode_cell(weight: int, field: int, is_anchor: bool) -> int:
    """Return the cell of a match at position 0. `weight` is from 1 to MAX_WEIGHT."""
    field_bits = (DESCRIPTION - field) << _FIELD_SHIFT
    return int(weight << _WEIGHT_SHIFT | field_bits | is_anchor * ANCHOR_BIT | MAX_POSITION)


@inline
def _get_bounds(lists: PostingLists, term: int, field: int) -> tuple[int, int]:
    segment = lists.segments[FIELD_COUNT * term + field]
    return segment["start"], segment["start"] + segment["length"]


@kernel(allocates=False)
def match_terms(lists: PostingLists, terms: Array, field_cells: Array, cells: Array) -> None:
    """Raise `cells` for the items with any of `terms` in the first `len(field_cells)` fields."""
    for index, term in enumerate(terms):
        later_term = terms[min(index + _PREFETCH_DISTANCE, len(terms) - 1)]
        for field, field_cell in enumerate(field_cells):
            prefetch(lists.postings, _get_bounds(lists, later_term, field)[0])
            start, stop = _get_bounds(lists, term, field)
            for posting in lists.postings[start:stop]:
                item = np.uint64(posting >> POSITION_BITS)
                cells[item] = max(cells[item], np.uint16(field_cell - (posting & MAX_POSITION)))


@kernel
def match_term_pairs(
    lists: PostingLists, first_term: int, terms: Array, field_cells: Array, cells: Array
) -> int:
    """Like `match_terms`, for `terms` directly after `first_term`. Return the number of matches."""
    match_count = 0
    for field, field_cell in enumerate(field_cells):
        next_positions = np.full(len(cells), 255, np.uint8)
        start, stop = _get_bounds(lists, first_term, field)
        for posting in lists.postings[start:stop]:
            next_positions[np.uint64(posting >> POSITION_BITS)] = (posting & MAX_POSITION) + 1
        for term in terms:
            start, stop = _get_bounds(lists, term, field)
            for posting in lists.postings[start:stop]:
                item, position = np.uint64(posting >> POSITION_BITS), posting & MAX_POSITION
                if next_positions[item] == position:
                    cells[item] = max(cells[item], np.uint16(field_cell - position))
                    match_count += 1
    return match_count


@kernel(allocates=False)
def add_word_matches(
    totals: MatchTotals, cells: Array, previous_cells: Array, importance: float, is_required: bool
) -> None:
    """Add one word's `cells` to `totals`. `previous_cells` belong to the word before it."""
    # Separate loops with narrow types, each of which LLVM vectorizes.
    weights, required_counts, title_counts, adjacent_counts, anchors = totals
    factor = np.float32(importance)
    for item in range(len(cells)):
        weights[item] += factor * np.float32(np.int32(cells[item] >> _WEIGHT_SHIFT))
    for item in range(len(cells)):
        cell = cells[item]
        required_counts[item] += np.uint8(is_required & (cell != 0))
        title_counts[item] += np.uint8((cell >> _FIELD_SHIFT & 3) == DESCRIPTION - TITLE)
        anchors[item] |= np.uint8(cell & ANCHOR_BIT)
    location_mask = np.uint16(3 << _FIELD_SHIFT | MAX_POSITION)
    for item in range(len(cells)):
        cell = cells[item]
        # The distance is 0 if both words match one compound.
        distance = np.uint16((previous_cells[item] & location_mask) - (cell & location_mask))
        adjacent_counts[item] += np.uint8((distance <= 1) & (cell & MAX_POSITION != 0))


@kernel(allocates=False)
def compute_relevance(
    totals: MatchTotals,
    title_lengths: Array,
    total_importance: float,
    word_count: int,
    required_count: int,
) -> int:
    """Replace `totals.weights` with the levels of matching items, and with -inf for the others.

    An item matches with all required words, or with half of them and an anchor. Return the number
    of items that have them all.
    """
    weights, required_counts, title_counts, adjacent_counts, anchors = totals
    weight_factor = np.float32(1 / total_importance)
    phrase_factor = np.float32(PHRASE_LEVELS / max(word_count - 1, 1))
    all_count, half_count = np.uint8(required_count), np.uint8((required_count + 1) // 2)
    # Two loops in float32, each of which LLVM vectorizes.
    for item in range(len(title_lengths)):
        other_count = np.float32(title_lengths[item]) - np.float32(title_counts[item])
        bonus = _ZERO
        for limit in (1, 2):
            bonus += np.float32(SHORT_TITLE_LEVELS) if other_count < np.float32(limit) else _ZERO
        level = weight_factor * weights[item] + phrase_factor * np.float32(adjacent_counts[item])
        level += bonus if title_counts[item] else _ZERO
        weights[item] = np.floor(level + np.float32(0.501))
    complete_count = np.int32(0)
    for item in range(len(weights)):
        is_complete = required_counts[item] == all_count
        is_partial = (required_counts[item] >= half_count) & (anchors[item] != 0)
        tier = _ZERO if is_partial else np.float32(-np.inf)
        weights[item] += np.float32(COMPLETE_LEVELS) if is_complete else tier
        complete_count = np.int32(complete_count + np.int32(is_complete))
    return int(complete_count)


@kernel
def select_above_ties(scores: Array, adjustments: Array, k: int) -> tuple[Array, Array, int]:
    """Split the top `k` by `scores + adjustments` (float32 [padded items]) at the k-th best value.

    Returns:
        The items (int32) with a finite value above it. Then float32 [padded items], which is 0 for
        the items with that value and otherwise -inf, and the number of those items.
    """
    totals = scores + adjustments
    heap = [(np.float32(-np.inf), np.int32(0))] * k
    for start in range(0, len(totals), _BLOCK_SIZE):
        block = totals[start : start + _BLOCK_SIZE]
        threshold = heap[0][0]
        better_count = np.int32(0)
        for offset in range(len(block)):
            better_count = np.int32(better_count + np.int32(block[offset] > threshold))
        if better_count:
            for offset in range(len(block)):
                if block[offset] > heap[0][0]:
                    heapq.heapreplace(heap, (block[offset], np.int32(start + offset)))
    threshold = max(heap[0][0], np.float32(-3e38))
    tie_count = np.int32(0)
    for item in range(len(totals)):
        is_tied = totals[item] == threshold
        totals[item] = _ZERO if is_tied else np.float32(-np.inf)
        tie_count = np.int32(tie_count + np.int32(is_tied))
    above = np.array([item for value, item in heap if value > threshold], np.int32)
    return above, totals, int(tie_count)
