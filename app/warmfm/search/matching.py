"""The relevance of every item to a query, in levels."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from warmfm_kernels import search_scores
from warmfm_kernels.jit import Array
from warmfm_kernels.search_postings import DESCRIPTION
from warmfm_kernels.search_scores import (
    COMPLETE_LEVELS,
    MAX_WEIGHT,
    SHORT_TITLE_LEVELS,
    MatchTotals,
)

from warmfm.dataset.catalog import ItemCatalog
from warmfm.dataset.dataset import Dataset
from warmfm.dataset.search_text import is_unspaced
from warmfm.search.expansion import QueryWord, TermGroup, expand_query
from warmfm.search.index_reader import IndexReader
from warmfm.search.meaning import NO_MEANING_MATCHES, MeaningMatches, find_meaning_matches
from warmfm.search.public_index import PublicIndexReader

_FIELD_WEIGHTS = 1, 0.65, 0.35  # title, features, description
_STOP_WORD_IMPORTANCE = 0.25  # relative to its inverse document frequency
_MIN_ANCHOR_LENGTH = 3
_MIN_ANCHOR_QUALITY = 0.55  # above that of unlikely corrections and of a known word's completions
_MAX_COMPLETE_MATCHES_FOR_MEANING = 50  # more fill the first pages anyway
_MEANING_LEVELS = 60  # for a cosine of 1
_DEMOTION_FACTOR = 4  # puts a correction's levels below those of any match by meaning
_ID_LEVEL = 2 * COMPLETE_LEVELS
# Below a title that is the number and at most one other word, such as "1984" or "300 (2007)".
_NUMERIC_ID_LEVEL = COMPLETE_LEVELS + MAX_WEIGHT + SHORT_TITLE_LEVELS - 1


class SearchMatches(NamedTuple):
    """What a query matches in the whole catalog, available or not.

    Attributes:
        levels: float32 [padded items], whole numbers, and -inf for an item that does not match.
        id_items: int32 [n], the items whose id is the query.
    """

    words: list[QueryWord]
    levels: Array
    id_items: Array
    meaning: MeaningMatches


def match_query(
    dataset: Dataset,
    query: str,
    padded_item_count: int,
    public_fields: Collection[str] | None = None,
) -> SearchMatches:
    """Rank by tiers: the id, then all words, then some words or the meaning.

    Unless `public_fields` is None, only the features that it names are searched.
    """
    index = (
        IndexReader(dataset.items.search_index)
        if public_fields is None
        else PublicIndexReader(dataset.items, public_fields)
    )
    words = expand_query(index, query)
    levels, complete_count = _match_words(index, words, padded_item_count)
    id_items, id_levels = _match_id(dataset.items, query)
    meaning = NO_MEANING_MATCHES
    if words and complete_count < _MAX_COMPLETE_MATCHES_FOR_MEANING and not len(id_items):
        meaning = find_meaning_matches(dataset, query, words)
        _add_meaning_levels(levels, meaning, words)
    levels[id_items] = np.maximum(levels[id_items], id_levels)
    return SearchMatches(words, levels, id_items, meaning)


def compute_match_weight(group: TermGroup, field: int) -> int:
    return round(MAX_WEIGHT * group.quality * _FIELD_WEIGHTS[field])


def _add_meaning_levels(levels: Array, meaning: MeaningMatches, words: list[QueryWord]) -> None:
    if not len(meaning.item_indices):
        return
    if any(
        not word.is_indexed and word.groups and word.groups[0].kind == "spelling" for word in words
    ):
        # The model knows the word, so "couch" means a sofa rather than a misspelt "pouch".
        corrected_items = np.flatnonzero(levels >= COMPLETE_LEVELS)
        levels[corrected_items] = (levels[corrected_items] - COMPLETE_LEVELS) // _DEMOTION_FACTOR
    word_levels = np.maximum(levels[meaning.item_indices], 0)
    meaning_levels = np.rint(_MEANING_LEVELS * meaning.cosines)
    meaning_levels[word_levels >= COMPLETE_LEVELS] = 0  # the personal score breaks their ties
    levels[meaning.item_indices] = word_levels + meaning_levels


def _match_id(catalog: ItemCatalog, query: str) -> tuple[Array, Array]:
    """Return the items whose id is `query`, and their levels. The literal id is the best."""
    literal_items = map(catalog.ids.find_index, [query, query.strip()])
    similar_items = catalog.search_index.find_items_by_id(query).tolist()
    level = _NUMERIC_ID_LEVEL if query.strip().isdigit() else _ID_LEVEL
    levels = dict.fromkeys(similar_items, level - 1)
    levels |= {
        item: level for item in literal_items if item >= 0 and catalog.get_existence_mask(item)
    }
    return np.array(list(levels), np.int32), np.array(list(levels.values()), np.float32)


def _match_words(index: IndexReader, words: list[QueryWord], size: int) -> tuple[Array, int]:
    """Return the levels, float32 [size], and the number of items that have all required words."""
    totals = MatchTotals(np.zeros(size, np.float32), *np.zeros((4, size), np.uint8))
    required_words = [word for word in words if word.is_required]
    # Otherwise one word of a nonsense query could match by chance.
    trusts_corrections = all(word.groups for word in required_words)
    previous_cells = np.zeros(size, np.uint16)
    total_importance = 0.0
    for word in words:
        cells = _match_word(index, word, trusts_corrections, size)
        if match_count := np.count_nonzero(cells):
            importance = math.log1p(index.record_count / match_count)
            importance *= 1 if word.is_required else _STOP_WORD_IMPORTANCE
            total_importance += importance
            search_scores.add_word_matches(
                totals, cells, previous_cells, importance, word.is_required
            )
        previous_cells = cells
    if not total_importance:
        return np.full(size, -np.inf, np.float32), 0
    complete_count = search_scores.compute_relevance(
        totals, index.title_lengths, total_importance, len(words), len(required_words)
    )
    return totals.weights, complete_count


def _match_word(index: IndexReader, word: QueryWord, trusts_corrections: bool, size: int) -> Array:
    """Return the cells of `word`, uint16 [size]."""
    cells = np.zeros(size, np.uint16)
    is_distinctive = word.is_required and (
        is_unspaced(word.text) or (len(word.text) >= _MIN_ANCHOR_LENGTH and word.text[0].isalpha())
    )
    for group in word.groups:
        is_trusted = trusts_corrections or group.kind != "spelling"
        is_anchor = is_distinctive and is_trusted and group.quality >= _MIN_ANCHOR_QUALITY
        field_cells = np.array(
            [
                search_scores.encode_cell(
                    compute_match_weight(group, field), field, is_anchor and field != DESCRIPTION
                )
                for field in range(group.field_count)
            ],
            np.uint16,
        )
        if group.first_term < 0:
            index.match_terms(group.terms, field_cells, cells)
        else:
            index.match_pairs(group.first_term, group.terms, field_cells, cells)
    return cells
