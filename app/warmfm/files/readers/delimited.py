"""Loads delimited text: CSV, TSV and files with any other separator."""

from itertools import islice
from pathlib import Path

from warmfm.errors import InvalidInput
from warmfm.files.duckdb_session import build_match_sql, quote_literal
from warmfm.files.formulas import unescape_formula
from warmfm.files.readers.decoding import check_decoded, iter_lines
from warmfm.files.readers.headers import detect_header
from warmfm.files.readers.numbered_lines import collect_rejects, write_numbered_lines
from warmfm.files.readers.quoting import RecordSplitter
from warmfm.files.staging_table import MAX_LINE_BYTES, StagingTable

HEADER_SEARCH_ROW_COUNT = 50


def load_delimited(table: StagingTable, path: Path, encoding: str) -> None:
    header = detect_header(
        list(islice(iter_lines(path, encoding), HEADER_SEARCH_ROW_COUNT)), table.options
    )
    table.separator = header.separator
    table.set_column_names(
        [check_decoded(header.last_line, name, encoding) for name in header.cells]
    )
    note_skipped_preamble(table, header.last_line)
    # `warmfm export` ends lines with LF alone, so a CR in an export is cell content.
    keeps_carriage_returns = table.is_export and "\r" not in next(iter_lines(path, encoding, ""))
    lines = enumerate(iter_lines(path, encoding, "\n" if keeps_carriage_returns else None), 1)
    numbered_path = table.session.directory / "numbered"
    with collect_rejects(table) as reject_record:
        splitter = RecordSplitter(table, header.separator, reject_record)
        separator = splitter.output_separator
        records = splitter.split_records(islice(lines, header.last_line, None))
        record_count = write_numbered_lines(
            numbered_path, records, separator, encoding, reject_record
        )
    query = build_numbered_query(numbered_path, separator, len(header.cells))
    row_count = table.load_cells(
        query, table.build_trim_sql, unescape_formula, null_markers=table.null_markers
    )
    numbered_path.unlink()
    row_count += table.session.fetch_value("SELECT count(DISTINCT line) FROM reject_errors")
    if row_count < record_count:
        raise InvalidInput(
            f"only {row_count:,} of the file's {record_count:,} rows could be parsed"
        )
    collect_parser_errors(table, separator)
    drop_repeated_headers(table)


def build_numbered_query(path: Path, separator: str, column_count: int, quote: str = '"') -> str:
    """Return a query for `line, c0, c1, ...` over a file from `write_numbered_lines`.

    It runs on one thread, since the parallel reader guesses row boundaries in multi-line cells.
    """
    cells = [f"c{index}" for index in range(column_count)]
    columns = ", ".join(f"{cell}: 'VARCHAR'" for cell in cells)
    return f"""FROM read_csv({quote_literal(path)}, auto_detect = false, header = false,
        delim = {quote_literal(separator)}, quote = '{quote}', escape = '{quote}', new_line = '\\n',
        columns = {{line: 'BIGINT', {columns}}}, force_not_null = {cells}, parallel = false,
        max_line_size = {MAX_LINE_BYTES}, buffer_size = {4 * MAX_LINE_BYTES},
        store_rejects = true)"""


def note_skipped_preamble(table: StagingTable, header_line: int) -> None:
    if header_line > 1:
        table.notes.append(
            f"The header is {table.row_label} {header_line}; what is above is not read."
        )


def drop_repeated_headers(table: StagingTable) -> None:
    """Concatenated files repeat their header."""
    is_header = " AND ".join(
        f"{column.cell} = {quote_literal(table.get_header_text(column))}"
        for column in table.columns
    )
    if row_count := table.session.fetch_value(f"DELETE FROM cells WHERE {is_header}"):
        table.notes.append(f"Left out {row_count:,} repeats of the header.")


def collect_parser_errors(table: StagingTable, separator: str) -> None:
    """Copy the non-blank lines of DuckDB's `reject_errors` to `row_errors`."""
    column_count = len(table.columns)
    blank_pattern = rf"(\s|\x1a|\Q{separator}\E)*"
    table.session.execute_sql(f"""
        INSERT INTO row_errors
        SELECT line, CASE min(error_type::VARCHAR)
            WHEN 'MISSING COLUMNS' THEN 'has fewer cells than the {column_count} of the header'
            WHEN 'TOO MANY COLUMNS' THEN 'has more cells than the {column_count} of the header; '
                || 'a text with a separator in it needs quotes'
            WHEN 'LINE SIZE OVER MAXIMUM' THEN 'is longer than {MAX_LINE_BYTES:,} bytes'
            ELSE 'has a quote that is not closed, or text after a closing quote' END,
            replace(min(text), {quote_literal(separator)},
                {quote_literal(table.separator or separator)})
        FROM (
            SELECT try_cast(regexp_extract(csv_line, '\\d+') AS BIGINT) AS line, error_type,
                regexp_replace(csv_line, '(?s)^\\s*\\d+.', '') AS text
            FROM reject_errors)
        WHERE NOT {build_match_sql("text", blank_pattern)}
        GROUP BY line""")
