"""Converts localized numbers: `1,234.50`, `1.234,50`, `1 234,5`, `$12` and `12.00 EUR`."""

from warmfm import limits
from warmfm.errors import InvalidInput
from warmfm.files.converters.conversion import ColumnConversion, build_filled_sql
from warmfm.files.duckdb_session import build_match_sql, quote_literal
from warmfm.files.staging_table import SourceColumn, StagingTable

_CURRENCY_CODES = (
    "USD|EUR|GBP|JPY|CNY|INR|CAD|AUD|NZD|CHF|SEK|NOK|DKK|PLN|CZK|BRL|MXN|KRW|ZAR|TRY|kr|zł"
)
_CURRENCY_PATTERN = rf"\pZ*(R?\p{{Sc}}|{_CURRENCY_CODES})\pZ*"
_GROUP_SPACE_PATTERN = r"[\pZ'’]"


def build_numeric_sql(cell: str) -> str:
    """Return an SQL condition that `cell` is a number with either decimal separator."""
    return f"({_build_format_match_sql(cell, '.')} OR {_build_format_match_sql(cell, ',')})"


def build_number_conversion(
    table: StagingTable, name: str, column: SourceColumn
) -> ColumnConversion:
    cell = column.cell
    decimal = table.options.decimal or _infer_decimal_separator(table, column)
    digits = (
        f"regexp_replace({_strip_currency(cell)}, {quote_literal(f'[^-+0-9eE{decimal}]')}, '', 'g')"
    )
    is_simple = build_match_sql(cell, r"-?\d+(\.\d+)?" if decimal == "." else r"-?\d+")
    value = f"""CASE WHEN {cell} = '' THEN NULL WHEN {is_simple} THEN try_cast({cell} AS DOUBLE)
        WHEN {_build_format_match_sql(cell, decimal)}
            THEN try_cast(replace({digits}, ',', '.') AS DOUBLE) END"""
    checks = {
        f"if({name} IS NULL, {build_filled_sql(cell)}, false)": "is not a number",
        f"abs({name}) > {limits.MAX_FLOAT}": f"is larger than {limits.MAX_FLOAT:g}",
    }
    return ColumnConversion(name, column, value, checks)


def _strip_currency(cell: str) -> str:
    return f"replace(regexp_replace({cell}, {quote_literal(_CURRENCY_PATTERN)}, ''), '−', '-')"


def _build_format_match_sql(cell: str, decimal: str) -> str:
    group_separator = "," if decimal == "." else r"\."
    grouped_digits = (
        rf"[1-9]\d{{0,2}}(({group_separator}\d\d)*({group_separator}\d{{3}})+"
        rf"|({_GROUP_SPACE_PATTERN}\d{{3}})+)"
    )
    pattern = rf"[-+]?((\d+|{grouped_digits})([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"
    return build_match_sql(_strip_currency(cell), pattern)


def _infer_decimal_separator(table: StagingTable, column: SourceColumn) -> str:
    """Decide by the values that are valid with only one of the two separators."""
    cell = column.cell
    fits_point = _build_format_match_sql("text", ".")
    fits_comma = _build_format_match_sql("text", ",")
    # Only where semicolons separate cells is a point likely to group thousands.
    ambiguous_pattern = "[.,]" if table.separator == ";" else ","
    point_count, comma_count, ambiguous_text = table.session.fetch_row(f"""
        SELECT count_if({fits_point} AND NOT {fits_comma}),
            count_if({fits_comma} AND NOT {fits_point}),
            min(text) FILTER ({fits_point} AND {fits_comma}
                AND regexp_matches(text, '{ambiguous_pattern}'))
        FROM (SELECT DISTINCT {cell} AS text FROM cells
            WHERE contains({cell}, '.') OR contains({cell}, ','))""")
    if (comma_count or 0) > (point_count or 0):
        table.notes.append(f"{column.name}: read with a decimal comma.")
        return ","
    if ambiguous_text and not point_count:
        location = table.describe_first_match(column, f"{cell} = {quote_literal(ambiguous_text)}")
        raise InvalidInput(
            f"{location} could have a decimal point or a decimal comma; "
            "say which with --decimal . or --decimal ,"
        )
    return "."
