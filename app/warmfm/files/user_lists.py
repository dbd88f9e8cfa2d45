"""Reads user ids from a table with a user id column, or from a file with one id per line."""

from pathlib import Path

from warmfm.errors import InvalidInput
from warmfm.files.column_mapping import map_columns
from warmfm.files.converters.conversion import apply_conversions
from warmfm.files.converters.ids import build_id_conversion
from warmfm.files.duckdb_session import open_session
from warmfm.files.options import ImportOptions
from warmfm.files.readers.formats import read_table
from warmfm.files.rejected_rows import count_row_errors, describe_row_errors

_ONE_ID_PER_LINE = ImportOptions("users", header=["id"], separator="\x1f")


def read_user_ids(path: Path) -> list[str]:
    with open_session() as session:
        table = read_table(
            session, path, _ONE_ID_PER_LINE if path.suffix == ".txt" else ImportOptions("users")
        )
        try:
            column = map_columns(table).by_role["id"]
        except InvalidInput:
            raise InvalidInput(
                f"{path} needs one column named like user_id, or a name ending in .txt "
                "and an id on each line"
            ) from None
        apply_conversions(table, [build_id_conversion(table, "id", column)], {"id": "id"})
        if count_row_errors(table):
            raise InvalidInput(
                f"{path} has rows that cannot be used:\n{describe_row_errors(table)}"
            )
        return [id for (id,) in session.fetch_rows("SELECT id FROM parsed ORDER BY line")]
