"""Creates the table `parsed`, which has the typed values of the valid rows of `cells`."""

from dataclasses import dataclass, field

from warmfm.files.duckdb_session import build_match_sql, quote_list, quote_literal
from warmfm.files.staging_table import NULL_MARKERS, SourceColumn, StagingTable

# Texts that mean NULL in a numeric, date or boolean column.
_MISSING_VALUES = ["", "na", "n.a.", "#n/a", "none", "nil", "nat", "undefined"]
_MISSING_VALUES += ["0000-00-00", "0000-00-00 00:00:00"]
_MISSING_VALUES += sorted({marker.lower() for marker in NULL_MARKERS})
_DASH_PATTERN = r"\p{Sc}?\pZ*\p{Pd}+\pZ*\p{Sc}?"  # accounting formats add the currency: `$ -`
_SPREADSHEET_ERRORS = ["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"]
_TOTALS_LABEL_PATTERN = r"(?i)(grand |sub)?(totals?|sum|summe|gesamt):?"


@dataclass
class ColumnConversion:
    """Converts `column` to the column `name` of `parsed`, by the SQL expression `value`.

    `checks` maps SQL conditions, which may refer to `name`, to error messages. A row is rejected
    with the message of the first condition that holds.
    """

    name: str
    column: SourceColumn
    value: str
    checks: dict[str, str] = field(default_factory=dict)


def build_filled_sql(cell: str) -> str:
    """Return an SQL condition that `cell` is neither empty nor a missing-value placeholder."""
    return (
        f"(lower({cell}) NOT IN {quote_list(_MISSING_VALUES)} AND NOT "
        f"{build_match_sql(cell, _DASH_PATTERN)})"
    )


def build_spreadsheet_checks(cell: str) -> dict[str, str]:
    message = "is a spreadsheet error; if it means no value, name it with --missing"
    return {f"{cell} IN {quote_list(_SPREADSHEET_ERRORS)}": message}


def apply_conversions(
    table: StagingTable, conversions: list[ColumnConversion], outputs: dict[str, str]
) -> None:
    """Create `parsed` with `line` and `outputs`, which are SQL over the `conversions` by name.

    Rows that fail a check go to `row_errors` instead.
    """
    values = ", ".join(f"{conversion.value} AS {conversion.name}" for conversion in conversions)
    columns = ", ".join(f"{value} AS {name}" for name, value in outputs.items())
    error_cases = " ".join(
        _build_error_case(conversion.column, *check)
        for conversion in conversions
        for check in conversion.checks.items()
    )
    table.session.execute_sql(f"""
        CREATE TABLE parsed AS
        SELECT line, {columns}, CASE {_build_totals_case(table)} {error_cases} END AS message
        FROM (SELECT *, {values} FROM cells);
        INSERT INTO row_errors SELECT line, message, NULL FROM parsed WHERE message IS NOT NULL;
        DELETE FROM parsed WHERE message IS NOT NULL""")


def _build_error_case(column: SourceColumn, condition: str, message: str) -> str:
    excerpt = f"if({column.cell} <> '', to_json(left({column.cell}, 60))::VARCHAR || ' ', '')"
    return (
        f"WHEN {condition} THEN concat({quote_literal(column.name + ': ')}, {excerpt}, "
        f"{quote_literal(message)})"
    )


def _build_totals_case(table: StagingTable) -> str:
    """Reject a last row that starts with a label such as `Total` and has empty cells."""
    cells = f"[{', '.join(column.cell for column in table.columns)}]"
    first_text = f"list_filter({cells}, lambda cell: cell <> '')[1]"
    line = table.session.fetch_value(f"""
        SELECT max(line) FROM cells
        WHERE line = (SELECT max(line) FROM cells) AND list_contains({cells}, '')
            AND {build_match_sql(first_text, _TOTALS_LABEL_PATTERN)}""")
    is_totals_row = f"line = {line}" if line and not table.is_export else "false"
    return f"WHEN {is_totals_row} THEN 'looks like a row of totals'"
