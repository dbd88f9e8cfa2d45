"""Labels, order statuses and cancellation flags: the columns that tell if a row is a positive."""

import re

from warmfm.errors import InvalidInput
from warmfm.files.column_mapping import ColumnMapping
from warmfm.files.column_names import normalize_column_name
from warmfm.files.converters.conversion import ColumnConversion, build_filled_sql
from warmfm.files.duckdb_session import quote_list, quote_literal
from warmfm.files.staging_table import SourceColumn, StagingTable

_TRUE_LABELS = ["1", "1.0", "+1", "true", "t", "yes", "y", "positive", "like", "liked", "up"]
_FALSE_LABELS = ["0", "0.0", "false", "f", "no", "n", "neutral"]
DISLIKE_LABELS = ["-1", "-1.0", "negative", "dislike", "disliked", "down"]
LABELS = [*_TRUE_LABELS, *_FALSE_LABELS, *DISLIKE_LABELS]

_FAILED_STATUS = re.compile(
    r"(?!.*partial).*(cancel|refund|return|void|fail|declin|reject|denied|revers|chargeback|fraud"
    r"|abandon|expired|trash|draft|deleted|spam|unsuccessful|error|unavailable|noshow).*"
)
_VALID_STATUS = re.compile(
    r"(wc)?(partial.*|(awaiting|pending|readyfor|readyto).*|(un)?(paid|fulfilled|shipped)"
    r"|completed?|delivered|dispatched|sent|intransit|outfordelivery|received|pickedup|processing"
    r"|processed|inprogress|inprocess|(on)?hold|authori[sz]ed|captured|settled|invoiced|approved"
    r"|accepted|confirmed|success(ful)?|succeeded|ok|done|finished|closed|resolved|open|new"
    r"|created|placed|ordered|purchased|active|published)"
)
_MAX_STATUS_COUNT = 200


def is_failed_status(text: str) -> bool:
    return _FAILED_STATUS.fullmatch(normalize_column_name(text)) is not None


def is_known_status(text: str) -> bool:
    return (
        is_failed_status(text) or _VALID_STATUS.fullmatch(normalize_column_name(text)) is not None
    )


def build_exclusion_conversion(
    table: StagingTable, mapping: ColumnMapping
) -> ColumnConversion | None:
    """Build the column `exclusion`: the reason why a row is dropped, or NULL."""
    reasons = {}
    for column, role in mapping.other_columns.items():
        if role == "status":
            condition = f"{column.cell} IN {quote_list(_list_failed_statuses(table, column))}"
            reasons[condition] = f"whose {column.name!r} is cancelled, refunded or failed"
        elif role == "cancelled":
            is_false = f"lower({column.cell}) IN {quote_list([*_FALSE_LABELS, '0.00'])}"
            reasons[f"{build_filled_sql(column.cell)} AND NOT {is_false}"] = "of cancelled orders"
    checks = {}
    if label := mapping.by_role.get("label"):
        text = f"lower(coalesce({label.cell}, ''))"
        reasons[f"{text} IN {quote_list(['', *_FALSE_LABELS])}"] = (
            f"whose {label.name!r} is 0, false or empty"
        )
        checks[f"{text} NOT IN {quote_list(['', *LABELS])}"] = (
            f"is not 1, 0, -1, true or false; for ratings, use --column '{label.name}=rating'"
        )
    if not reasons:
        return None
    cases = " ".join(
        f"WHEN {condition} THEN {quote_literal(reason)}" for condition, reason in reasons.items()
    )
    return ColumnConversion(
        "exclusion", label or SourceColumn("status", "''"), f"CASE {cases} END", checks
    )


def _list_failed_statuses(table: StagingTable, column: SourceColumn) -> list[str]:
    name, cell = column
    query = f"SELECT DISTINCT {cell} FROM cells WHERE {build_filled_sql(cell)} ORDER BY 1"
    statuses = [
        text for (text,) in table.session.fetch_rows(f"{query} LIMIT {_MAX_STATUS_COUNT + 1}")
    ]
    if len(statuses) > _MAX_STATUS_COUNT:
        raise InvalidInput(
            f"{name}: a status column may have {_MAX_STATUS_COUNT} distinct values; "
            f"if it is not a status, use --column '{name}=ignore'"
        )
    is_explicit = normalize_column_name(name) in map(normalize_column_name, table.options.roles)
    unknown = [text for text in statuses if not is_known_status(text)]
    if unknown and not is_explicit:
        raise InvalidInput(
            f"{table.describe_first_match(column, f'{cell} = {quote_literal(unknown[0])}')} "
            "is not a known order "
            f"status. To keep such rows and leave out only cancelled, refunded and failed ones, "
            f"use --column '{name}=status'; to keep all rows, use --column '{name}=ignore'"
        )
    return [text for text in statuses if is_failed_status(text)]
