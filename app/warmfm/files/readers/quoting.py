"""Groups the lines of a delimited file into records, so that a stray quote cannot absorb rows.

To a CSV parser, a cell that starts with a quote runs to the next quote, however many rows lie
between. This module decides whether such a span of lines is one record or several, and hands
DuckDB only records whose quoting is valid.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator

from warmfm.errors import InvalidInput
from warmfm.files.readers.numbered_lines import UNIT_SEPARATOR, NumberedRecord, RejectRecord
from warmfm.files.staging_table import MAX_LINE_BYTES, StagingTable

_QUOTED_TEXT = r'[^"]*+(?:""[^"]*+)*+'
_PROSE_SEPARATORS = (",", ";", " ")  # these also occur in ordinary text
_INVALID_QUOTING = "has a quote that is not closed, or text after a closing quote"


class RecordSplitter:
    """Converts numbered lines to records that are delimited by `output_separator`."""

    def __init__(self, table: StagingTable, separator: str, reject_record: RejectRecord) -> None:
        self._table = table
        self._separator = separator
        self._reject_record = reject_record
        self._column_count = len(table.columns)
        self._multiline = True if table.is_export else table.options.multiline
        self._lookahead: deque[NumberedRecord] = deque()
        self._has_stray_quotes = False
        self._has_multiline_cells = False
        self._has_ambiguous_cells = False
        is_native = len(separator) == 1 and separator.isascii()
        self.output_separator = separator if is_native else UNIT_SEPARATOR

        delimiter = re.escape(separator)
        character = f"[^{delimiter}\\n]" if is_native else f"(?:(?!{delimiter}).)"
        padding = "" if " " in separator else " *+"
        cell_end = rf"(?={delimiter}|\n?\Z)"
        strict_cell = f'(?:"{_QUOTED_TEXT}"|(?! *"){character}*+)'
        cell = f'(?:{padding}"{_QUOTED_TEXT}"{padding}|(?!{padding}"){character}*+)'
        self._strict_record = re.compile(rf"{strict_cell}(?:{delimiter}{strict_cell})*+\n?")
        self._closed_record = re.compile(rf"{cell}(?:{delimiter}{cell})*+\n?")
        self._open_record = re.compile(f'(?:{cell}{delimiter})*+{padding}"{_QUOTED_TEXT}')
        self._cell = re.compile(
            f'{padding}"(?P<quoted>{_QUOTED_TEXT})"{padding}{cell_end}'
            rf'|{padding}"(?P<escaped>(?:[^"\\]++|\\.)*+)"{padding}{cell_end}'
            f"|(?P<bare>{character}*+)"
        )

    def split_records(self, lines: Iterable[NumberedRecord]) -> Iterator[NumberedRecord]:
        """Yield valid records in file order, and reports the others to `reject_record`."""
        lines = iter(lines)
        is_native = self.output_separator == self._separator
        is_strict = self._strict_record.fullmatch
        for line in lines:
            number, text = line
            if is_native and ('"' not in text or is_strict(text)):
                yield line
            elif '"' not in text and UNIT_SEPARATOR not in text:
                yield number, text.replace(self._separator, UNIT_SEPARATOR)
            else:
                self._lookahead.append(line)
                while self._lookahead:
                    yield from self._read_record(lines)

    def _read_record(self, lines: Iterator[NumberedRecord]) -> Iterator[NumberedRecord]:
        first_line = self._lookahead.popleft()
        number, text = first_line
        if self._multiline is False or not self._open_record.fullmatch(text):
            yield from self._convert_line(first_line)
            return
        span = [first_line]
        is_closed = self._extend_span(span, lines)
        if is_closed and not self._is_separate_rows(span):
            self._has_multiline_cells = True
            yield number, self._join_cells(self._split_cells("".join(text for _, text in span)))
            return
        if is_closed is None and not self._has_escaped_quotes(text):
            self._check_not_truncated(first_line)
        self._lookahead.extendleft(reversed(span[1:]))
        yield from self._convert_line(first_line)

    def _extend_span(
        self, span: list[NumberedRecord], lines: Iterator[NumberedRecord]
    ) -> bool | None:
        """Append lines to `span` until its open quote is resolved.

        Returns True if the quote closes validly, False if the quoting turns out invalid, and
        None if the file or the size limit ends first.
        """
        size = 0
        quote_count = 1
        while size <= MAX_LINE_BYTES:
            line = self._lookahead.popleft() if self._lookahead else next(lines, None)
            if line is None:
                break
            span.append(line)
            text = line[1]
            size += len(text)
            if '"' not in text:
                continue
            if self._closed_record.fullmatch('"' + text):
                return True
            # The limit keeps a file of unbalanced quotes from being rescanned quadratically.
            quote_count += '"' in text.replace('""', "")
            if quote_count > self._column_count or not self._open_record.fullmatch('"' + text):
                return False
        return None

    def _is_separate_rows(self, span: list[NumberedRecord]) -> bool:
        """Whether lines that parse as one multi-line record are really rows with stray quotes."""
        if self._multiline:
            return False
        rows = self._find_complete_rows(span)
        if not rows:
            return False
        # Ids of one file are alike, whereas fragments of a text rarely resemble an id.
        has_similar_ids = len({_classify_id(cells[0]) for cells in rows}) == 1
        separator_count = (len(rows) - 1) * (self._column_count - 1)
        is_tabular = has_similar_ids and separator_count > 1
        if self._has_multiline_cells:
            # The program that wrote this file quotes cells, so only strong evidence overrules it.
            if is_tabular and len(rows) == len(span):
                return True
            self._note_ambiguous_cell(span)
            return False
        if is_tabular or self._separator not in _PROSE_SEPARATORS or self._column_count == 1:
            return True
        if separator_count == 1 and len(rows) < len(span):
            self._note_ambiguous_cell(span)
            return False
        raise InvalidInput(
            f"lines {span[0][0]} to {span[-1][0]} could be one row with a quoted multi-line cell, "
            "or several rows with stray quotes; say which with --multiline or --no-multiline"
        )

    def _find_complete_rows(self, span: list[NumberedRecord]) -> list[list[str]]:
        """Return the lines that have the header's cell count, or none if they are too few."""
        texts = [text for _, text in span if text.strip()]
        # In prose a comma or semicolon is followed by a space, unlike a separator.
        prose_marker = self._separator + " "
        is_prose = self._separator in _PROSE_SEPARATORS
        if is_prose and prose_marker not in texts[0].partition('"')[0]:
            texts = [text.replace(prose_marker, " ") for text in texts]
        parsed_lines = [self._split_cells(text) for text in texts]
        if not self._is_complete(parsed_lines[0]) and not self._is_complete(parsed_lines[-1]):
            return []
        rows = [cells for cells in parsed_lines if self._is_complete(cells)]
        # A line of prose may be indented with a tab, or end in a comma.
        filled_count = sum(sum(map(bool, cells)) >= min(2, self._column_count) for cells in rows)
        return rows if filled_count > len(texts) / 2 else []

    def _note_ambiguous_cell(self, span: list[NumberedRecord]) -> None:
        if not self._has_ambiguous_cells:
            self._has_ambiguous_cells = True
            self._table.notes.append(
                f"Lines {span[0][0]} to {span[-1][0]} are read as one row with a multi-line cell. "
                "If they are several rows, use --no-multiline."
            )

    def _check_not_truncated(self, line: NumberedRecord) -> None:
        """A quote that never closes is stray only if its line is evidently a complete row."""
        number, text = line
        cells = self._split_cells(text)
        is_last_cell = cells[-1].lstrip().startswith('"')
        is_terminated = not is_last_cell or (
            self._separator not in _PROSE_SEPARATORS and text.endswith("\n")
        )
        if not (is_terminated and self._is_complete(cells)):
            raise InvalidInput(
                f"a quote opens near line {number} and is never closed; "
                "if the file is complete and the quote is text, use --no-multiline"
            )

    def _convert_line(self, line: NumberedRecord) -> Iterator[NumberedRecord]:
        """Yield one line as one record, in which quotes that enclose no cell are text."""
        number, text = line
        cells = self._split_cells(text)
        if not self._closed_record.fullmatch(text) and not self._has_escaped_quotes(text):
            # `"9"x` is more likely a damaged cell than a text such as `"Weird Al" Yankovic`.
            is_damaged = self._separator in _PROSE_SEPARATORS and any(
                re.match(r' *"[^"]*"\w', cell) for cell in cells
            )
            if is_damaged or not self._is_complete(cells):
                self._reject_record(number, _INVALID_QUOTING, text)
                return
            if not self._has_stray_quotes:
                self._has_stray_quotes = True
                self._table.notes.append(f"Unmatched quotes are read as text, as in line {number}.")
        yield number, self._join_cells(cells)

    def _has_escaped_quotes(self, text: str) -> bool:
        """Whether the line is valid once backslashes escape quotes, as in MySQL's output."""
        return '\\"' in text and bool(self._closed_record.fullmatch(text.replace('\\"', '""')))

    def _is_complete(self, cells: list[str]) -> bool:
        return len(cells) >= self._column_count and not any(cells[self._column_count :])

    def _split_cells(self, text: str) -> list[str]:
        cells = []
        offset = 0
        while offset <= len(text) and (match := self._cell.match(text, offset)):
            if match["quoted"] is not None:
                cells.append(match["quoted"].replace('""', '"'))
            elif match["escaped"] is not None:
                cells.append(re.sub(r'\\(["\\])', r"\1", match["escaped"]))
            else:
                cells.append(match["bare"])
            offset = match.end() + len(self._separator)
            if not text.startswith(self._separator, match.end()):
                break
        return cells

    def _join_cells(self, cells: list[str]) -> str:
        quoted_cells = ('"' + cell.replace('"', '""') + '"' if cell else "" for cell in cells)
        return self.output_separator.join(quoted_cells) + "\n"


def _classify_id(text: str) -> tuple[bool, bool, bool]:
    """Return whether `text` is all digits, has a digit, and has an inner space."""
    return text.isdigit(), any(map(str.isdigit, text)), " " in text.strip()
