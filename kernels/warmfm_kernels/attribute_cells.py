"""The cells of attribute columns, by record.

A cell is `column << 32 | row`. Each record's cells are a segment of one array, ordered by column.
A cell whose value is NaN is vacant: the record had that value once, and can reuse the cell.
"""

from typing import NamedTuple

import numpy as np

from warmfm_kernels.jit import Array, kernel

COLUMN_SHIFT = 32
ROW_MASK = 2**COLUMN_SHIFT - 1


class AssignedCells(NamedTuple):
    """The cells of some records, concatenated, and the values to write to them.

    Attributes:
        lengths: int64 [records], the number of cells of each.
        cells: int64 [n].
        values: float64 [n], NaN for a cell to vacate.
    """

    lengths: Array
    cells: Array
    values: Array


@kernel
def assign_cells(
    old_lengths: Array, old_cells: Array, keys: Array, values: Array, column_lengths: Array
) -> AssignedCells:
    """Give each of `values` a cell that its record has in its column, or else a new row.

    `keys` (int64, ascending) holds `record << 32 | column` for each value. `old_cells` are the
    records' concatenated cells. `column_lengths` (int64 [columns]) is updated.
    """
    lengths = np.zeros(len(old_lengths), np.int64)
    cells = np.empty(len(old_cells) + len(keys), np.int64)
    cell_values = np.full(len(cells), np.nan)
    count = old_index = old_stop = index = 0
    for record, old_length in enumerate(old_lengths):
        old_stop += old_length
        while True:
            has_value = index < len(keys) and keys[index] >> COLUMN_SHIFT == record
            column = keys[index] & ROW_MASK if has_value else ROW_MASK
            if old_index < old_stop and old_cells[old_index] >> COLUMN_SHIFT <= column:
                cells[count] = old_cells[old_index]
                old_index += 1
            elif has_value:
                cells[count] = column << COLUMN_SHIFT | column_lengths[column]
                column_lengths[column] += 1
            else:
                break
            if cells[count] >> COLUMN_SHIFT == column:
                cell_values[count] = values[index]
                index += 1
            lengths[record] += 1
            count += 1
    return AssignedCells(lengths, cells[:count], cell_values[:count])


@kernel(allocates=False)
def write_cells(
    cells: Array,
    slots: Array,
    values: Array,
    column_slots: Array,
    column_values: Array,
    is_changed: Array,
) -> int:
    """Write `slots` and `values` to `cells` of one column, where they differ.

    Sets `is_changed` (bool [cells]), and returns the change in the number of occupied cells.
    """
    count_change = 0
    for index, cell in enumerate(cells):
        row = cell & ROW_MASK
        is_new = column_slots[row] == 0
        was_occupied = not is_new and not np.isnan(column_values[row])
        is_occupied = not np.isnan(values[index])
        if is_new or ((was_occupied or is_occupied) and column_values[row] != values[index]):
            if is_new:
                column_slots[row] = slots[index]
            column_values[row] = values[index]
            is_changed[index] = True
            count_change += int(is_occupied) - int(was_occupied)
    return count_change


@kernel
def read_column_values(
    segments: Array, cells: Array, slots: Array, column: int, column_values: Array
) -> tuple[Array, Array]:
    """Return an indptr (int64 [slots + 1]) and the concatenated values of `slots` in `column`."""
    max_count = 0
    for slot in slots:
        max_count += segments[slot]["length"]
    indptr = np.zeros(len(slots) + 1, np.int64)
    values = np.empty(max_count, np.float64)
    count = 0
    for index, slot in enumerate(slots):
        start = segments[slot]["start"]
        for cell in cells[start : start + segments[slot]["length"]]:
            if cell >> COLUMN_SHIFT == column and not np.isnan(column_values[cell & ROW_MASK]):
                values[count] = column_values[cell & ROW_MASK]
                count += 1
        indptr[index + 1] = count
    return indptr, values[:count]
