"""Converts dates and times to Unix seconds. Ambiguous values are rejected."""

import duckdb

from warmfm.errors import InvalidInput
from warmfm.files.converters.conversion import ColumnConversion, build_filled_sql
from warmfm.files.duckdb_session import (
    build_match_sql,
    get_error_summary,
    quote_list,
    quote_literal,
)
from warmfm.files.staging_table import SourceColumn, StagingTable
from warmfm.schemas.timestamps import MIN_SUBSECOND_MAGNITUDE, MIN_UNIX_MAGNITUDE

_NUMERIC_DATE = r"^(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4}|\d\d)\b"
DATE_PATTERN = rf"(\d{{4}}[-/]\d\d?[-/]\d\d?|{_NUMERIC_DATE})([T ,].*)?"

_NUMERAL = r"-?\d+(\.\d*)?([eE]\+?\d+)?"
_COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"
_COMPACT = _COMPACT_DATE + r"([0-2]\d[0-5]\d[0-5]\d)?"
_COMPACT_MINUTES = _COMPACT_DATE + r"[0-2]\d[0-5]\d"  # also Unix milliseconds in 1976
_ISO_8601_BASIC = r"(?i)^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)"
_RFC_3339 = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?"
_TIME_OF_DAY = (
    r"(?i)(?:T|,? +(?:at )?)(\d{1,2}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?\pZ*([ap]m)? ?"
    r"(Z|UTC|GMT)? ?(?:([-+])([01]\d):?([0-5]\d)?)?$"
)
_TIME_GROUPS = ["hour", "minute", "second", "meridiem", "utc", "sign", "hours", "minutes"]
_WEEKDAY = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_MONTH_NAME_FORMATS = ["%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"]
_FORMATS_BY_ORDER = {"day-first": ["%d %m %y", "%d %m %Y"], "month-first": ["%m %d %y", "%m %d %Y"]}
_UNIX_EPOCH_SERIAL = 25_569
# `parts` is a struct of `_TIME_GROUPS`, and `wall_seconds` is the wall-clock time read as UTC.
_TIME_MACROS = """
    CREATE OR REPLACE MACRO parse_part(text) AS
        coalesce(try_cast(replace(text, ',', '.') AS DOUBLE), 0);
    CREATE OR REPLACE MACRO to_24_hour(hour, meridiem) AS CASE
        WHEN meridiem = '' AND hour < 24 THEN hour
        WHEN meridiem <> '' AND hour <= 12 THEN hour % 12 + if(lower(meridiem) = 'pm', 12, 0) END;
    CREATE OR REPLACE MACRO apply_offset(wall_seconds, parts) AS if(
        parts.utc = '' AND parts.sign = '', {local},
        wall_seconds - if(parts.sign = '-', -60, 60)
            * (parse_part(parts.hours) * 60 + parse_part(parts.minutes)));
    CREATE OR REPLACE MACRO to_seconds(midnight, parts) AS apply_offset(
        epoch(midnight) + parse_part(parts.second) + 60 * parse_part(parts.minute)
            + 3600 * to_24_hour(parse_part(parts.hour), parts.meridiem), parts)"""


def build_date_conversion(table: StagingTable, name: str, column: SourceColumn) -> ColumnConversion:
    cell = column.cell
    checks = {}
    if table.options.date_format in (None, *_FORMATS_BY_ORDER):
        checks[f"if({name} IS NULL, {_build_ambiguity_test(cell)}, false)"] = (
            "is ambiguous: it could be a placeholder, a year, a date without separators or Unix "
            "time; leave it empty, or say which with --date-format"
        )
    checks[f"if({name} IS NULL, {build_filled_sql(cell)}, false)"] = (
        "is not a date in a known format; specify the format with --date-format"
    )
    return ColumnConversion(name, column, _build_seconds_sql(table, column), checks)


def _build_seconds_sql(table: StagingTable, column: SourceColumn) -> str:
    cell = column.cell
    date_format = table.options.date_format
    number = f"try_cast({cell} AS DOUBLE)"
    if date_format and "%" in date_format:
        return _build_strptime_sql(table, cell, date_format)
    if date_format == "serial":
        seconds = f"round(({number} - {_UNIX_EPOCH_SERIAL}) * 86400)"
        return _build_local_epoch_sql(table, f"try(make_timestamp(({seconds} * 1e6)::BIGINT))")
    if date_format not in (None, "unix", *_FORMATS_BY_ORDER):
        raise InvalidInput(
            "--date-format must be day-first, month-first, unix, serial, or a pattern like "
            "'%d.%m.%Y'"
        )
    if date_format == "unix":
        return _build_unix_sql(number)
    minimum, maximum, has_text = table.session.fetch_row(f"""
        SELECT min(number), max(number),
            bool_or(if(number IS NULL, {build_filled_sql("text")}, false))
        FROM (SELECT {cell} AS text, {number} AS number FROM cells)""")
    if not has_text:
        _reject_ambiguous_column(table, column, minimum, maximum)
        return _build_numeric_time_sql(table, cell)
    text_seconds = _build_text_time_sql(
        table, cell, date_format or _infer_day_month_order(table, column)
    )
    if minimum is None:
        return text_seconds
    return (
        f"if({build_match_sql(cell, _NUMERAL)}, {_build_numeric_time_sql(table, cell)}, "
        f"{text_seconds})"
    )


def _build_strptime_sql(table: StagingTable, cell: str, pattern: str) -> str:
    try:
        table.session.execute_sql(f"SELECT try_strptime('x', {quote_literal(pattern)})")
    except duckdb.Error as error:
        raise InvalidInput(f"--date-format: {get_error_summary(error)}") from None
    return f"epoch(try_strptime({cell}, {quote_literal(pattern)})::TIMESTAMPTZ)"


def _reject_ambiguous_column(
    table: StagingTable, column: SourceColumn, minimum: float | None, maximum: float | None
) -> None:
    """Raise InvalidInput if no number in the column is a compact date or a plausible Unix time."""
    if minimum is None or maximum is None or max(-minimum, maximum) >= MIN_UNIX_MAGNITUDE:
        return
    if table.session.fetch_value(
        f"SELECT bool_or({_build_compact_date_test(column.cell)}) FROM cells"
    ):
        return
    if minimum >= 20_000 and maximum <= 60_000:
        meaning = "a spreadsheet's day number"
        option = "--date-format serial"
    elif minimum >= 1_900 and maximum <= 2_100:
        meaning = "a year"
        option = "--date-format %Y"
    elif minimum == maximum and minimum in (0, -1):
        meaning = "a placeholder"
        option = f"--column '{column.name}=ignore'"
    else:
        meaning = "a duration, a date without separators"
        option = "a pattern such as --date-format %d%m%Y"
    raise InvalidInput(
        f"{table.describe_first_match(column, build_filled_sql(column.cell))} could be "
        f"{meaning} or Unix time; say which with {option} or --date-format unix"
    )


def _build_numeric_time_sql(table: StagingTable, cell: str) -> str:
    """SQL for the Unix seconds of a numeric cell, or NULL if it is ambiguous."""
    number = f"try_cast({cell} AS DOUBLE)"
    compact = _build_local_epoch_sql(
        table, f"try_strptime({_strip_float_suffix(cell)}, ['%Y%m%d', '%Y%m%d%H%M%S'])"
    )
    # The first two cases keep Unix seconds and milliseconds away from the patterns.
    return f"""CASE WHEN {number} >= {MIN_UNIX_MAGNITUDE} AND {number} < {MIN_SUBSECOND_MAGNITUDE}
            THEN {number}
        WHEN {number} BETWEEN 1e12 AND 1e13 THEN {_build_unix_sql(number)}
        WHEN {_build_compact_date_test(cell)} THEN {compact}
        WHEN NOT {_build_ambiguity_test(cell)} THEN {_build_unix_sql(number)} END"""


def _strip_float_suffix(cell: str) -> str:
    """A data frame writes 20240131 as 20240131.0 in a column with gaps."""
    return f"regexp_replace({cell}, '\\.0$', '')"


def _build_compact_date_test(cell: str) -> str:
    return build_match_sql(_strip_float_suffix(cell), _COMPACT)


def _build_ambiguity_test(cell: str) -> str:
    is_small = f"abs(try_cast({cell} AS DOUBLE)) < {MIN_UNIX_MAGNITUDE}"
    has_minutes = build_match_sql(_strip_float_suffix(cell), _COMPACT_MINUTES)
    return f"(({is_small} AND NOT {_build_compact_date_test(cell)}) OR {has_minutes})"


def _build_unix_sql(number: str) -> str:
    """Infer the unit, from seconds to nanoseconds, by magnitude, as the HTTP API does."""
    units = (1, 10**3, 10**6, 10**9)
    cases = (
        f"WHEN abs({number}) < {MIN_SUBSECOND_MAGNITUDE * unit:e} THEN {number} / {unit}"
        for unit in units
    )
    return f"CASE {' '.join(cases)} END"


def _infer_day_month_order(table: StagingTable, column: SourceColumn) -> str:
    """Return "day-first" or "month-first", from the column's values that exceed 12."""
    cell = column.cell
    is_numeric_date = f"regexp_matches({cell}, {quote_literal(_NUMERIC_DATE)})"
    first, second = (
        f"regexp_extract({cell}, {quote_literal(_NUMERIC_DATE)}, {group})::INT" for group in (1, 2)
    )
    # In 24-01-02, the year could be first or last.
    has_ambiguous_year = f"regexp_matches({cell}, '^\\d\\d-\\d\\d-\\d\\d\\b')"
    asymmetric_count, day_first_count, month_first_count, short_count = table.session.fetch_row(f"""
        SELECT count_if({first} <> {second}), count_if({first} > 12), count_if({second} > 12),
            count_if({has_ambiguous_year})
        FROM cells WHERE {is_numeric_date}""")
    if not asymmetric_count and not short_count:
        return "day-first"
    if bool(day_first_count) == bool(month_first_count) or short_count:
        cause = "is in a column that mixes" if day_first_count and month_first_count else "could be"
        raise InvalidInput(
            f"{table.describe_first_match(column, is_numeric_date)} {cause} day-first or "
            "month-first; say which with --date-format day-first or --date-format month-first"
        )
    order = "day-first" if day_first_count else "month-first"
    table.notes.append(f"{column.name}: dates are {order}.")
    return order


def _build_text_time_sql(table: StagingTable, cell: str, order: str) -> str:
    """Cast RFC 3339 directly. Split any other format into a date and a time of day."""
    text = f"regexp_replace({cell}, {quote_literal(_ISO_8601_BASIC)}, '\\1-\\2-\\3T\\4:\\5:\\6')"
    date = (
        f"regexp_replace(regexp_replace({text}, {quote_literal(_TIME_OF_DAY)}, ''), "
        f"{quote_literal(_WEEKDAY)}, '')"
    )
    date_parts = (
        f"trim(regexp_replace({date}, '(\\d)(st|nd|rd|th)\\b|[-/., 年月日]+', '\\1 ', 'g'))"
    )
    midnight = f"""if(regexp_matches({cell}, '^\\d{{4}}'), try_strptime({date_parts}, '%Y %m %d'),
        try_strptime({date_parts}, {quote_list(_FORMATS_BY_ORDER[order] + _MONTH_NAME_FORMATS)}))"""
    time_parts = f"regexp_extract({text}, {quote_literal(_TIME_OF_DAY)}, {_TIME_GROUPS})"
    table.session.execute_sql(
        _TIME_MACROS.format(
            local=_build_local_epoch_sql(table, "make_timestamp(round(wall_seconds * 1e6)::BIGINT)")
        )
    )
    naive_timestamp = f"try_cast({cell} AS TIMESTAMP)"
    return f"""CASE WHEN {cell} = '' THEN NULL
        WHEN {build_match_sql(cell, _RFC_3339)}
            THEN {_build_local_epoch_sql(table, naive_timestamp)}
        WHEN {build_match_sql(cell, _RFC_3339 + "Z")} THEN epoch({naive_timestamp})
        ELSE [to_seconds(part.day, part.clock)
            FOR part IN [{{day: {midnight}, clock: {time_parts}}}]][1]
        END"""


def _build_local_epoch_sql(table: StagingTable, timestamp: str) -> str:
    """Interpret the naive `timestamp` in the session's time zone."""
    return (
        f"epoch({timestamp})"
        if table.options.timezone == "UTC"
        else f"epoch({timestamp}::TIMESTAMPTZ)"
    )
