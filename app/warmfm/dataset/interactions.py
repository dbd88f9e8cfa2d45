"""The in-memory interactions, with an index by user."""

from typing import Any, NamedTuple

import numpy as np
from warmfm_kernels import event_weights, interactions
from warmfm_kernels.interactions import EVENT_DTYPE, EXPIRED, SEGMENT_DTYPE, InteractionArrays
from warmfm_kernels.jit import Array

from warmfm.dataset.arrays import GrowableArray

_BITS_PER_WORD = 64


class WeightDeltas(NamedTuple):
    """Changes to the effective weights of events.

    Attributes:
        event_indices: integer [n].
        deltas: float32 [n].
    """

    event_indices: Array
    deltas: Array


class InteractionStore:
    """All events in log order, indexed by user. Its length excludes erased events.

    Attributes:
        expired_count: the number of events that are kept only to hide their items.
        revision_count: increases whenever events are erased, expire or change their time.
    """

    def __init__(self, type_weights: Array) -> None:
        self._events = GrowableArray(EVENT_DTYPE)
        self._user_event_indices = GrowableArray(np.int32)
        self._segments = GrowableArray(SEGMENT_DTYPE)
        self._item_scratch = GrowableArray(np.int32, 2)
        self._type_weights = type_weights
        self._indexed_event_count = 0
        self._erased_bits = GrowableArray(np.uint64)  # one bit for each event
        self._erased_counts: Array | None = None  # cached: those before each word of the bits
        self.erased_count = 0
        self.expired_count = 0
        self.revision_count = 0
        self.ensure_capacity(0, 0)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"arrays": None}  # views, which must not become copies

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.ensure_capacity(0, 0)

    def __len__(self) -> int:
        return len(self._events) - self.erased_count

    @property
    def events(self) -> Array:
        """EVENT_DTYPE [events], including erased events, whose user is -1."""
        return self._events.array

    def ensure_capacity(self, user_count: int, item_count: int) -> None:
        """Grow the per-user and per-item arrays to these counts, and rebuild `arrays`."""
        segments = self._segments.grow(user_count)
        item_scratch = self._item_scratch.grow(item_count)
        self.arrays = InteractionArrays(
            self.events, self._user_event_indices.array, segments, self._type_weights, item_scratch
        )

    def reserve_events(self, event_count: int) -> None:
        """Avoid copying the events while they grow to `event_count`."""
        self._events.reserve(event_count)
        self.ensure_capacity(0, 0)

    def append_events(self, events: Array) -> None:
        """Append events. They have no weight and no index entry until `index_new_events`."""
        first_event = len(self.events)
        self._events.extend(events)
        self.events["weight"][first_event:] = 0
        self.expired_count += _count_expired(events)

    def index_new_events(self) -> WeightDeltas:
        """Index the appended events by user, and recompute those users' effective weights."""
        event_indices = np.arange(self._indexed_event_count, len(self.events), dtype=np.int32)
        self._indexed_event_count = len(self.events)
        return self._index_events(event_indices)

    def find_first_event_after(self, position: int) -> int:
        """Return the index of the first event whose log position is greater than `position`."""
        return int(interactions.find_events_after(self.events, np.array([position], np.int64))[0])

    def find_events(self, positions: Array) -> Array:
        """Return the indices (int32) of the non-erased events at `positions`, int64 [n]."""
        event_indices = interactions.find_events_after(self.events, positions - 1)
        is_in_range = event_indices < len(self.events)
        events = self.events[event_indices[is_in_range]]
        is_found = (events["position"] == positions[is_in_range]) & (events["user"] >= 0)
        return np.asarray(event_indices[is_in_range][is_found], np.int32)

    def count_events_from(self, event_indices: Array) -> Array:
        """Return the number of non-erased events from each of `event_indices` (int [n]) on."""
        counts = len(self) - event_indices
        if not self.erased_count:
            return counts
        words = self._erased_bits.array
        if self._erased_counts is None:
            self._erased_counts = np.append(0, np.bitwise_count(words).cumsum(dtype=np.int64))
        # The last word is always zero, so it stands for every later one.
        word_indices = np.minimum(event_indices // _BITS_PER_WORD, len(words) - 1)
        earlier_bits = words[word_indices] & (_get_bit_masks(event_indices) - np.uint64(1))
        return np.asarray(
            counts + self._erased_counts[word_indices] + np.bitwise_count(earlier_bits)
        )

    def get_user_events(self, user_indices: Array) -> tuple[Array, Array]:
        """Return the event indices of `user_indices`, concatenated, and their indptr."""
        return interactions.gather_user_events(self.arrays, user_indices.astype(np.int32))

    def replace_events(self, event_indices: Array, replacements: Array) -> list[WeightDeltas]:
        """Overwrite indexed events with `replacements`, EVENT_DTYPE [n]. User -1 erases one."""
        old_events = self.events[event_indices]
        old_users = np.unique(old_events["user"])
        self.events["user"][event_indices] = -1
        event_weights.unindex_events(self.arrays, old_users)
        is_erased = replacements["user"] < 0
        self.events[event_indices] = replacements
        self.events["weight"][event_indices] = 0
        self.events["flags"][event_indices[is_erased]] = 0
        self._mark_erased(event_indices[is_erased])
        self.expired_count += _count_expired(replacements[~is_erased]) - _count_expired(old_events)
        is_same_time = np.array_equal(old_events["time"], replacements["time"])
        is_same_expiry = _count_expired(old_events) == _count_expired(replacements)
        self.revision_count += bool(is_erased.any() or not (is_same_time and is_same_expiry))
        return [
            WeightDeltas(event_indices, -old_events["weight"]),
            self.recompute_weights(old_users),
            self._index_events(event_indices[~is_erased]),
        ]

    def recompute_weights(self, user_indices: Array) -> WeightDeltas:
        """Recompute the whole histories of `user_indices`, distinct int32 [n]."""
        lengths = np.zeros(len(user_indices), np.int32)
        return WeightDeltas(*event_weights.recompute_weights(self.arrays, user_indices, lengths))

    def _mark_erased(self, event_indices: Array) -> None:
        if len(event_indices):
            word_indices = event_indices // _BITS_PER_WORD
            words = self._erased_bits.grow(int(word_indices.max()) + 2)
            np.bitwise_or.at(words, word_indices, _get_bit_masks(event_indices))
            self._erased_counts = None
            self.erased_count += len(event_indices)

    def _index_events(self, event_indices: Array) -> WeightDeltas:
        """Add events to their users' segments, relocating full segments, and recompute weights."""
        event_users = self.events["user"][event_indices]
        user_indices, added_counts = np.unique(event_users, return_counts=True)
        segments = self._segments.array
        old_lengths = segments["length"][user_indices]
        is_full = old_lengths + added_counts > segments["capacity"][user_indices]
        capacities = (2 * old_lengths + added_counts)[is_full]
        starts = len(self._user_event_indices) + capacities.cumsum() - capacities
        segments["capacity"][user_indices[is_full]] = capacities
        self._user_event_indices.grow(len(self._user_event_indices) + int(capacities.sum()))
        self.ensure_capacity(0, 0)
        event_weights.index_events(self.arrays, event_indices, user_indices[is_full], starts)
        return WeightDeltas(
            *event_weights.recompute_weights(self.arrays, user_indices, old_lengths)
        )


def _get_bit_masks(event_indices: Array) -> Array:
    return np.uint64(1) << (event_indices % _BITS_PER_WORD).astype(np.uint64)


def _count_expired(events: Array) -> int:
    return int(np.count_nonzero(events["flags"] & EXPIRED))
