"""The search index as a browser token sees it: without the features that it may not read."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import override

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.search_postings import FEATURES, FIELD_COUNT, POSITION_BITS, PostingLists
from warmfm_kernels.segments import SEGMENT_DTYPE, read_segments

from warmfm.dataset.catalog import ItemCatalog
from warmfm.dataset.search_index import format_feature
from warmfm.dataset.search_text import prepare_field, split_prepared_field
from warmfm.dataset.tokenizer import format_feature_token
from warmfm.schemas.validators import normalize_text
from warmfm.search.index_reader import IndexReader

_WORD_CACHE_SIZE = 1 << 15  # feature values


class PublicIndexReader(IndexReader):
    """Of the features, it has only those in `field_names`. It serves one request.

    The index does not record which feature a word came from, so each posting that a query reads is
    checked against its item's tokens. Counts are restricted too, because they decide on
    completions and corrections, which would reveal a private word.
    """

    def __init__(self, catalog: ItemCatalog, field_names: Collection[str]) -> None:
        super().__init__(catalog.search_index)
        self._catalog = catalog
        self._public_fields = [
            field
            for field in set(map(normalize_text, field_names))
            if catalog.field_types.get(("features", field)) == "category"
        ]
        self._selections: dict[bytes, tuple[PostingLists, Array]] = {}

    @override
    def select_postings(self, terms: Array, field_count: int) -> tuple[PostingLists, Array]:
        lists = self._index.posting_lists
        feature_counts = lists.segments["length"][FIELD_COUNT * terms + FEATURES]
        if field_count <= FEATURES or not feature_counts.any():
            return lists, terms
        if (key := terms.tobytes()) not in self._selections:
            new_terms = np.arange(len(terms), dtype=np.int32)
            self._selections[key] = self._copy_public_postings(lists, terms), new_terms
        return self._selections[key]

    def _copy_public_postings(self, lists: PostingLists, terms: Array) -> PostingLists:
        """Return lists in which term i has the public postings of `terms[i]`."""
        list_indices = (FIELD_COUNT * terms[:, None] + np.arange(FIELD_COUNT)).ravel()
        postings = read_segments(lists.segments, list_indices, lists.postings)
        owners = np.arange(len(list_indices)).repeat(lists.segments["length"][list_indices])
        is_public = owners % FIELD_COUNT != FEATURES
        if self._public_fields:
            is_feature = ~is_public
            item_indices = (postings[is_feature] >> POSITION_BITS).astype(np.int64)
            posting_terms = terms[owners[is_feature] // FIELD_COUNT]
            is_public[is_feature] = self._has_public_terms(item_indices, posting_terms)
        lengths = np.bincount(owners[is_public], minlength=len(list_indices))
        segments = np.zeros(len(lengths), SEGMENT_DTYPE)
        segments["length"] = lengths
        segments["start"] = lengths.cumsum() - lengths
        return PostingLists(segments, postings[is_public])

    def _has_public_terms(self, item_indices: Array, terms: Array) -> Array:
        """Return whether a public feature of `item_indices[i]` has the word `terms[i]` (bool)."""
        tokens, token_counts = self._catalog.get_feature_tokens(item_indices)
        owners = np.arange(len(item_indices)).repeat(token_counts)
        is_used = np.zeros(len(self._catalog.tokens), bool)
        is_used[tokens] = True
        distinct_terms = np.unique(terms)
        words = self.vocabulary.words.get_names(distinct_terms)
        terms_by_word = dict(zip(words, distinct_terms.tolist(), strict=True))
        public_pairs = [
            token << 32 | terms_by_word[word]
            for field in self._public_fields
            for token, value in self._list_values(field, np.flatnonzero(is_used))
            for word in _list_words(field, value)
            if word in terms_by_word
        ]
        is_match = np.isin(tokens.astype(np.int64) << 32 | terms[owners], public_pairs)
        return np.bincount(owners[is_match], minlength=len(item_indices)) > 0

    def _list_values(self, field: str, tokens: Array) -> Iterable[tuple[int, str]]:
        """Return those of `tokens` that belong to `field`, each with its value."""
        names = self._catalog.tokens
        prefix = format_feature_token(field, "")
        tokens = tokens[names.match_prefix(tokens, prefix)]
        for section, other_field in self._catalog.field_types:
            if section == "features" and other_field.startswith(prefix):  # as "brand:supplier"
                tokens = tokens[~names.match_prefix(tokens, format_feature_token(other_field, ""))]
        values = [name.removeprefix(prefix) for name in names.get_names(tokens)]
        return zip(tokens.tolist(), values, strict=True)


@lru_cache(_WORD_CACHE_SIZE)
def _list_words(field: str, value: str) -> list[str]:
    return split_prepared_field(prepare_field(format_feature((field, value, 1))))
