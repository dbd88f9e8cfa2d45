"""Reads items or users from a log, in which each row is an interaction or an order line."""

import re

from warmfm.files.column_mapping import ColumnMapping
from warmfm.files.column_names import find_role_candidates, normalize_column_name
from warmfm.files.duckdb_session import build_match_sql
from warmfm.files.staging_table import SourceColumn, StagingTable

_EVENT_ROLES = ("timestamp", "event_id", "rating", "quantity")
_ORDER_FIELD = re.compile(
    r"(customer|buyer|user|billing|shipping|ship|order|invoice|payment|transaction).*"
    r"|country|city|state|region|zip|(post|postal|zip)code|e?mail|currency|status|discount|tax"
    r"|(line|sub|grand)?total(price|amount)?|amount|revenue|sales|profit"
)
_PRICE = re.compile(r"(unit|item|product)?price")
_CHARGE_TITLE = (
    r"(?i)(\w+ )?postage( (and|&) pack\w+)?|discount"
    r"|((standard|express|next[- ]day|international) )?(shipping|delivery|carriage|freight)"
    r"( (and|&) handling)?"
    r"|(shipping|delivery|handling|service|bank|payment|transaction) (fee|charge|cost)s?"
)
_MAX_LISTED_CHARGES = 10


def ignore_event_columns(
    table: StagingTable, mapping: ColumnMapping, id_column: SourceColumn
) -> str:
    """Ignore the columns that describe an event, and not the item or user.

    Returns an SQL condition for stock adjustments: order lines with no customer and no positive
    price, whose text is a remark such as "damaged" rather than the item's name.
    """
    is_items = table.options.subject == "items"
    columns = mapping.list_unassigned()
    names = [column.name for column in columns]
    other_role = "user_id" if is_items else "item_id"
    by_role = {
        role: [columns[index] for index in find_role_candidates("interactions", role, names)]
        for role in (other_role, *_EVENT_ROLES)
    }
    has_order_lines = bool(by_role["quantity"] and (by_role["event_id"] or by_role[other_role]))
    if by_role[other_role] or has_order_lines:
        mapping.other_columns |= {
            column: "ignore" for role_columns in by_role.values() for column in role_columns
        }
    if not (is_items and has_order_lines):
        return "false"
    for column in mapping.list_unassigned():
        if _ORDER_FIELD.fullmatch(normalize_column_name(column.name)):
            mapping.other_columns[column] = "ignore"
    if "title" not in mapping.by_role and "description" in mapping.by_role:
        mapping.by_role["title"] = mapping.by_role["description"]
    _mark_charges_unavailable(table, mapping, id_column)
    prices = [column for column in columns if _PRICE.fullmatch(normalize_column_name(column.name))]
    return _build_adjustment_condition(prices, by_role[other_role])


def _mark_charges_unavailable(
    table: StagingTable, mapping: ColumnMapping, id_column: SourceColumn
) -> None:
    """Orders have lines for shipping and fees, which would be recommended as bestsellers."""
    title = mapping.by_role.get("title")
    if not title or "available" in mapping.by_role:
        return
    table.session.execute_sql(f"""
        CREATE TABLE charges AS SELECT {id_column.cell} AS charge_id, mode({title.cell}) AS label
        FROM cells WHERE {id_column.cell} <> '' AND {title.cell} <> '' GROUP BY ALL
        HAVING 2 * count(*) FILTER ({build_match_sql(title.cell, _CHARGE_TITLE)}) > count(*)""")
    if not (charges := table.session.fetch_rows("FROM charges ORDER BY charge_id")):
        return
    is_charge = f"{id_column.cell} IN (SELECT charge_id FROM charges)"
    available = SourceColumn("available", f"if({is_charge}, 'false', '')")
    mapping.by_role["available"] = available
    mapping.sources[available] = [title]
    examples = ", ".join(f"{id} ({label})" for id, label in charges[:_MAX_LISTED_CHARGES])
    table.notes.append(
        f"Charges such as shipping are marked as unavailable, {len(charges):,} in all: {examples}."
    )


def _build_adjustment_condition(prices: list[SourceColumn], customers: list[SourceColumn]) -> str:
    if not prices:
        return "false"
    is_priced = f"regexp_matches({prices[0].cell}, '^[^-]*[1-9]')"
    has_customer = f"{customers[0].cell} NOT IN ('', '0')" if customers else "false"
    return f"({prices[0].cell} <> '' AND NOT {is_priced} AND NOT coalesce({has_customer}, false))"
