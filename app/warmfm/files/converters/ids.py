"""Converts ids, which stay text. Detects ids that a data frame or a spreadsheet has altered."""

from warmfm import limits
from warmfm.files.converters.conversion import ColumnConversion, build_spreadsheet_checks
from warmfm.files.duckdb_session import build_match_sql, quote_list
from warmfm.files.staging_table import SourceColumn, StagingTable

_NULL_LIKE_IDS = ["NA", "N/A", "NULL", "null", "None", "NaN", "nan", "\\N", "undefined"]


def build_id_conversion(
    table: StagingTable, name: str, column: SourceColumn, required: bool = True
) -> ColumnConversion:
    cell = column.cell
    conversion = ColumnConversion(name, column, f"nullif({cell}, '')")
    conversion.checks = {
        f"{name} IS NULL AND {required}": "is empty",
        f"length({cell}) > {limits.MAX_ID_CHARACTERS}": (
            f"is longer than {limits.MAX_ID_CHARACTERS} characters"
        ),
        f"contains({cell}, chr(0))": "holds a NUL character",
    }
    if not table.is_export:
        _handle_altered_ids(table, conversion)
    return conversion


def _handle_altered_ids(table: StagingTable, conversion: ColumnConversion) -> None:
    """Strip a float suffix such as that of `12.0`, and reject irreversibly altered ids."""
    name, cell = conversion.column
    has_float_suffix = f"suffix({cell}, '.0') AND " + build_match_sql(cell, r"-?\d+\.0")
    is_scientific = build_match_sql(cell, r"\d([.,]\d+)?[eE]\+\d+")
    is_json = f"if(prefix({cell}, '{{') OR prefix({cell}, '['), json_valid({cell}), false)"
    conversion.checks |= {
        f"if(contains({cell}, '+'), {is_scientific}, false)": (
            "has lost digits to a number format; export the column as text"
        ),
        **build_spreadsheet_checks(cell),
        is_json: "is a list or an object, not an id",
    }
    dotted_rows = f"FROM cells WHERE contains({cell}, '.')"
    has_fraction = build_match_sql(cell, r"-?\d+\.\d*[1-9]\d*")
    if table.session.fetch_value(
        f"SELECT bool_or({has_float_suffix}) AND NOT bool_or({has_fraction}) {dotted_rows}"
    ):
        conversion.value = f"if({has_float_suffix}, {cell}[:-3], {conversion.value})"
        table.notes.append(f"{name}: ids such as 12.0 are read as 12.")
    null_like_rows = (
        f"FROM cells WHERE {cell} IN {quote_list(_NULL_LIKE_IDS)} GROUP BY ALL ORDER BY ALL"
    )
    for text, row_count in table.session.fetch_rows(f"SELECT {cell}, count(*) {null_like_rows}"):
        table.notes.append(
            f"{name}: {text!r} is read as an id (rows: {row_count:,}). "
            f"If it means no value, use --missing '{text}'."
        )
