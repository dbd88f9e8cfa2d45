"""Finds the item of an order line that has a title and no SKU."""

from collections.abc import Callable, Iterable

import orjson

from warmfm.errors import InvalidInput
from warmfm.files.staging_table import SourceColumn, StagingTable

StreamItems = Callable[[], Iterable[list[bytes]]]  # the stored records, in chunks

_VARIANT_SEPARATOR = " - "


def resolve_item_titles(
    table: StagingTable, item: SourceColumn, title: SourceColumn, stream_items: StreamItems
) -> None:
    """Fill the empty cells of `item` with the handle of the stored product that has `title`."""
    session = table.session
    unresolved = f"FROM cells WHERE {item.cell} = ''"
    if not session.fetch_value(f"SELECT count(*) {unresolved}"):
        return
    handles = _load_handles(stream_items)
    lookup = session.stage_lookup_table(
        (text, handle)
        for (text,) in session.stream_rows(f"SELECT DISTINCT {title.cell} {unresolved}")
        if (handle := _find_handle(text or "", handles))
    )
    if lookup:
        session.execute_sql(f"""
            UPDATE cells SET {item.cell} = lookup_value FROM {lookup}
            WHERE {item.cell} = '' AND {title.cell} = lookup_key""")
    if not (row_count := session.fetch_value(f"DELETE {unresolved}")):
        return
    cause = (
        f"{row_count:,} order lines have no SKU, and no stored product without a SKU has their "
        "title. Import the products first, and then this file"
    )
    if not session.fetch_value("SELECT count(*) FROM cells"):
        raise InvalidInput(cause)
    table.notes.append(f"{cause} again. Until then, those lines are left out.")


def _load_handles(stream_items: StreamItems) -> dict[str, str | None]:
    """Return the product handles by title, with None for a title that is not unique."""
    handles: dict[str, str | None] = {}
    for chunk in stream_items():
        for record in map(orjson.loads, chunk):
            if record["attributes"].get("handle") == record["id"]:
                handles[record["title"]] = None if record["title"] in handles else record["id"]
    return handles


def _find_handle(line_title: str, handles: dict[str, str | None]) -> str | None:
    """A line's title is the product's, followed by that of the variant: `Tee - Black / M`."""
    while line_title and line_title not in handles:
        line_title = line_title.rpartition(_VARIANT_SEPARATOR)[0]
    return handles.get(line_title)
