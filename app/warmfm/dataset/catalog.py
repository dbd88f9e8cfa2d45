"""The item catalog: tokens, JSON records, attribute columns and availability."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, override

import numpy as np
from warmfm_kernels import postings
from warmfm_kernels.jit import Array
from warmfm_kernels.record_tokens import TokenChanges
from warmfm_kernels.sketches import Sketches

from warmfm.dataset.arrays import GrowableArray
from warmfm.dataset.attribute_index import AttributeIndex
from warmfm.dataset.batch_tokenizer import TokenLists
from warmfm.dataset.entities import EntityStore, ParsedRecords
from warmfm.dataset.search_index import SearchIndex
from warmfm.dataset.segmented_array import SegmentedArray
from warmfm.dataset.sketches import SketchStore
from warmfm.dataset.tokenizer import Record
from warmfm.schemas.settings import Kind
from warmfm.schemas.timestamps import parse_time
from warmfm.schemas.vectors import TEXT_VECTOR_PREFIX

_ITEM_METADATA_DTYPE = np.dtype(
    [
        ("is_written", np.bool_),
        ("is_deleted", np.bool_),
        ("is_available", np.bool_),
        # An item without a record exists as long as an interaction refers to it.
        ("interaction_count", np.int32),
        ("created_at", np.float64),
        ("created_position", np.int64),
        ("published_at", np.float64),
        ("expires_at", np.float64),
    ],
    align=True,
)
# A record's JSON is stored in two segments, so that an edit does not touch the pages of its text.
# The second starts at this key, which follows the title and description. Any split is valid.
_FIELDS_MARKER = b',"features":'
_SPARE_FIELD_BYTES = 4  # a stock level or price can gain digits without moving the segment


class ItemCatalog(EntityStore):
    """An `EntityStore` of items that also keeps what filters and responses need."""

    def __init__(self) -> None:
        self.field_types: dict[tuple[str, str], Kind] = {}  # by (section, field name)
        self.attribute_index = AttributeIndex()
        self.search_index = SearchIndex()
        self._metadata = GrowableArray(
            _ITEM_METADATA_DTYPE, fill_value=(False, False, False, 0, np.inf, 0, -np.inf, np.inf)
        )
        self._sketches = SketchStore()
        self._record_bytes = SegmentedArray(np.uint8)
        self._written_items = GrowableArray(np.int32)
        self._posting_roots = GrowableArray(np.uint32, fill_value=postings.NO_NODE)
        self._posting_nodes = GrowableArray(np.uint32, postings.NODE_WIDTH)
        super().__init__()

    @property
    def metadata(self) -> Array:
        """A structured array of _ITEM_METADATA_DTYPE, [items]."""
        return self._metadata.array

    @property
    def write_count(self) -> int:
        """The number of changes to items' texts, vectors or categories since compaction."""
        return len(self._written_items)

    def get_items_written_since(self, write_count: int) -> Array:
        """Return the item index of each write that `write_count` did not yet include."""
        return np.asarray(self._written_items.array[write_count:])

    @property
    def vector_names(self) -> list[str]:
        return self._sketches.names

    @property
    def own_vector_names(self) -> list[str]:
        """The names that were written with the items, without those of the text model."""
        return [name for name in self.vector_names if not name.startswith(TEXT_VECTOR_PREFIX)]

    def iterate_sketches(self) -> Iterator[tuple[str, Sketches]]:
        """Yield each of `vector_names`, in order, with its sketches."""
        return self._sketches.iterate_sketches(self.slots.array)

    def find_items_with_tokens(self, tokens: Array, limit: int) -> Array:
        """Return, concatenated, the `limit` most recently created items that have each token."""
        return postings.read_postings(self._get_posting_heaps(), self.slots.array, tokens, limit)

    @contextmanager
    def mask_records(self, item_indices: Array) -> Iterator[None]:
        """Temporarily treat `item_indices` as unavailable and their records as absent."""
        slots = self.slots.array[item_indices]
        metadata = self.metadata[item_indices]
        tokens = self._clear_slots(item_indices)
        self.metadata["is_written"][item_indices] = True
        self.metadata["is_available"][item_indices] = False
        try:
            yield
        finally:
            np.add.at(self.token_counts.array, tokens, 1)
            self.slots.array[item_indices] = slots
            self.metadata[item_indices] = metadata

    def get_record(self, item_index: int) -> bytes | None:
        """Return an item's JSON, or None if it has no record or is deleted."""
        index = 2 * int(self.slots.array[item_index])
        segments = self._record_bytes.segments.array[index : index + 2].tolist()
        buffer = self._record_bytes.values.array.data
        return b"".join([buffer[start : start + length] for start, length, _ in segments]) or None

    def get_existence_mask(self, item_indices: Array | slice | int = slice(None)) -> Array:
        """Return whether each item has a live record, or was never written but has interactions."""
        metadata = self.metadata[item_indices]
        has_interactions = metadata["interaction_count"] > 0
        return np.where(metadata["is_written"], ~metadata["is_deleted"], has_interactions)

    def get_availability_mask(self, item_indices: Array | slice, time: float) -> Array:
        """Return whether each item is available, published and not expired at Unix time `time`."""
        metadata = self.metadata[item_indices]
        has_interactions = metadata["interaction_count"] > 0
        is_available = np.where(metadata["is_written"], metadata["is_available"], has_interactions)
        is_current = (metadata["published_at"] <= time) & (time < metadata["expires_at"])
        return np.asarray(is_available & is_current)

    @override
    def _grow_entities(self) -> None:
        super()._grow_entities()
        self._metadata.grow(len(self))
        self.search_index.grow(len(self))

    @override
    def _grow_slots(self, slot_count: int) -> None:
        super()._grow_slots(slot_count)
        self._record_bytes.segments.grow(2 * slot_count)
        self.attribute_index.grow(slot_count)
        self._sketches.grow(slot_count)

    @override
    def _store_records(self, batch: ParsedRecords) -> Array:
        has_new_metadata = self._write_metadata(batch)  # first, since it orders the posting lists
        has_new_tokens = super()._store_records(batch)
        recategorized = self.attribute_index.write_records(
            batch.slots, batch.records, batch.features
        )
        self.search_index.write_records(batch)
        packed_sketches = [version.sketches for version in batch.versions]
        has_new_vectors = self._sketches.write_sketches(batch.slots, packed_sketches)
        is_rewritten = batch.has_new_text | has_new_vectors
        if len(recategorized):
            is_rewritten = is_rewritten | np.isin(batch.slots, recategorized)
        self._written_items.extend(batch.entity_indices[is_rewritten])
        self._write_json(batch.slots, [version.record or b"" for version in batch.versions])
        return np.asarray(has_new_tokens | has_new_metadata | has_new_vectors)

    def _write_metadata(self, batch: ParsedRecords) -> Array:
        """Return whether the metadata of each record changed (bool)."""
        versions, records = batch.versions, batch.records
        columns = {
            "is_written": True,
            "is_deleted": [version.record is None for version in versions],
            "is_available": [bool(record.get("available")) for record in records],
            "created_at": [version.created_at for version in versions],
            "created_position": [version.created_position for version in versions],
            "published_at": _parse_times(records, "published_at", -np.inf),
            "expires_at": _parse_times(records, "expires_at", np.inf),
        }
        metadata = self.metadata.take(batch.entity_indices)
        is_changed = np.zeros(len(records), bool)
        for name, values in columns.items():
            new_values = np.array(values, metadata.dtype[name])
            is_changed |= metadata[name] != new_values
            metadata[name] = new_values
        self.metadata.put(batch.entity_indices[is_changed], metadata[is_changed])
        return is_changed

    def _write_json(self, slots: Array, payloads: list[bytes]) -> None:
        texts = [payload.partition(_FIELDS_MARKER)[0] for payload in payloads]
        fields = [payload[len(text) :] for payload, text in zip(payloads, texts, strict=True)]
        for part, contents in enumerate([texts, fields]):
            lengths = np.fromiter(map(len, contents), np.int64, len(contents))
            buffer = np.frombuffer(bytearray().join(contents), np.uint8)
            self._write_json_part(slots, part, lengths, buffer)

    def _write_json_part(self, slots: Array, part: int, lengths: Array, contents: Array) -> None:
        spare_capacity = _SPARE_FIELD_BYTES if part else 0
        self._record_bytes.write_segments(2 * slots + part, lengths, contents, spare_capacity)

    @override
    def _write_tokens(self, entity_indices: Array, part: int, lists: TokenLists) -> TokenChanges:
        changes = super()._write_tokens(entity_indices, part, lists)
        if not changes.is_changed.any():
            return changes
        entry_tokens = self._entry_tokens.values.array
        if len(entry_tokens) > postings.NO_NODE:
            raise OverflowError(f"the items have more than {postings.NO_NODE:,} tokens in total")
        self._posting_nodes.grow(len(entry_tokens))
        heaps = self._get_posting_heaps()
        postings.remove_postings(heaps, changes.removed_entries, changes.removed_tokens)
        postings.add_postings(heaps, changes.added_entries, changes.added_owners, entry_tokens)
        return changes

    def _get_posting_heaps(self) -> postings.PostingHeaps:
        roots = self._posting_roots.grow(len(self.tokens))
        nodes = self._posting_nodes.array
        return postings.PostingHeaps(roots, nodes, self.metadata, self.ids.hashes.array)

    @override
    def _copy_entities(self, source: Self, entity_indices: Array) -> None:
        self.field_types = dict(source.field_types)
        source.metadata.take(entity_indices, out=self.metadata, mode="clip")  # without a buffer
        self.search_index.copy_items(source.search_index, entity_indices)

    @override
    def _copy_records(
        self, source: Self, source_slots: Array, entity_indices: Array, token_map: Array
    ) -> None:
        super()._copy_records(source, source_slots, entity_indices, token_map)
        slots = self.slots.array[entity_indices].astype(np.int64)
        source_slots = source_slots.astype(np.int64)
        self.attribute_index.copy_records(source.attribute_index, source_slots, slots)
        self._sketches.copy_sketches(source._sketches, source_slots, slots)
        for part in range(2):
            indices = 2 * source_slots + part
            contents = source._record_bytes.read_segments(indices)
            self._write_json_part(slots, part, source._record_bytes.get_lengths(indices), contents)


def _parse_times(records: list[Record], field: str, default: float) -> list[float]:
    return [parse_time(record[field]) if record.get(field) else default for record in records]
