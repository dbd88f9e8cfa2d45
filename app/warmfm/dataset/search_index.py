"""The inverted index of the items' titles, features and descriptions, which follows the log."""

from itertools import compress, pairwise

import numpy as np
from warmfm_kernels import search_postings
from warmfm_kernels.jit import Array
from warmfm_kernels.search_postings import (
    DESCRIPTION,
    FEATURES,
    FIELD_COUNT,
    TITLE,
    ForwardIndex,
    PostingLists,
    add_postings,
    remove_postings,
)
from warmfm_kernels.search_terms import find_in_range
from warmfm_kernels.words import pack_distinct_words

from warmfm.dataset.arrays import GrowableArray
from warmfm.dataset.batch_tokenizer import ParsedFeatures
from warmfm.dataset.entities import ParsedRecords
from warmfm.dataset.search_text import IS_WORD_BYTE, normalize_id, prepare_field
from warmfm.dataset.search_vocabulary import SearchVocabulary
from warmfm.dataset.segmented_array import SegmentedArray
from warmfm.dataset.tokenizer import MAX_WORD_LENGTH, FeatureValue
from warmfm.dataset.vocabulary import hash_name
from warmfm.schemas.event_log import pack_names

MAX_WORDS_PER_FIELD = 500  # distinct words
_NO_PREFIX = np.empty(0, np.uint8)
_COMPACTION_CHUNK_SIZE = 20_000  # items; bounds the temporary arrays


class SearchIndex:
    """Its item indices are the catalog's. A write re-indexes only the fields that changed.

    Attributes:
        record_count: the number of items with a record, which is equal in all processes.
        title_lengths: uint8 [items], the number of terms of each title, up to 255.
    """

    def __init__(self) -> None:
        self.vocabulary = SearchVocabulary()
        self.record_count = 0
        self.title_lengths = GrowableArray(np.uint8)
        self._id_hashes = GrowableArray(np.uint64)  # of the normalized id; 0 without a record
        self._feature_hashes = GrowableArray(np.uint64)
        self._lists = SegmentedArray(np.uint32)
        self._forward = SegmentedArray(np.int32)
        self._forward_offsets = GrowableArray(np.int32)

    @property
    def posting_lists(self) -> PostingLists:
        return PostingLists(self._lists.segments.array, self._lists.values.array)

    def find_items_by_id(self, text: str) -> Array:
        """Return the items (int32) whose id is `text`, apart from letter case and punctuation."""
        return find_in_range(self._id_hashes.array, np.uint64(_hash_id(text)), np.uint64(0))

    def get_terms(self, item_index: int, field: int) -> Array:
        """Return the terms (int32) of one field of an item, in order of first occurrence."""
        segment_indices = np.array([FIELD_COUNT * item_index + field])
        return self._forward.read_segments(segment_indices) // FIELD_COUNT

    def grow(self, item_count: int) -> None:
        for array in self.title_lengths, self._id_hashes, self._feature_hashes:
            array.grow(item_count)
        self._forward.segments.grow(FIELD_COUNT * item_count)

    def write_records(self, batch: ParsedRecords) -> None:
        self._write_ids(batch)
        feature_texts = _format_features(batch.features, len(batch.records))
        feature_hashes = np.fromiter(map(hash_name, feature_texts), np.uint64, len(feature_texts))
        has_new_features = self._feature_hashes.array[batch.entity_indices] != feature_hashes
        if not (has_new_features.any() or batch.has_new_text.any()):
            return
        item_indices = batch.entity_indices.astype(np.int64)
        changed_items = item_indices[has_new_features]
        self._feature_hashes.array[changed_items] = feature_hashes[has_new_features]
        texts = [prepare_field(text) for text in compress(feature_texts, has_new_features)]
        segment_indices = [FIELD_COUNT * changed_items + FEATURES]
        for field, key in (TITLE, "title"), (DESCRIPTION, "description"):
            records = compress(batch.records, batch.has_new_text)
            texts += [prepare_field(record.get(key) or "", field == TITLE) for record in records]
            segment_indices.append(FIELD_COUNT * item_indices[batch.has_new_text] + field)
        self._write_texts(np.concatenate(segment_indices), texts)

    def copy_items(self, source: SearchIndex, item_indices: Array) -> None:
        """Fill this empty index with `item_indices` of `source`, renumbered in that order."""
        self._id_hashes.array[:] = source._id_hashes.array[item_indices]
        self._feature_hashes.array[:] = source._feature_hashes.array[item_indices]
        self.record_count = int(np.count_nonzero(self._id_hashes.array))
        source_indices = (FIELD_COUNT * item_indices[:, None] + np.arange(FIELD_COUNT)).ravel()
        chunk_count = len(item_indices) // _COMPACTION_CHUNK_SIZE + 1
        chunks = np.array_split(np.arange(len(source_indices)), chunk_count)
        list_lengths = np.zeros(len(source._lists.segments), np.int64)
        for chunk in chunks:
            np.add.at(list_lengths, source._forward.read_segments(source_indices[chunk]), 1)
        is_used = list_lengths.reshape(-1, FIELD_COUNT).any(axis=1)
        term_map = np.cumsum(is_used, dtype=np.int32) - 1
        self._add_words(pack_names(source.vocabulary.words.get_names(np.flatnonzero(is_used))))
        # With spare capacity, the next write to a mapped snapshot does not copy whole lists.
        capacities = list_lengths[is_used.repeat(FIELD_COUNT)] * 9 // 8
        self._reserve_postings(np.arange(len(capacities)), capacities)
        for chunk in chunks:
            terms = term_map[source._forward.read_segments(source_indices[chunk]) // FIELD_COUNT]
            self._write_terms(chunk, source._forward.get_lengths(source_indices[chunk]), terms)

    def _write_ids(self, batch: ParsedRecords) -> None:
        has_record = np.array([version.record is not None for version in batch.versions])
        had_record = self._id_hashes.array[batch.entity_indices] != 0
        is_changed = has_record != had_record
        if is_changed.any():
            self.record_count += int(has_record.sum() - had_record.sum())
            self._id_hashes.array[batch.entity_indices[is_changed]] = [
                0 if version.record is None else _hash_id(version.id)
                for version in compress(batch.versions, is_changed)
            ]

    def _write_texts(self, segment_indices: Array, texts: list[bytes]) -> None:
        words, word_counts = pack_distinct_words(
            np.frombuffer(b"".join(texts), np.uint8),
            np.fromiter(map(len, texts), np.int64, len(texts)).reshape(-1, 1),
            IS_WORD_BYTE,
            _NO_PREFIX,
            MAX_WORD_LENGTH,
            MAX_WORDS_PER_FIELD,
        )
        terms = self._add_words(words.tobytes())
        self._write_terms(segment_indices, word_counts.ravel(), terms)

    def _add_words(self, packed_words: bytes) -> Array:
        terms = self.vocabulary.add_words(packed_words)
        self._lists.segments.grow(FIELD_COUNT * len(self.vocabulary))
        return terms

    def _write_terms(self, segment_indices: Array, lengths: Array, terms: Array) -> None:
        """Replace each forward segment (int64 [n]) with its `lengths[i]` consecutive `terms`."""
        item_indices, fields = np.divmod(segment_indices, FIELD_COUNT)
        if item_indices.max(initial=0) >= search_postings.MAX_ITEM_COUNT:
            raise OverflowError(f"there are more than {search_postings.MAX_ITEM_COUNT:,} items")
        remove_postings(self.posting_lists, self._get_forward_index(), segment_indices)
        list_indices = FIELD_COUNT * terms + fields.astype(np.int32).repeat(lengths)
        self._forward.write_segments(segment_indices, lengths, list_indices)
        distinct_lists, counts = np.unique(list_indices, return_counts=True)
        self._reserve_postings(distinct_lists.astype(np.int64), counts)
        add_postings(self.posting_lists, self._get_forward_index(), segment_indices)
        is_title = fields == TITLE
        self.title_lengths.array[item_indices[is_title]] = np.minimum(lengths[is_title], 255)

    def _reserve_postings(self, list_indices: Array, counts: Array) -> None:
        """Make room for `counts` more postings in `list_indices`. Both are int64 [n]."""
        old_segments = self._lists.segments.array.take(list_indices)
        self._lists.resize_segments(list_indices, old_segments["length"] + counts)
        search_postings.restore_lists(self.posting_lists, list_indices, old_segments)

    def _get_forward_index(self) -> ForwardIndex:
        list_indices = self._forward.values.array
        offsets = self._forward_offsets.grow(len(list_indices))
        return ForwardIndex(self._forward.segments.array, list_indices, offsets)


def _hash_id(item_id: str) -> int:
    return hash_name(normalize_id(item_id) or item_id) | 1


def _format_features(features: ParsedFeatures, record_count: int) -> list[str]:
    """Return the searchable text of each record's features."""
    value_texts = np.array(list(map(format_feature, features.values)), object)
    is_searchable = value_texts.astype(bool)[features.value_indices]
    texts = value_texts[features.value_indices[is_searchable]].tolist()
    bounds = features.record_indices[is_searchable].searchsorted(np.arange(record_count + 1))
    return [" ".join(texts[start:stop]) for start, stop in pairwise(bounds.tolist())]


def format_feature(feature: FeatureValue) -> str:
    """Numbers are left out, so that a change of price or stock does not touch the index."""
    field, value, weight = feature
    if not isinstance(value, str) or weight < 0 or value == "false":
        return ""
    return field if value == "true" else value
