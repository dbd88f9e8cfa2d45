"""Loads Excel and OpenDocument workbooks."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetVisibleEnum,
)

from warmfm.errors import InvalidInput
from warmfm.files.column_names import REQUIRED_ROLES, find_header_index, score_header
from warmfm.files.formulas import unescape_formula
from warmfm.files.options import ImportOptions
from warmfm.files.readers.delimited import (
    HEADER_SEARCH_ROW_COUNT,
    build_numbered_query,
    collect_parser_errors,
    drop_repeated_headers,
    note_skipped_preamble,
)
from warmfm.files.staging_table import StagingTable

_EXACT_INTEGER_LIMIT = 1e15  # a spreadsheet keeps 15 digits


class _SheetHeader(NamedTuple):
    sheet: CalamineSheet
    row_number: int
    names: list[str]


def load_workbook(table: StagingTable, path: Path) -> None:
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            header = _select_sheet(workbook, table.options)
    except CalamineError as error:
        raise InvalidInput(
            f"the file is not a readable workbook ({error}); if it is a zip archive, unpack it"
        ) from None
    table.row_label = "row"
    table.notes.append(f"Read the sheet {header.sheet.name!r}.")
    table.set_column_names(header.names)
    note_skipped_preamble(table, header.row_number)
    query = build_numbered_query(
        _write_numbered_csv(header, table.session.directory), ",", len(header.names)
    )
    table.load_cells(query, table.build_trim_sql, unescape_formula, null_markers=table.null_markers)
    collect_parser_errors(table, ",")
    drop_repeated_headers(table)


def _select_sheet(workbook: CalamineWorkbook, options: ImportOptions) -> _SheetHeader:
    if options.sheet is not None and options.sheet not in workbook.sheet_names:
        raise InvalidInput(f"--sheet: the sheets are {', '.join(map(repr, workbook.sheet_names))}")
    visible_names = [
        metadata.name
        for metadata in workbook.sheets_metadata
        if metadata.visible == SheetVisibleEnum.Visible
    ]
    sheet_names = [options.sheet] if options.sheet else visible_names
    sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in sheet_names]
    headers = [_find_sheet_header(sheet, options) for sheet in sheets if sheet.height]
    if not headers:
        raise InvalidInput("the file is empty")
    required_count = len(REQUIRED_ROLES[options.subject])
    matching_headers = [
        header for header in headers if score_header(header.names, options)[0] == required_count
    ]
    if len(matching_headers) > 1:
        names = " and ".join(repr(header.sheet.name) for header in matching_headers)
        raise InvalidInput(f"the sheets {names} could each be meant; choose one with --sheet")
    return (matching_headers or headers)[0]


def _find_sheet_header(sheet: CalamineSheet, options: ImportOptions) -> _SheetHeader:
    if options.header:
        return _SheetHeader(sheet, 0, options.header)
    first_rows = list(islice(_iter_numbered_rows(sheet), HEADER_SEARCH_ROW_COUNT)) or [(0, [""])]
    return _SheetHeader(
        sheet, *first_rows[find_header_index([cells for _, cells in first_rows], options)]
    )


def _write_numbered_csv(header: _SheetHeader, directory: Path) -> Path:
    path = directory / "numbered"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(
            [row_number, *cells]
            for row_number, cells in _iter_numbered_rows(header.sheet)
            if row_number > header.row_number
        )
    return path


def _iter_numbered_rows(sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for row_number, cells in enumerate(rows, 1):
        if any(texts := [_format_cell(cell) for cell in cells]):
            yield row_number, texts


def _format_cell(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell)) if abs(cell) < _EXACT_INTEGER_LIMIT else f"{cell:.14E}"
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return cell.value if isinstance(cell, CellError) else str(cell)
