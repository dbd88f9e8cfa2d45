"""What a query reads of the search index."""

import numpy as np
from warmfm_kernels import search_postings, search_scores
from warmfm_kernels.jit import Array
from warmfm_kernels.search_postings import FIELD_COUNT, PostingLists

from warmfm.dataset.search_index import SearchIndex


class IndexReader:
    """Reads all postings through `select_postings`, which a subclass can restrict."""

    def __init__(self, index: SearchIndex) -> None:
        self._index = index
        self.vocabulary = index.vocabulary
        self.record_count = index.record_count
        self.title_lengths = index.title_lengths.array

    def select_postings(self, terms: Array, field_count: int) -> tuple[PostingLists, Array]:
        """Return lists with the postings of `terms` (int32), and the terms' indices in them."""
        return self._index.posting_lists, terms

    def count_postings(self, terms: Array, field_count: int = FIELD_COUNT) -> Array:
        """Return how many fields, of the first `field_count` of each item, have each of `terms`."""
        lists, terms = self.select_postings(terms, field_count)
        return search_postings.count_postings(lists.segments, terms, field_count)

    def match_terms(self, terms: Array, field_cells: Array, cells: Array) -> None:
        """Raise `cells` for items with any of `terms` in the first `len(field_cells)` fields."""
        lists, terms = self.select_postings(terms, len(field_cells))
        search_scores.match_terms(lists, terms, field_cells, cells)

    def match_pairs(self, first_term: int, terms: Array, field_cells: Array, cells: Array) -> int:
        """Like `match_terms`, for `terms` directly after `first_term`. Return the match count."""
        all_terms = np.append(terms, np.int32(first_term))
        lists, all_terms = self.select_postings(all_terms, len(field_cells))
        return search_scores.match_term_pairs(
            lists, int(all_terms[-1]), all_terms[:-1], field_cells, cells
        )

    def has_pair(self, first_term: int, terms: Array, field_count: int) -> bool:
        """Return whether one of `terms` directly follows `first_term` in some item."""
        cells = np.zeros(len(self.title_lengths), np.uint16)
        return self.match_pairs(first_term, terms, np.zeros(field_count, np.uint16), cells) > 0
