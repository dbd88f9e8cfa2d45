"""Users or items: their ids, and the tokens of their records."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple, Self

import numpy as np
import orjson
from warmfm_kernels.content import TokenStore
from warmfm_kernels.jit import Array
from warmfm_kernels.record_tokens import TokenChanges, replace_tokens
from warmfm_kernels.segments import read_segments
from xxhash import xxh3_64_intdigest

from warmfm.dataset.arrays import NO_INDICES, GrowableArray
from warmfm.dataset.batch_tokenizer import (
    ParsedFeatures,
    TokenLists,
    parse_features,
    tokenize_features,
    tokenize_texts,
)
from warmfm.dataset.segmented_array import SegmentedArray, get_segment_pairs
from warmfm.dataset.tokenizer import Record
from warmfm.dataset.vocabulary import Vocabulary
from warmfm.schemas.event_log import PackedNames, RecordVersion

_WORDS, _FEATURES = 0, 1  # a slot's two segments
_COMPACTION_CHUNK_SIZE = 20_000  # records; bounds the temporary arrays


class ParsedRecords(NamedTuple):
    """The records of one write. Every field but `features` has an element for each."""

    versions: list[RecordVersion]
    records: list[Record]
    features: ParsedFeatures
    entity_indices: Array
    slots: Array  # int64
    has_new_text: Array  # bool; true for every entity's first record


class EntityStore:
    """The ids and tokenized records of users or of items.

    An entity gets a slot with its first record. Later writes edit the slot in place, and tokenize
    the title and description again only if they changed.

    Attributes:
        token_counts: int32 [tokens], the number of current records with each token.
        numeric_fields: the names of the features that hold numbers.
        slots: int32 [entities], the slot of each entity's record, or 0 without one.
    """

    def __init__(self) -> None:
        self.ids = Vocabulary()
        self.tokens = Vocabulary()
        self.token_counts = GrowableArray(np.int32)
        self.numeric_fields: set[str] = set()
        self.slots = GrowableArray(np.int32)
        self._text_hashes = GrowableArray(np.uint64)  # by slot
        self._entry_tokens = SegmentedArray(np.int32)
        self._entry_weights = GrowableArray(np.float32)  # parallel to the entries' tokens
        self._grow_slots(1)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def slot_count(self) -> int:
        return len(self._text_hashes)

    @property
    def token_store(self) -> TokenStore:
        entries = self._entry_tokens
        return TokenStore(
            self.slots.array,
            entries.segments.array,
            entries.values.array,
            self._entry_weights.array,
        )

    def add_ids(self, ids: Sequence[str]) -> Array:
        """Return the entity index of each id (int32), adding those that are new."""
        entity_indices = self.ids.add_names(ids)
        self._grow_entities()
        return entity_indices

    def add_packed_ids(self, ids: PackedNames) -> Array:
        """Like `add_ids`, without a Python object for each id."""
        entity_indices = self.ids.add_packed_names(ids)
        self._grow_entities()
        return entity_indices

    def add_tokens(self, names: Sequence[str]) -> Array:
        tokens = self.tokens.add_names(names)
        self.token_counts.grow(len(self.tokens))
        return tokens

    def write_records(self, versions: list[RecordVersion]) -> Array:
        """Store records, and return the indices of the entities that changed for a model.

        Those are the entities with a first record, different tokens or a different availability.
        A change that concerns only filters and responses, such as an attribute's, is not reported.
        """
        if not versions:
            return NO_INDICES
        versions_by_id = {version.id: version for version in versions}
        versions = list(versions_by_id.values())
        entity_indices = self.add_ids(list(versions_by_id))
        slots = self._assign_slots(entity_indices)
        records = [orjson.loads(version.record or b"{}") for version in versions]
        text_hashes = np.fromiter(map(_hash_record_text, records), np.uint64, len(records))
        has_new_text = self._text_hashes.array[slots] != text_hashes
        self._text_hashes.array[slots[has_new_text]] = text_hashes[has_new_text]
        features = parse_features(records, self.numeric_fields)
        is_changed = self._store_records(
            ParsedRecords(versions, records, features, entity_indices, slots, has_new_text)
        )
        return np.asarray(entity_indices[is_changed])

    def erase_entity(self, entity_index: int) -> Array:
        """Like `erase_record`, and also remove the entity's id."""
        self.ids.remove_index(entity_index)
        return self.erase_record(entity_index)

    def erase_record(self, entity_index: int) -> Array:
        """Remove a user's record. Remove and return the tokens that only it had."""
        tokens = np.unique(self._clear_slots(np.array([entity_index])))
        orphaned_tokens: Array = tokens[self.token_counts.array[tokens] == 0]
        for token in orphaned_tokens:
            self.tokens.remove_index(token)
        return orphaned_tokens

    def get_tokens(self, entity_indices: Array) -> Array:
        """Return the tokens of `entity_indices`, concatenated (int32)."""
        return self._entry_tokens.read_segments(get_segment_pairs(self.slots.array[entity_indices]))

    def get_feature_tokens(self, entity_indices: Array) -> tuple[Array, Array]:
        """Return the concatenated feature tokens of `entity_indices`, and how many each has."""
        indices = 2 * self.slots.array[entity_indices].astype(np.int64) + _FEATURES
        return self._entry_tokens.read_segments(indices), self._entry_tokens.get_lengths(indices)

    def count_tokens(self, entity_indices: Array) -> Array:
        """Return the number of tokens of each of `entity_indices`."""
        lengths = self._entry_tokens.get_lengths(
            get_segment_pairs(self.slots.array[entity_indices])
        )
        return np.asarray(lengths[_WORDS::2] + lengths[_FEATURES::2])

    def compact(self, entity_indices: Array) -> Self:
        """Return a store with only `entity_indices`, renumbered in that order, and their tokens."""
        store = type(self)()
        store.numeric_fields = set(self.numeric_fields)
        store.ids = self.ids.select(entity_indices)
        store._grow_entities()
        new_indices = np.flatnonzero(self.slots.array[entity_indices]).astype(np.int32)
        store._assign_slots(new_indices)
        starts = range(0, len(new_indices), _COMPACTION_CHUNK_SIZE)
        chunks = [new_indices[start : start + _COMPACTION_CHUNK_SIZE] for start in starts]
        is_used = np.zeros(len(self.tokens), bool)
        for chunk in chunks:
            is_used[self.get_tokens(entity_indices[chunk])] = True
        store.tokens = self.tokens.select(np.flatnonzero(is_used).astype(np.int32))
        token_map = np.cumsum(is_used, dtype=np.int32) - 1
        store._copy_entities(self, entity_indices)
        for chunk in chunks:
            store._copy_records(self, self.slots.array[entity_indices[chunk]], chunk, token_map)
        return store

    def _copy_entities(self, source: Self, entity_indices: Array) -> None:
        """Copy what a subclass stores by entity, for `compact`."""

    def _copy_records(
        self, source: Self, source_slots: Array, entity_indices: Array, token_map: Array
    ) -> None:
        """Copy `source_slots` to `entity_indices`. `token_map` renumbers the tokens of `source`."""
        slots = self.slots.array[entity_indices]
        self._text_hashes.array[slots] = source._text_hashes.array[source_slots]
        entries = source._entry_tokens
        for part in _WORDS, _FEATURES:
            indices = 2 * source_slots.astype(np.int64) + part
            tokens = token_map[entries.read_segments(indices)]
            weights = read_segments(entries.segments.array, indices, source._entry_weights.array)
            lengths = entries.get_lengths(indices)
            self._write_tokens(entity_indices, part, TokenLists(lengths, tokens, weights))

    def _grow_entities(self) -> None:
        self.slots.grow(len(self))

    def _grow_slots(self, slot_count: int) -> None:
        self._text_hashes.grow(slot_count)
        self._entry_tokens.segments.grow(2 * slot_count)

    def _assign_slots(self, entity_indices: Array) -> Array:
        """Return the slots (int64) of `entity_indices`, allocating those that they lack."""
        new_entities = entity_indices[self.slots.array[entity_indices] == 0]
        if len(new_entities):
            self.slots.array[new_entities] = self.slot_count + np.arange(len(new_entities))
            self._grow_slots(self.slot_count + len(new_entities))
        return self.slots.array[entity_indices].astype(np.int64)

    def _store_records(self, batch: ParsedRecords) -> Array:
        """Return whether each record changed for a model (bool)."""
        if batch.has_new_text.any():
            words = tokenize_texts(compress(batch.records, batch.has_new_text), self.tokens)
            self._write_tokens(batch.entity_indices[batch.has_new_text], _WORDS, words)
        features = tokenize_features(batch.features, len(batch.records), self.tokens)
        changes = self._write_tokens(batch.entity_indices, _FEATURES, features)
        return np.asarray(changes.is_changed | batch.has_new_text)

    def _write_tokens(self, entity_indices: Array, part: int, lists: TokenLists) -> TokenChanges:
        """Replace the tokens in `part`, _WORDS or _FEATURES, of each entity."""
        segment_indices = 2 * self.slots.array[entity_indices].astype(np.int64) + part
        entries = self._entry_tokens
        old_segments = entries.segments.array.take(segment_indices)
        entries.resize_segments(segment_indices, lists.lengths)
        return replace_tokens(
            old_segments,
            entries.segments.array.take(segment_indices),
            entity_indices,
            lists.tokens,
            lists.weights,
            entries.values.array,
            self._entry_weights.grow(len(entries.values)),
            self.token_counts.grow(len(self.tokens)),
        )

    def _clear_slots(self, entity_indices: Array) -> Array:
        """Detach the entities from their records, and return the tokens of those records."""
        tokens = self.get_tokens(entity_indices)
        np.subtract.at(self.token_counts.array, tokens, 1)
        self.slots.array[entity_indices] = 0
        return tokens


def _hash_record_text(record: Record) -> int:
    text = f"{record.get('title') or ''}\0{record.get('description') or ''}"
    return xxh3_64_intdigest(text.encode())
