"""Finds ratings, labels, statuses and times among the interaction columns without a usual name.

Ignoring such a column would turn a one-star rating or a cancelled order into a positive. So it
gets its role where name and values agree, and otherwise the import stops and asks for one.
"""

import re

from warmfm.errors import InvalidInput
from warmfm.files.column_mapping import ColumnMapping
from warmfm.files.column_names import ITEM_NOUNS, normalize_column_name
from warmfm.files.converters.conversion import build_filled_sql
from warmfm.files.converters.dates import DATE_PATTERN
from warmfm.files.duckdb_session import quote_literal
from warmfm.files.interactions.outcomes import LABELS, is_failed_status, is_known_status
from warmfm.files.sensitive import is_personal, is_secret
from warmfm.files.staging_table import SourceColumn, StagingTable
from warmfm.schemas.validators import parse_number

_SAMPLE_ROW_COUNT = 100_000
_SAMPLE_VALUE_COUNT = 50

_CANCELLED = re.compile(
    r"(is|was|order)?(cancell?ed|refunded|voided|deleted)(at|on|date|flag)?"
    r"|(cancel|cancell?ation|refund)(date|time)"
)
_RETURNED = re.compile(r"(is|was)?return(ed)?(at|on|date|flag)?")  # a returned loan still counts
_STATUS = re.compile(
    r"(order|financial|payment|fulfill?ment|transaction|purchase|line|delivery|shipping|booking"
    r"|invoice)?status|(order|payment|transaction)state"
)
_RATING = re.compile(
    rf"(review)?overall|(overall|review|reviewer|user|my|customer|star|{ITEM_NOUNS})?"
    r"(rating|score|stars|grade)s?(value)?"
)
_GENERIC_LABEL = re.compile(r"label|target|y")
_LABEL = re.compile(
    r"(is|has|was)?(click(ed)?|liked?|purchased?|bought|converted|conversion|watched|read|relevant"
    r"|recommend(ed)?|positive|interacted)|votedup|thumbs?(up)?|vote|feedback|sentiment"
    rf"|{_GENERIC_LABEL.pattern}"
)
_FEEDBACK = re.compile(rf".*(rating|score|stars|label|status|sentiment).*|{_LABEL.pattern}")
_NOT_FEEDBACK = re.compile(
    r"(avg|average|mean|num|total|is[a-z]+user).*|.*(count|number|helpful|marital|member|loyalty"
    r"|credit|risk|account|stock|operating|position|rank|index|page|hour|day|week|month|year"
    r"|gender|sex|size|plays|views|weight|version|level|group|categor|domain).*|.*id"
    r"|age.*|.*age(range|band|bracket|bucket)?"
)
# A name such as `rating_level` may hold the user's rating, although it matches _NOT_FEEDBACK.
_QUALIFIED_RATING = re.compile(
    r"(rating|stars)(?!.*(count|number|id$|hour|day$|year|month|av(era)?g|mean|total|helpful)).*"
)
_JSON_KEY = r'"([^"]{1,100})"\s*:'
_MAX_NESTED_KEY_COUNT = 1_000
_TIME = re.compile(r".*(time|date|stamp|epoch|when).*|.*(at|ts)")
_UNRELATED_TIME = re.compile(
    r".*(birth|releas|publi|signup|regist|join|expir|ship|deliver|due|since|launch|cancel).*"
)
_UNIX_TIME = re.compile(r"[1-9]\d{8}(\d|\d{4}|\d{7}|\d{10}|\d{3})?(\.\d+)?")
_DATE_WITH_YEAR = re.compile(r"(?=.*[ /.-]).{0,30}\b(19|20)\d\d\b.{0,20}")


def infer_roles(table: StagingTable, mapping: ColumnMapping) -> set[str]:
    """Assign roles in `mapping`, and returns the single roles that it assigned."""
    samples = {
        column: _sample_values(table, column)
        for column in mapping.list_unassigned()
        if not (column.name.startswith("_") or is_secret(column.name) or is_personal(column.name))
    }
    for column, values in samples.items():
        mapping.other_columns[column] = _infer_outcome_role(
            normalize_column_name(column.name), values, mapping
        )
    roles_before = set(mapping.by_role)
    for role, find_candidates in (
        ("timestamp", _find_timestamps),
        ("rating", _find_ratings),
        ("label", _find_labels),
    ):
        unassigned_samples = {
            column: samples[column] for column in mapping.list_unassigned() if samples.get(column)
        }
        mapping.assign_unique(role, find_candidates(unassigned_samples, mapping))
    for column in mapping.list_unassigned():
        if samples.get(column):
            _check_ignored(table, mapping, column, samples[column])
            if any(text.startswith("{") for text in samples[column]):
                _check_nested_keys(table, mapping, column)
    return set(mapping.by_role) - roles_before


def _sample_values(table: StagingTable, column: SourceColumn) -> list[str]:
    rows = table.session.fetch_rows(f"""
        SELECT DISTINCT text
        FROM (SELECT left({column.cell}, 100) AS text FROM cells LIMIT {_SAMPLE_ROW_COUNT})
        WHERE {build_filled_sql("text")} ORDER BY hash(text) LIMIT {_SAMPLE_VALUE_COUNT}""")
    return [text for (text,) in rows]


def _infer_outcome_role(name: str, values: list[str], mapping: ColumnMapping) -> str | None:
    if _CANCELLED.fullmatch(name) or (mapping.has_order_lines and _RETURNED.fullmatch(name)):
        return "cancelled"
    has_statuses = any(map(is_failed_status, values)) and _are_mostly_statuses(values)
    return "status" if has_statuses or _STATUS.fullmatch(name) else None


def _are_mostly_statuses(values: list[str]) -> bool:
    short_values = [text for text in values if len(text.split()) <= 3]
    return 2 * sum(map(is_known_status, short_values)) > len(values)


def _find_timestamps(
    samples: dict[SourceColumn, list[str]], mapping: ColumnMapping
) -> list[SourceColumn]:
    """Unix times come first, since an export often repeats them as a date for readers."""
    unix_times = []
    dates = []
    for column, values in samples.items():
        name = normalize_column_name(column.name)
        if _UNRELATED_TIME.fullmatch(name):
            continue
        has_time_name = _TIME.fullmatch(name)
        if has_time_name and all(map(_UNIX_TIME.fullmatch, values)):
            unix_times.append(column)
        elif all(
            re.fullmatch(DATE_PATTERN, text) or (has_time_name and _DATE_WITH_YEAR.fullmatch(text))
            for text in values
        ):
            dates.append(column)
    return unix_times or dates


def _find_ratings(
    samples: dict[SourceColumn, list[str]], mapping: ColumnMapping
) -> list[SourceColumn]:
    if mapping.has_order_lines:
        return []
    return [
        column
        for column, values in samples.items()
        if _RATING.fullmatch(normalize_column_name(column.name))
        and not _are_labels(values, min_count=2)
        and any(parse_number(text.replace(",", ".")) is not None for text in values)
    ]


def _find_labels(
    samples: dict[SourceColumn, list[str]], mapping: ColumnMapping
) -> list[SourceColumn]:
    if "rating" in mapping.by_role:
        return []
    # A row of type `view` with `purchased` false is still a view.
    has_type = "type" in mapping.by_role or mapping.has_order_lines
    patterns = [_GENERIC_LABEL] if has_type else [_LABEL, _RATING]
    return [
        column
        for column, values in samples.items()
        if _are_labels(values)
        and any(pattern.fullmatch(normalize_column_name(column.name)) for pattern in patterns)
    ]


def _are_labels(values: list[str], min_count: int = 1) -> bool:
    return len(values) >= min_count and all(text.lower() in LABELS for text in values)


def _check_ignored(
    table: StagingTable, mapping: ColumnMapping, column: SourceColumn, values: list[str]
) -> None:
    name = normalize_column_name(column.name)
    if _NOT_FEEDBACK.fullmatch(name) and not _QUALIFIED_RATING.fullmatch(name):
        return
    has_meaning = _has_row_types(mapping)
    may_be_scale = not has_meaning and not table.options.type and _is_scale(values)
    if not may_be_scale and not _FEEDBACK.fullmatch(name):
        return
    if has_meaning:
        table.notes.append(
            f"{column.name}: may hold a rating, label or status, but other columns give each "
            f"row its type, so it is ignored. To read it, use --column '{column.name}=ROLE'."
        )
        return
    raise InvalidInput(
        f"the column {column.name!r} may hold a rating, label or status, with values such as "
        f"{', '.join(map(repr, sorted(values)[:3]))}; choose its role with "
        f"--column '{column.name}=ROLE', where ROLE is rating, label, status, type or ignore"
    )


def _check_nested_keys(table: StagingTable, mapping: ColumnMapping, column: SourceColumn) -> None:
    """Check the keys of an ignored column of JSON objects, whose values cannot be given a role."""
    rows = table.session.fetch_rows(f"""
        SELECT DISTINCT unnest(regexp_extract_all({column.cell}, {quote_literal(_JSON_KEY)}, 1))
        FROM (FROM cells LIMIT {_SAMPLE_ROW_COUNT}) ORDER BY 1 LIMIT {_MAX_NESTED_KEY_COUNT}""")
    for (key,) in rows:
        name = normalize_column_name(key)
        if not any(pattern.fullmatch(name) for pattern in (_RATING, _LABEL, _STATUS, _CANCELLED)):
            continue
        message = (
            f"the column {column.name!r} has the key {key!r}, which may hold a rating, label or "
            "status. Nested keys are not read: move it to a column of its own"
        )
        if not _has_row_types(mapping) and not table.options.type:
            raise InvalidInput(f"{message}, or use --column '{column.name}=ignore'")
        table.notes.append(f"Note: {message} to use it.")
        return


def _has_row_types(mapping: ColumnMapping) -> bool:
    return mapping.has_order_lines or bool(mapping.by_role.keys() & {"rating", "label", "type"})


def _is_scale(values: list[str]) -> bool:
    """Whether `values` are labels, or half steps from -1 to 10."""
    numbers = [parse_number(text.replace(",", ".")) for text in values]
    are_steps = all(
        number is not None and -1 <= number <= 10 and (2 * number).is_integer()
        for number in numbers
    )
    return len(values) > 1 and (are_steps or _are_labels(values))
