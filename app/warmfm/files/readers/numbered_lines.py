"""Writes a text file's records as numbered UTF-8 lines for DuckDB, which reports no row numbers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

import orjson

from warmfm.errors import InvalidInput
from warmfm.files.duckdb_session import quote_literal
from warmfm.files.readers.decoding import describe_invalid_bytes, escape_invalid_bytes
from warmfm.files.staging_table import MAX_LINE_BYTES, StagingTable

UNIT_SEPARATOR = "\x1f"

NumberedRecord = tuple[int, str]  # the number of its first line, and its text
RejectRecord = Callable[[int, str, str], None]  # takes the line number, the message and the text


@contextmanager
def collect_rejects(table: StagingTable) -> Iterator[RejectRecord]:
    """Yield a function that reports a bad record. On exit, they are inserted into `row_errors`."""
    path = table.session.directory / "rejects"
    with path.open("wb") as file:

        def reject_record(line_number: int, message: str, text: str) -> None:
            text = escape_invalid_bytes(text.rstrip("\n"))
            file.write(orjson.dumps({"line": line_number, "message": message, "text": text}))
            file.write(b"\n")

        yield reject_record
    if path.stat().st_size:
        table.session.execute_sql(f"""
            INSERT INTO row_errors FROM read_ndjson({quote_literal(path)},
                maximum_object_size = {8 * MAX_LINE_BYTES},
                columns = {{line: 'BIGINT', message: 'VARCHAR', text: 'VARCHAR'}})""")


def write_numbered_lines(
    path: Path,
    records: Iterable[NumberedRecord],
    separator: str,
    encoding: str,
    reject_record: RejectRecord,
) -> int:
    """Prefix each non-empty record with its line number, and returns how many were written.

    A record with bytes that are invalid in `encoding`, the source's encoding, is rejected.
    """
    record_count = 0
    with path.open("wb") as file:
        for batch in batched(records, 1024, strict=False):
            lines = [f"{number}{separator}{text}" for number, text in batch if text != "\n"]
            if len(longest := max(lines, key=len, default="")) > MAX_LINE_BYTES:
                # DuckDB may drop such a line without reporting it.
                line_number = longest[:20].partition(separator)[0]
                raise InvalidInput(f"line {line_number} is longer than {MAX_LINE_BYTES:,} bytes")
            try:
                content = "".join(lines).encode()
            except UnicodeEncodeError:
                lines = list(_reject_undecodable(lines, separator, encoding, reject_record))
                content = "".join(lines).encode()
            record_count += len(lines)
            file.write(content)
    return record_count


def _reject_undecodable(
    lines: list[str], separator: str, encoding: str, reject_record: RejectRecord
) -> Iterator[str]:
    for line in lines:
        if escape_invalid_bytes(line) == line:
            yield line
        else:
            line_number, _, text = line.partition(separator)
            reject_record(int(line_number), describe_invalid_bytes(encoding), text)
