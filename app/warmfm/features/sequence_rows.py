"""Maps item ids to the rows of the sequence encoder's table."""

import numpy as np
from warmfm_kernels.jit import Array
from warmfm_kernels.sequence_encoder import NETWORK_ROW_COUNT

from warmfm.dataset.arrays import GrowableArray
from warmfm.dataset.entities import EntityStore
from warmfm.features.encoder import ID_PREFIX
from warmfm.features.metadata import NewRowNames

_NETWORK_ROW_NAME = "network"


class SequenceRowMap:
    """Its length is the number of parameter rows, which is 0 for a model without an encoder.

    Attributes:
        id_rows: int32 [items], the parameter row of each item, or -1.
        row_entities: int32 [parameter rows], the item index of each row; -1 for the network's.
    """

    def __init__(self, items: EntityStore) -> None:
        self._items = items
        self.id_rows = GrowableArray(np.int32, fill_value=-1)
        self.row_entities = GrowableArray(np.int32, fill_value=-1)
        self.sync_vocabulary()

    def __len__(self) -> int:
        return len(self.row_entities)

    def sync_vocabulary(self) -> None:
        self.id_rows.grow(len(self._items))

    def allocate_rows(self, item_indices: Array) -> None:
        """Allocate rows to `item_indices` in their order, after the network's rows."""
        self.sync_vocabulary()
        first_row = len(self.row_entities.grow(NETWORK_ROW_COUNT))
        self.row_entities.extend(item_indices)
        self.id_rows.array[item_indices] = np.arange(first_row, len(self))

    def load_rows(self, new_rows: NewRowNames) -> None:
        """Map rows that were allocated elsewhere. An id that the dataset lacks is added to it."""
        names = new_rows.names[max(NETWORK_ROW_COUNT - new_rows.first_row, 0) :]
        self.allocate_rows(self._items.add_ids([name.removeprefix(ID_PREFIX) for name in names]))

    def get_row_names(self, first_row: int, stop_row: int | None = None) -> NewRowNames:
        """Return the names of the parameter rows [first_row, stop_row)."""
        row_items = self.row_entities.array[first_row:stop_row]
        ids = self._items.ids.get_names(row_items[row_items >= 0])
        names = [_NETWORK_ROW_NAME] * (len(row_items) - len(ids))
        names += [ID_PREFIX + item_id for item_id in ids]
        return NewRowNames(first_row, names, np.ones(len(names), np.float32))
