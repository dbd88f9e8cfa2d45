"""The sequence encoder's table for serving, and a quantized scan over its first item rows."""

import numpy as np
from warmfm_kernels.event_sequence import EventSequence
from warmfm_kernels.jit import Array
from warmfm_kernels.quantized_search import BLOCK_SIZE, NIBBLES_PER_WORD, quantize_vectors
from warmfm_kernels.sequence_encoder import (
    COMPONENT_COUNT,
    NETWORK_ROW_COUNT,
    ROW_WIDTH,
    encode_sequence,
    find_top_rows,
    write_sequence_inputs,
)

from warmfm.dataset.arrays import GrowableArray
from warmfm.features.metadata import EmbeddingRows
from warmfm.features.sequence_rows import SequenceRowMap

# A retrain allocates rows in descending order of popularity. Later rows are scored when another
# generator retrieves their items, so that the scan's cost does not grow with the catalog.
MAX_SCANNED_ITEMS = 16_384


class SequenceIndex:
    def __init__(self, row_map: SequenceRowMap) -> None:
        self._row_map = row_map
        self.table = GrowableArray(np.float32, ROW_WIDTH)
        self._codes = GrowableArray(np.int32, COMPONENT_COUNT // NIBBLES_PER_WORD, BLOCK_SIZE)
        self._scales = GrowableArray(np.float32)
        self._biases = GrowableArray(np.float32)

    def __len__(self) -> int:
        return len(self.table)

    def write_rows(self, updated_rows: EmbeddingRows) -> None:
        if not len(updated_rows.parameter_rows):
            return
        table = self.table.grow(len(self._row_map))
        table[updated_rows.parameter_rows] = updated_rows.values
        block_count = len(self._get_scanned_items()) // BLOCK_SIZE + 1
        indices = (updated_rows.parameter_rows - NETWORK_ROW_COUNT).astype(np.int32)
        indices = indices[(indices >= 0) & (indices < MAX_SCANNED_ITEMS)]
        item_table = table[NETWORK_ROW_COUNT:]
        scales = self._scales.grow(block_count * BLOCK_SIZE)
        quantize_vectors(item_table[:, :-1], indices, self._codes.grow(block_count), scales)
        self._biases.grow(len(scales))[indices] = item_table[indices, -1]

    def encode_sequence(self, sequence: EventSequence) -> Array:
        """Return float32 [COMPONENT_COUNT], or no values if no item of `sequence` has a row."""
        return encode_sequence(self.table.array, self._row_map.id_rows.array, sequence)

    def write_inputs(self, vector: Array, candidates: Array, out: Array) -> None:
        write_sequence_inputs(
            self.table.array, self._row_map.id_rows.array, vector, candidates, out
        )

    def get_item_vectors(self, item_indices: Array) -> Array:
        """Return float32 [n, COMPONENT_COUNT], with zeros for an item without a row."""
        rows = self._row_map.id_rows.array[item_indices]
        return np.where(rows[:, None] >= 0, self.table.array[rows, :-1], 0)

    def find_top_items(
        self, vector: Array, score_adjustments: Array, excluded_items: Array, k: int
    ) -> tuple[Array, Array]:
        """Return the indices and approximate scores of up to `k` eligible items, unsorted."""
        return find_top_rows(
            self._codes.array,
            self._scales.array,
            self._biases.array,
            self._get_scanned_items(),
            self._row_map.id_rows.array,
            vector,
            score_adjustments,
            excluded_items,
            k,
        )

    def _get_scanned_items(self) -> Array:
        stop_row = NETWORK_ROW_COUNT + MAX_SCANNED_ITEMS
        return self._row_map.row_entities.array[NETWORK_ROW_COUNT:stop_row]
