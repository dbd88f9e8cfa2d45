"""Finds the separator and the header of a delimited file in its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmfm.errors import InvalidInput
from warmfm.files.column_names import (
    REQUIRED_ROLES,
    find_header_index,
    normalize_column_name,
    score_header,
    split_typed_name,
)
from warmfm.files.options import ImportOptions

_COMMON_SEPARATORS = [",", ";", "\t", "|"]
# Matches `::`, `|~|`, `<SEP>` or a control character, which are rare inside ids and texts.
_RARE_SEPARATOR = re.compile(r"[:|~^#@$%*+!]{2,8}|;;|<[A-Z]{1,8}>|[~^\x01-\x08\x1c-\x1f]")
# These are too common in values to be trusted, unless the header then names both id columns.
_AMBIGUOUS_SEPARATORS = [" ", ":"]
_PLACEHOLDER = "\ue000"  # the csv module takes only single-character separators
_MIN_LINE_FRACTION = 0.8


class ParsedRow(NamedTuple):
    cells: list[str]
    separator: str
    last_line: int

    @property
    def names(self) -> list[str]:
        return [split_typed_name(cell.strip())[0] for cell in self.cells]


def detect_header(first_lines: list[str], options: ImportOptions) -> ParsedRow:
    """Return the column names, the separator, and the line after which the data starts."""
    separators = (
        [options.separator] if options.separator else _list_separators(first_lines, options)
    )
    parses = [
        rows for separator in separators if (rows := list(_parse_rows(first_lines, separator)))
    ]
    if not parses:
        raise InvalidInput("the file is empty, or has no header")
    if options.header:
        return _match_column_names(parses, options.header, options)
    rows = max(parses, key=lambda rows: _score_parse(rows, options))
    header = rows[find_header_index([row.names for row in rows], options)]
    if len(header.cells) == 1 and not _has_required_columns(header, options):
        raise InvalidInput(
            f"{_describe_missing_separator(header, options)}. If the file has only one column, "
            "name its role with --column, or give it a header with --header"
        )
    if any("\n" in name and header.separator in name.partition("\n")[2] for name in header.cells):
        raise InvalidInput("the header has a quote that is not closed before the rows begin")
    return header


def _list_separators(first_lines: list[str], options: ImportOptions) -> list[str]:
    """Candidates in order of preference, so that `||` precedes `|`."""
    lines = [line for line in first_lines if line.strip()]
    line_counts = Counter(match for line in lines for match in set(_RARE_SEPARATOR.findall(line)))
    # Title lines above the header have no separator.
    min_line_count = min(_MIN_LINE_FRACTION * len(lines), max(2, len(lines) - 3))
    rare = sorted(match for match, count in line_counts.items() if count >= min_line_count)
    ambiguous = _AMBIGUOUS_SEPARATORS if len(REQUIRED_ROLES[options.subject]) > 1 else []
    return [
        *(separator for separator in rare if len(separator) > 1),
        *_COMMON_SEPARATORS,
        *(separator for separator in rare if len(separator) == 1),
        *(
            separator
            for separator in ambiguous
            for row in _parse_rows(lines[:1], separator)
            if _has_required_columns(row, options) and not re.search(r"[,;\t|]", lines[0])
        ),
    ]


def _parse_rows(first_lines: list[str], separator: str) -> Iterator[ParsedRow]:
    lines = (line.replace(separator, _PLACEHOLDER) for line in first_lines)
    reader = csv.reader(lines, delimiter=_PLACEHOLDER, skipinitialspace=True)
    with suppress(csv.Error):  # a cell too long for this module is below the header
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                cells = [cell.replace(_PLACEHOLDER, separator) for cell in cells]
                yield ParsedRow(cells, separator, reader.line_num)


def _score_parse(rows: list[ParsedRow], options: ImportOptions) -> tuple[float, ...]:
    """Rank a separator by its best header row, or by its consistency if no row names an id."""
    # Splitting `a|~|b` at `|` must not gain a column named `~`.
    candidates = ([name for name in row.names if normalize_column_name(name)] for row in rows)
    id_count, column_count = max(score_header(names, options) for names in candidates)
    if id_count:
        return id_count, column_count
    return 0, _get_split_fraction(rows), -len(rows[0].cells[0])


def _get_split_fraction(rows: list[ParsedRow]) -> float:
    return sum(len(row.cells) > 1 for row in rows) / len(rows)


def _match_column_names(
    parses: list[list[ParsedRow]], names: list[str], options: ImportOptions
) -> ParsedRow:
    """Choose the separator for `--header`. Among equals, the one that ends the first cell wins."""

    def score_parse(rows: list[ParsedRow]) -> tuple[float, ...]:
        matching_fraction = sum(len(row.cells) == len(names) for row in rows) / len(rows)
        is_consistent = len(names) > 1 and _get_split_fraction(rows) >= _MIN_LINE_FRACTION
        return is_consistent, matching_fraction, -len(rows[0].cells[0])

    rows = max(parses, key=score_parse)
    min_fraction = 0 if options.separator else 0.5
    if len(names) > 1 and _get_split_fraction(rows) <= min_fraction:
        unsplit_row = next(row for row in rows if len(row.cells) == 1)
        raise InvalidInput(_describe_missing_separator(unsplit_row, options))
    closest = min(rows, key=lambda row: abs(len(row.cells) - len(names)))
    is_header = list(map(normalize_column_name, closest.names)) == list(
        map(normalize_column_name, names)
    )
    return ParsedRow(names, closest.separator, closest.last_line if is_header else 0)


def _has_required_columns(row: ParsedRow, options: ImportOptions) -> bool:
    return score_header(row.names, options)[0] == len(REQUIRED_ROLES[options.subject])


def _describe_missing_separator(row: ParsedRow, options: ImportOptions) -> str:
    location = f"line {row.last_line}, {row.cells[0][:60]!r}"
    if options.separator:
        return f"--separator {options.separator!r} does not occur in {location}"
    return f"no separator was detected in {location}; give it with --separator"
