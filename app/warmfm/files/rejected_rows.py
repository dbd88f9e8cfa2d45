"""Records, summarizes and saves the rows that fail validation."""

from collections.abc import Iterable
from pathlib import Path

from warmfm.files.duckdb_session import DuckDbSession, quote_identifier, quote_list, quote_literal
from warmfm.files.sensitive import is_secret
from warmfm.files.staging_table import SourceColumn, StagingTable
from warmfm.files.writers import write_query

_MAX_DESCRIBED_ERRORS = 5
_JSON_KEY = r"""["']([^"']{1,100})["']\s*:"""  # a pattern, since rejected JSON may be malformed


def reject_parsed_rows(
    session: DuckDbSession, column: str, errors: Iterable[tuple[str, str]]
) -> None:
    """Move rows from `parsed` to `row_errors`, given (value of `column`, message) pairs."""
    if lookup := session.stage_lookup_table(errors):
        session.execute_sql(f"""
            INSERT INTO row_errors SELECT line, lookup_value, NULL
            FROM parsed JOIN {lookup} ON {column} = lookup_key;
            DELETE FROM parsed WHERE line IN (SELECT line FROM row_errors)""")


def count_row_errors(table: StagingTable) -> int:
    return int(table.session.fetch_value("SELECT count(*) FROM row_errors"))


def describe_row_errors(table: StagingTable) -> str:
    """Group the errors by message, and describe the first row of the first few groups."""
    groups = table.session.fetch_rows(f"""
        SELECT min(line), arg_min(message, line), count(*) FROM row_errors
        GROUP BY regexp_replace(message, '".*"', '') ORDER BY 1 LIMIT {_MAX_DESCRIBED_ERRORS}""")
    return "\n".join(
        f"  {table.row_label} {line}: {message}"
        + (f" (and {row_count - 1:,} like it)" if row_count > 1 else "")
        for line, message, row_count in groups
    )


def save_rejected_rows(table: StagingTable, path: Path) -> None:
    """Write the bad rows for correction and re-import; columns that start with `_` are not read.

    Secret and ignored columns are omitted. If there are any, so is the raw text
    of lines that could not be split into cells. Text with a secret JSON key is omitted too.
    """
    columns = [
        column
        for column in table.columns
        if column not in table.ignored_columns and not is_secret(column.name, table.options.subject)
    ]
    secret_keys = _find_secret_keys(table, columns)
    cells = ", ".join(
        f"if({table.secret_conditions.get(column, 'false')}, NULL, "
        f"{_build_redaction_sql(column.cell, secret_keys)}) AS "
        f"{quote_identifier(table.get_header_text(column) or '_')}"
        for column in columns
    )
    omits_cells = columns != table.columns or table.secret_conditions
    raw_text = "NULL::VARCHAR" if omits_cells else _build_redaction_sql("text", secret_keys)
    query = f"""SELECT {cells}, line AS _{table.row_label}, message AS _problem, {raw_text} AS _text
        FROM row_errors LEFT JOIN cells USING (line) ORDER BY line"""
    write_query(table.session, query, path)


def _build_json_keys_sql(text: str) -> str:
    return f"regexp_extract_all({text}, {quote_literal(_JSON_KEY)}, 1)"


def _find_secret_keys(table: StagingTable, columns: list[SourceColumn]) -> list[str]:
    """Return the secret JSON keys that occur anywhere in the bad rows."""
    row_text = f"concat_ws(' ', text, {', '.join(column.cell for column in columns)})"
    keys = table.session.stream_rows(f"""
        SELECT DISTINCT unnest({_build_json_keys_sql(row_text)})
        FROM row_errors LEFT JOIN cells USING (line)""")
    return [key for (key,) in keys if is_secret(key, table.options.subject)]


def _build_redaction_sql(text: str, secret_keys: list[str]) -> str:
    if not secret_keys:
        return text
    return (
        f"if(list_has_any({_build_json_keys_sql(text)}, {quote_list(secret_keys)}), NULL, {text})"
    )
