"""The users, items and interactions of the log in memory, independent of any model."""

import copy
from collections.abc import Iterable, Iterator
from itertools import batched, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from warmfm_kernels.interactions import EVENT_DTYPE, EXPIRED
from warmfm_kernels.jit import Array

from warmfm.dataset.arrays import NO_INDICES, GrowableArray, concatenate_indices
from warmfm.dataset.catalog import ItemCatalog
from warmfm.dataset.changes import DatasetChanges
from warmfm.dataset.entities import EntityStore
from warmfm.dataset.interaction_types import InteractionTypeTable
from warmfm.dataset.interactions import InteractionStore
from warmfm.dataset.purchases import PurchaseIndex
from warmfm.dataset.vocabulary import hash_name
from warmfm.errors import NotFound
from warmfm.schemas.event_log import (
    InteractionColumns,
    LogBatch,
    RevisedInteractions,
    UserReset,
    pack_names,
)
from warmfm.schemas.settings import FieldDefinition, Settings
from warmfm.schemas.source_events import PURCHASE_TYPE

_COMPACTED_EVENTS_PER_CHUNK = 1 << 20
_MAX_RESERVED_EVENTS = 1 << 24  # 1 GB of address space
_EVENTS_PER_ITEM_REFRESH = 16  # their relative cost


class SliceSizes(NamedTuple):
    """The most that one slice of a batch applies, so that requests can run between slices."""

    record_count: int = 5_000
    revision_count: int = 100_000
    reweighted_event_count: int = 1 << 20


class Dataset:
    """Applies log batches to the stores of users, items and interactions."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.interaction_types = InteractionTypeTable(settings)
        self.users = EntityStore()
        self.items = ItemCatalog()
        self.interactions = InteractionStore(self.interaction_types.weights)
        self.purchases = PurchaseIndex()
        # Kept up to date because `sizes` is polled, and counting these is fast.
        self._user_exists = GrowableArray(np.bool_)
        self._item_exists = GrowableArray(np.bool_)

    @classmethod
    def from_batches(cls, batches: Iterable[LogBatch]) -> Self:
        """Load a whole log, whose first batch holds the settings."""
        dataset = cls(Settings())
        for batch in batches:
            if batch.settings:
                dataset = cls(batch.settings)
            dataset._register_fields(batch.fields)
            if batch.items:
                dataset.items.write_records(batch.items)
            if batch.users:
                dataset.users.write_records(batch.users)
            if batch.interactions is not None:
                # Stock updates and deletions also take positions, so the head is only a bound.
                dataset.interactions.reserve_events(min(batch.head_position, _MAX_RESERVED_EVENTS))
                dataset._append_events(dataset._encode_interactions(batch.interactions))
        dataset._finish_load()
        return dataset

    def apply_batch(self, batch: LogBatch) -> DatasetChanges:
        changes = DatasetChanges()
        for slice_changes in self.apply_batch_in_slices(batch, SliceSizes()):
            changes.extend(slice_changes)
        return changes

    def apply_batch_in_slices(self, batch: LogBatch, sizes: SliceSizes) -> Iterator[DatasetChanges]:
        """The dataset can serve requests after each slice, once its changes have been passed on."""
        for changes in self._apply_slices(batch, sizes):
            self.interactions.ensure_capacity(len(self.users), len(self.items))
            changed_users = [*changes.user_indices, *changes.revised_users, *changes.removed_users]
            self._update_existence(
                concatenate_indices(changed_users), concatenate_indices(changes.item_indices)
            )
            yield changes

    def compact(self) -> Dataset:
        """Return a copy without erased events, replaced records, or unused ids and tokens."""
        user_indices = np.flatnonzero(self.has_user(slice(None)))
        item_indices = np.flatnonzero(self._is_item_in_use(slice(None)))
        dataset = Dataset(self.settings)
        dataset.interaction_types = copy.deepcopy(self.interaction_types)
        dataset.users = self.users.compact(user_indices)
        dataset.items = self.items.compact(item_indices)
        dataset.interactions = InteractionStore(dataset.interaction_types.weights)
        dataset.interactions.reserve_events(len(self.interactions))
        new_users = _invert_indices(user_indices, len(self.users))
        new_items = _invert_indices(item_indices, len(self.items))
        for start in range(0, len(self.interactions.events), _COMPACTED_EVENTS_PER_CHUNK):
            events = self.interactions.events[start : start + _COMPACTED_EVENTS_PER_CHUNK]
            events = events.compress(events["user"] >= 0)
            events["user"] = new_users[events["user"]]
            events["item"] = new_items[events["item"]]
            dataset.interactions.append_events(events)
        dataset._finish_load()
        return dataset

    def with_events(self, events: Array) -> Self:
        """Return a shallow copy that shares users and items, with `events` as its interactions."""
        dataset = copy.copy(self)
        dataset.interactions = InteractionStore(self.interaction_types.weights)
        dataset.interactions.ensure_capacity(len(self.users), len(self.items))
        dataset.purchases = PurchaseIndex()
        dataset.append_events(events)
        return dataset

    def append_events(self, events: Array) -> DatasetChanges:
        """Append and index `events` (EVENT_DTYPE [n]), whose users and items must exist."""
        self.purchases.add_events(events, len(self.interactions.events), self.purchase_type)
        self.interactions.append_events(events)
        return DatasetChanges(weight_deltas=[self.interactions.index_new_events()])

    def get_item_index(self, item_id: str) -> int:
        """Raise NotFound unless the item exists."""
        item_index = self.items.ids.find_index(item_id)
        if item_index < 0 or not self.items.get_existence_mask(item_index):
            raise NotFound(f"No item {item_id!r}.")
        return item_index

    def find_history_items(self, item_ids: list[str]) -> Array:
        """Return the indices (int32) of those of `item_ids` that have a record or an interaction.

        Whether any other id is known depends on what this process has read before.
        """
        item_indices = self.items.ids.find_packed_indices(pack_names(item_ids))
        item_indices = item_indices[item_indices >= 0]
        return np.asarray(item_indices[self._is_item_in_use(item_indices)])

    def get_user_index(self, user_id: str) -> int:
        """Raise NotFound unless the user has a record or an interaction."""
        user_index = self.users.ids.find_index(user_id)
        if user_index < 0 or not self.has_user(user_index):
            raise NotFound(f"No user {user_id!r}.")
        return user_index

    def find_reset_users(self, resets: list[UserReset]) -> Array:
        """Return the indices (int32) of the known users among `resets`."""
        if not resets:
            return NO_INDICES
        id_hashes = np.array([reset.id_hash for reset in resets], np.uint64)
        return np.flatnonzero(np.isin(self.users.ids.hashes.array, id_hashes)).astype(np.int32)

    def has_user(self, user_indices: Array | slice | int) -> Array:
        """Return whether each user has an interaction or a record."""
        has_history = self.interactions.arrays.segments["length"][user_indices] > 0
        return np.asarray(has_history | (self.users.slots.array[user_indices] > 0))

    @property
    def purchase_type(self) -> int:
        """The index of the type `purchase`, or -1 if the settings lack it."""
        return self.interaction_types.indices.get(PURCHASE_TYPE, -1)

    @property
    def sizes(self) -> dict[str, Any]:
        return {
            "users": int(np.count_nonzero(self._user_exists.array)),
            "items": int(np.count_nonzero(self._item_exists.array)),
            "interactions": len(self.interactions) - self.interactions.expired_count,
        }

    @property
    def settings_fingerprint(self) -> str:
        """A hash of the settings, field types and vector names whose change requires a retrain."""
        settings_json = self.settings.model_dump_json(
            include={"types": {"__all__": {"weight", "hides"}}, "rating": True}
        )
        # "auto" hashes like the former default, so that an upgrade does not force a retrain.
        settings_json = settings_json.replace('"hides":"auto"', '"hides":true')
        user_fields = sorted(self.users.numeric_fields)
        item_fields = sorted(self.items.numeric_fields)
        vector_names = "\0".join(self.items.vector_names)
        return str(hash_name(f"{settings_json}{user_fields}{item_fields}{vector_names}"))

    def _is_item_in_use(self, item_indices: Array | slice) -> Array:
        """Return whether each item exists, or was deleted and still has interactions."""
        has_interactions = self.items.metadata["interaction_count"][item_indices] > 0
        return np.asarray(self.items.get_existence_mask(item_indices) | has_interactions)

    def _finish_load(self) -> None:
        self.interactions.ensure_capacity(len(self.users), len(self.items))
        self.interactions.index_new_events()
        self.purchases.add_events(self.interactions.events, 0, self.purchase_type)
        self._update_existence(slice(None), slice(None))

    def _update_existence(self, user_indices: Array | slice, item_indices: Array | slice) -> None:
        self._user_exists.grow(len(self.users))[user_indices] = self.has_user(user_indices)
        item_exists = self.items.get_existence_mask(item_indices)
        self._item_exists.grow(len(self.items))[item_indices] = item_exists

    def _apply_slices(self, batch: LogBatch, sizes: SliceSizes) -> Iterator[DatasetChanges]:
        self._register_fields(batch.fields)
        if batch.settings:
            yield from self._apply_settings(batch.settings, sizes.reweighted_event_count)
        if batch.revised:
            yield from self._revise_interactions(batch.revised, sizes.revision_count)
        if batch.user_resets:
            yield self._reset_users(batch.user_resets)
        for items in batched(batch.items, sizes.record_count, strict=False):
            yield DatasetChanges(item_indices=[self.items.write_records(list(items))])
        for users in batched(batch.users, sizes.record_count, strict=False):
            yield DatasetChanges(user_indices=[self.users.write_records(list(users))])
        if batch.interactions is not None:
            events = self._encode_interactions(batch.interactions)
            self.purchases.add_events(events, len(self.interactions.events), self.purchase_type)
            self._append_events(events)
            self._user_exists.grow(len(self.users))[events["user"]] = True
            weight_deltas = self.interactions.index_new_events()
            yield DatasetChanges([np.unique(events["item"])], weight_deltas=[weight_deltas])

    def _register_fields(self, definitions: list[FieldDefinition]) -> None:
        for entity, section, name, kind in definitions:
            numeric_fields = (self.items if entity == "item" else self.users).numeric_fields
            if section == "features" and kind == "number":
                numeric_fields.add(name)
            elif section == "features":
                numeric_fields.discard(name)
            if entity == "item":
                self.items.field_types[section, name] = kind

    def _apply_settings(self, settings: Settings, slice_size: int) -> Iterator[DatasetChanges]:
        """Recompute the users who have an event of a changed type, `slice_size` events at once."""
        self.settings = settings
        is_changed = self.interaction_types.apply_settings(settings)
        if not is_changed.any():
            return
        interactions = self.interactions
        user_ends = interactions.arrays.segments["length"].cumsum()
        event_ends = np.arange(slice_size, len(interactions), slice_size)
        bounds = np.unique([0, *np.searchsorted(user_ends, event_ends), len(user_ends)])
        for first_user, stop_user in pairwise(bounds):
            event_indices, _ = interactions.get_user_events(np.arange(first_user, stop_user))
            event_indices = event_indices[is_changed[interactions.events["type"][event_indices]]]
            events = interactions.events.take(event_indices)
            interactions.events["flags"][event_indices] = self.interaction_types.compute_flags(
                events["type"], events["value"], events["flags"] & EXPIRED > 0
            )
            users = np.unique(events["user"])
            weight_deltas = interactions.recompute_weights(users)
            yield DatasetChanges(weight_deltas=[weight_deltas], revised_users=[users])
        item_indices = np.flatnonzero(self.items.metadata["interaction_count"]).astype(np.int32)
        chunk_count = len(item_indices) * _EVENTS_PER_ITEM_REFRESH // slice_size + 1
        for chunk in np.array_split(item_indices, chunk_count):
            yield DatasetChanges(item_indices=[chunk])

    def _revise_interactions(
        self, revised: RevisedInteractions, slice_size: int
    ) -> Iterator[DatasetChanges]:
        interactions = self.interactions
        event_indices = interactions.find_events(revised.positions)
        replacements = interactions.events[event_indices]
        replacements["user"] = -1
        if revised.current is not None:
            current = self._encode_interactions(revised.current)
            is_known = np.isin(current["position"], replacements["position"])
            indices = np.searchsorted(replacements["position"], current["position"][is_known])
            replacements[indices] = current[is_known]
        for start in range(0, len(event_indices), slice_size):
            chunk = slice(start, start + slice_size)
            yield self._replace_events(event_indices[chunk], replacements[chunk])

    def _replace_events(self, event_indices: Array, replacements: Array) -> DatasetChanges:
        old_events = self.interactions.events[event_indices]
        is_erased = replacements["user"] < 0
        erased_items = old_events["item"][is_erased]
        np.subtract.at(self.items.metadata["interaction_count"], erased_items, 1)
        self.purchases.remove_events(old_events, event_indices)
        self.purchases.add_events(replacements, event_indices, self.purchase_type)
        weight_deltas = self.interactions.replace_events(event_indices, replacements)
        users = np.union1d(old_events["user"], replacements["user"][~is_erased])
        return DatasetChanges(
            item_indices=[old_events["item"]],
            weight_deltas=weight_deltas,
            revised_events=[event_indices],
            replaced_events=[old_events],
            retimed_events=[
                event_indices[is_erased | (old_events["time"] != replacements["time"])]
            ],
            revised_users=[users],
            removed_users=[users[self.interactions.arrays.segments["length"][users] == 0]],
        )

    def _reset_users(self, resets: list[UserReset]) -> DatasetChanges:
        changes = DatasetChanges(removed_users=[self.find_reset_users(resets)])
        for user in self.find_reset_users([reset for reset in resets if reset.is_erasure]):
            # Rows are read in their current state, so it can already hold a later merge's events.
            if self.interactions.arrays.segments["length"][user]:
                changes.removed_tokens.append(self.users.erase_record(user))
            else:
                changes.removed_tokens.append(self.users.erase_entity(user))
        return changes

    def _encode_interactions(self, interactions: InteractionColumns) -> Array:
        """Return EVENT_DTYPE [n], adding the users and items that are new."""
        events = np.zeros(len(interactions.positions), EVENT_DTYPE)
        events["user"] = self.users.add_packed_ids(interactions.user_ids)
        events["item"] = self.items.add_packed_ids(interactions.item_ids)
        events["type"] = type_indices = self.interaction_types.encode_types(interactions.types)
        events["value"] = values = interactions.values.astype(np.float32)
        events["quantity"] = interactions.quantities
        events["order_key"] = interactions.order_keys
        events["flags"] = self.interaction_types.compute_flags(
            type_indices, values, interactions.is_expired
        )
        events["time"] = np.fmax(interactions.times, -np.inf)  # which replaces NaN
        events["position"] = interactions.positions
        self.interactions.ensure_capacity(len(self.users), len(self.items))
        return events

    def _append_events(self, events: Array) -> None:
        np.add.at(self.items.metadata["interaction_count"], events["item"], np.int32(1))
        self.interactions.append_events(events)


def _invert_indices(indices: Array, size: int) -> Array:
    """Return int32 [size], which maps each of `indices` to its own index in that array."""
    inverse = np.full(size, -1, np.int32)
    inverse[indices] = np.arange(len(indices))
    return inverse
