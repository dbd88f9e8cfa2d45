"""Trains the sequence encoder with Adagrad, on a whole log or in incremental steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.sequence_encoder import (
    COMPONENT_COUNT,
    CONTEXT_LENGTH,
    NETWORK_ROW_COUNT,
    ROW_WIDTH,
)
from warmfm_kernels.sequence_training import BatchEvents, apply_adagrad_steps

from warmfm.dataset.arrays import GrowableArray, deduplicate_in_order
from warmfm.features.metadata import NewRowNames
from warmfm.features.model_view import ModelView
from warmfm.model.sequence_network import Negatives, Network, compute_gradients
from warmfm.training.sequence_windows import SequenceWindows, WindowBatch

MIN_QUERY_COUNT = 5_000  # fewer are too few for the network's 41,000 parameters
_MAX_TARGET_EVENTS = 1_500_000  # the newest
# A fit makes about this many predictions, within the range of epochs.
_TARGET_BUDGET = 4_000_000
_EPOCH_RANGE = 3, 10
_BATCH_SIZE_RANGE = 128, 512  # queries
_MIN_BATCHES_PER_EPOCH = 100
_NEGATIVE_COUNT_RANGE = 32, 256
_NEGATIVES_PER_QUERY = 8
_ITEM_LEARNING_RATE = 0.15
_NETWORK_LEARNING_RATE = 0.05
_NETWORK_INITIAL_ACCUMULATOR = 10
_ITEM_INITIAL_STD = 0.1
# The learning rates fall linearly to this fraction during the second half of a fit.
_FINAL_RATE_FACTOR = 0.05
_INCREMENTAL_RATE_FACTOR = 0.5
# Sparse data overfits sooner. The rate is interpolated in the log of the events per item.
_DROPOUT_RATE_BY_DENSITY = {12: 0.5, 25: 0.3, 200: 0.1}
_DROPOUT_NOISE = np.random.default_rng(0).random((1024, COMPONENT_COUNT), np.float32)
# Every row that a step changes is written to Postgres and sent to each replica. So a step updates
# only the newest items of a context, and the network only once for each block of events.
_INCREMENTAL_CONTEXT_LENGTH = 8
NETWORK_BLOCK_SIZE = 256
_NETWORK_ROWS = np.arange(NETWORK_ROW_COUNT)


class EncoderState(NamedTuple):
    """A copy of an encoder, for another model view of the same items.

    Attributes:
        item_indices: int32, the item of each row after the network's.
        values: float32 [rows, ROW_WIDTH].
        accumulators: float32 [rows, ROW_WIDTH].
    """

    item_indices: Array
    values: Array
    accumulators: Array


class SequenceLearner:
    """The encoder's table with its accumulators. It has no rows if the model has no encoder."""

    def __init__(self, model_view: ModelView) -> None:
        self._model_view = model_view
        self._dataset = model_view.dataset
        self._row_map = model_view.sequence_rows
        self._values = GrowableArray(np.float32, ROW_WIDTH)
        self._accumulators = GrowableArray(np.float32, ROW_WIDTH, fill_value=1)

    def __len__(self) -> int:
        return len(self._values)

    def grow(self, row_count: int) -> None:
        self._values.grow(row_count)
        self._accumulators.grow(row_count)

    def read(self, parameter_rows: Array) -> tuple[Array, Array]:
        """Return copies of the values and accumulators, each float32 [n, ROW_WIDTH]."""
        return self._values.array[parameter_rows], self._accumulators.array[parameter_rows]

    def write(self, parameter_rows: Array, values: Array, accumulators: Array) -> None:
        self._values.array[parameter_rows] = values
        self._accumulators.array[parameter_rows] = accumulators

    def export_state(self) -> EncoderState:
        item_indices = self._row_map.row_entities.array[NETWORK_ROW_COUNT:].copy()
        return EncoderState(item_indices, *self.read(np.arange(len(self))))

    def load_state(self, state: EncoderState) -> None:
        """Allocate the rows of `state`, and copy it."""
        self._allocate_rows(state.item_indices)
        self._copy_rows(state)

    def fit_log(
        self, progress: Callable[[float], None], initial: EncoderState | None = None
    ) -> None:
        """Allocate rows and train on the newest events, continuing from `initial` if given.

        Without `initial`, do nothing if the log has fewer than MIN_QUERY_COUNT queries.
        """
        events = self._dataset.interactions.events
        target_events = np.flatnonzero(events["weight"] > 0)
        newest = np.argsort(events["time"][target_events], kind="stable")[-_MAX_TARGET_EVENTS:]
        target_events = target_events[newest]
        windows = SequenceWindows(self._model_view, target_events, len(events))
        if initial is None and windows.query_count < MIN_QUERY_COUNT:
            return
        rng = np.random.default_rng(initial is not None)
        items = deduplicate_in_order(windows.item_indices)
        target_counts = np.bincount(events["item"][target_events], minlength=items.max() + 1)
        self._initialize_rows(items[np.argsort(-target_counts[items], kind="stable")], rng)
        if initial is not None:
            self._copy_rows(initial)
        epoch_count = int(np.clip(round(_TARGET_BUDGET / len(target_events)), *_EPOCH_RANGE))
        batch_size = int(np.clip(windows.query_count // _MIN_BATCHES_PER_EPOCH, *_BATCH_SIZE_RANGE))
        dropout_masks = self._build_dropout_masks(len(target_events))
        batch_count = epoch_count * windows.count_batches(batch_size)
        batches = (
            batch for _ in range(epoch_count) for batch in windows.generate_batches(batch_size, rng)
        )
        for batch_index, batch in enumerate(batches):
            progress(fraction := batch_index / batch_count)
            negatives = self._sample_negatives(batch_size, len(events), rng)
            rate_factor = min(1, max(2 * (1 - fraction), _FINAL_RATE_FACTOR))
            self._train_batch(batch, negatives, dropout_masks, rng, rate_factor)

    def train_step(self, start: int, stop: int, seed: int) -> tuple[NewRowNames, Array]:
        """Train on the events with indices in [start, stop), allocating rows to new items.

        Returns the names of the new rows, and the sorted rows that changed, including those.
        """
        first_new_row = len(self)
        if not first_new_row or start == stop:
            return self._row_map.get_row_names(first_new_row, first_new_row), _NETWORK_ROWS[:0]
        completes_block = start // NETWORK_BLOCK_SIZE < stop // NETWORK_BLOCK_SIZE
        if completes_block:
            start -= start % NETWORK_BLOCK_SIZE
        weights = self._dataset.interactions.events["weight"][start:stop]
        windows = SequenceWindows(self._model_view, start + np.flatnonzero(weights > 0), stop)
        is_new = self._row_map.id_rows.array[windows.item_indices] < 0
        self._allocate_rows(deduplicate_in_order(windows.item_indices[is_new]))
        changed_rows = [np.arange(first_new_row, len(self))]
        rng = np.random.default_rng(seed)
        dropout_masks = self._build_dropout_masks(min(stop, _MAX_TARGET_EVENTS))
        for batch in windows.generate_batches(_BATCH_SIZE_RANGE[1], rng):
            changed_rows += self._train_batch(
                batch,
                self._sample_negatives(windows.query_count, stop, rng),
                dropout_masks,
                rng,
                _INCREMENTAL_RATE_FACTOR,
                _INCREMENTAL_CONTEXT_LENGTH,
                trains_network=completes_block,
            )
        return self._row_map.get_row_names(first_new_row), np.unique(np.concatenate(changed_rows))

    def _allocate_rows(self, item_indices: Array) -> None:
        self._row_map.allocate_rows(item_indices)
        self.grow(len(self._row_map))

    def _initialize_rows(self, item_indices: Array, rng: np.random.Generator) -> None:
        self._allocate_rows(item_indices)
        Network.from_table(self._values.array).initialize_weights(rng)
        self._accumulators.array[:NETWORK_ROW_COUNT] = _NETWORK_INITIAL_ACCUMULATOR
        noise = rng.standard_normal((len(item_indices), COMPONENT_COUNT), np.float32)
        self._values.array[NETWORK_ROW_COUNT:, :-1] = _ITEM_INITIAL_STD * noise

    def _copy_rows(self, state: EncoderState) -> None:
        """Copy the network, and the items of `state` that have a row."""
        rows = np.append(_NETWORK_ROWS, self._row_map.id_rows.array[state.item_indices])
        self.write(rows[rows >= 0], state.values[rows >= 0], state.accumulators[rows >= 0])

    def _build_dropout_masks(self, event_count: int) -> Array:
        log_density = np.log(event_count / (len(self) - NETWORK_ROW_COUNT))
        densities, rates = zip(*_DROPOUT_RATE_BY_DENSITY.items(), strict=True)
        rate = np.float32(np.interp(log_density, np.log(densities), rates))
        return np.asarray((rate <= _DROPOUT_NOISE) / (1 - rate), np.float32)

    def _sample_negatives(self, query_count: int, stop: int, rng: np.random.Generator) -> Negatives:
        """Sample parameter rows: half uniformly, and half by weight from the events before `stop`.

        Unlike sampling by a power of popularity, this needs no pass over the catalog.
        """
        lowest, highest = _NEGATIVE_COUNT_RANGE
        half_count = min(max(_NEGATIVES_PER_QUERY * query_count, lowest), highest) // 2
        item_row_count = len(self) - NETWORK_ROW_COUNT
        events = self._dataset.interactions.events
        pool = rng.integers(stop, size=2 * half_count)
        cumulative_weights = np.cumsum(events["weight"][pool], dtype=np.float64) + 1e-9
        quantiles = (np.arange(half_count) + rng.random()) / half_count
        pool_indices = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
        popular_rows = self._row_map.id_rows.array[events["item"][pool[pool_indices]]]
        uniform_rows = NETWORK_ROW_COUNT + rng.integers(item_row_count, size=half_count)
        rows = np.append(uniform_rows, popular_rows[popular_rows >= 0])
        rows, sample_counts = np.unique(rows, return_counts=True)
        totals = self._model_view.popularity.totals[self._row_map.row_entities.array[rows]]
        # Rounded, because the error of these running sums depends on how the log was batched.
        shares = np.maximum(totals.round(2), 0) / (cumulative_weights[-1] * stop / len(pool))
        expected_counts = half_count * (1 / item_row_count + np.minimum(shares, 1))
        return Negatives(rows, np.log(sample_counts / expected_counts).astype(np.float32))

    def _train_batch(
        self,
        batch: WindowBatch,
        negatives: Negatives,
        dropout_masks: Array,
        rng: np.random.Generator,
        rate_factor: float,
        trained_context_length: int = CONTEXT_LENGTH,
        *,
        trains_network: bool = True,
    ) -> list[Array]:
        """Update the parameters, and return the rows that changed: none if the batch diverged."""
        table = self._values.array
        event_rows = self._row_map.id_rows.array[batch.item_indices]
        rows, slots = np.unique(np.append(negatives.indices, event_rows), return_inverse=True)
        negative_slots, event_slots = np.split(slots, [len(negatives.indices)])
        mask_indices = rng.integers(len(dropout_masks), size=len(event_slots))
        with np.errstate(all="ignore"):
            gradients = compute_gradients(
                Network.from_table(table),
                table[rows],
                BatchEvents(event_slots, batch.flags, mask_indices, dropout_masks),
                negatives._replace(indices=negative_slots),
            )
            # If the squared gradients are finite, so is every value after an Adagrad step.
            squared_norm = sum(np.vdot(part, part) for part in (gradients.network, gradients.items))
        if not np.isfinite(squared_norm):
            return []
        is_trained = np.zeros(len(rows), bool)
        is_trained[negative_slots] = True
        is_trained[event_slots[batch.target_distances <= trained_context_length]] = True
        updates = [(rows[is_trained], gradients.items[is_trained], _ITEM_LEARNING_RATE)]
        if trains_network:
            updates.append((_NETWORK_ROWS, gradients.network, _NETWORK_LEARNING_RATE))
        for updated_rows, row_gradients, learning_rate in updates:
            step_size = np.float32(learning_rate * rate_factor)
            apply_adagrad_steps(
                table, self._accumulators.array, updated_rows, row_gradients, step_size
            )
        return [updated_rows for updated_rows, _, _ in updates]
