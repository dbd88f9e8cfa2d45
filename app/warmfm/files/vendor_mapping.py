"""Recognizes a vendor's export by its header, and adds the columns that its format derives."""

import re
from collections.abc import Iterator
from string import Template
from typing import NamedTuple

from warmfm.errors import InvalidInput
from warmfm.files.column_names import normalize_column_name
from warmfm.files.duckdb_session import quote_literal
from warmfm.files.sensitive import is_secret
from warmfm.files.staging_table import MAX_COLUMN_COUNT, SourceColumn, StagingTable
from warmfm.files.vendor_formats import VENDOR_FORMATS, OptionColumns, VendorFormat
from warmfm.schemas.validators import normalize_text

_PARENT_PREFIX = "parent_"
# The result is '' if all arguments are empty, and NULL if the file has none of their columns.
_FIRST_FILLED_MACRO = """
CREATE OR REPLACE MACRO first_filled(a, b) AS coalesce(nullif(a, ''), b, a),
    (a, b, c) AS coalesce(nullif(a, ''), nullif(b, ''), c, b, a)"""


class DerivedColumn(NamedTuple):
    column: SourceColumn
    role: str | None  # None if it is inferred from the values
    sources: list[SourceColumn]


def find_vendor_format(table: StagingTable) -> VendorFormat | None:
    for vendor_format in VENDOR_FORMATS:
        if vendor_format.subject == table.options.subject and any(
            all(find_columns(table, pattern) for pattern in signature)
            for signature in vendor_format.signatures
        ):
            return vendor_format
    return None


def find_columns(table: StagingTable, pattern: str) -> list[SourceColumn]:
    return [
        column
        for column in table.columns
        if re.fullmatch(pattern, normalize_column_name(column.name))
    ]


class VendorMapper:
    """Rewrites `cells`. The source columns stay, so that a rejected row can be imported again."""

    def __init__(self, table: StagingTable, vendor_format: VendorFormat) -> None:
        self._table = table
        self._format = vendor_format
        self._sources = {
            name: columns[0]
            for name, pattern in vendor_format.sources.items()
            if (columns := find_columns(table, pattern))
        }

    def derive_columns(self) -> list[DerivedColumn]:
        table = self._table
        table.notes.append(f"Read as an export of {self._format.name}.")
        table.session.execute_sql(_FIRST_FILLED_MACRO)
        self._join_parents()
        outputs = [
            DerivedColumn(SourceColumn(name, self._render_sql(expression)), role, sources)
            for name, role, expression in self._format.outputs
            if (sources := self._get_sources(expression))
        ]
        outputs += self._get_extra_features(
            {normalize_text(output.column.name) for output in outputs}
        )
        expressions = ", ".join(
            f"({output.column.cell})::VARCHAR AS derived{index}"
            for index, output in enumerate(outputs)
        )
        table.session.execute_sql(
            f"CREATE OR REPLACE TABLE cells AS SELECT *, {expressions} FROM cells ORDER BY line"
        )
        return [
            output._replace(column=SourceColumn(output.column.name, f"derived{index}"))
            for index, output in enumerate(outputs)
        ]

    def _render_sql(self, expression: str) -> str:
        cells = dict.fromkeys(Template(expression).get_identifiers(), "NULL::VARCHAR")
        for name, column in self._sources.items():
            cells[name] = column.cell
            cells[_PARENT_PREFIX + name] = _PARENT_PREFIX + column.cell
        return Template(expression).substitute(cells)

    def _get_sources(self, expression: str) -> list[SourceColumn]:
        names = [
            name.removeprefix(_PARENT_PREFIX) for name in Template(expression).get_identifiers()
        ]
        return [self._sources[name] for name in dict.fromkeys(names) if name in self._sources]

    def _join_parents(self) -> None:
        """Add each cell of the parent row, fills the inherited cells and drops skipped rows."""
        table = self._table
        keys = ", ".join(map(self._render_sql, self._format.parent_keys)) or "NULL::VARCHAR"
        parent_cells = ", ".join(
            f"arg_min({cell}, line) FILTER ({cell} <> '') AS {_PARENT_PREFIX}{cell}"
            for _, cell in table.columns
        )
        table.session.execute_sql(f"""
            CREATE TABLE parents AS SELECT parent_key, {parent_cells}
            FROM (SELECT *, unnest([{keys}]) AS parent_key FROM cells)
            WHERE parent_key <> '' GROUP BY parent_key""")
        for description, condition in self._format.skipped_rows.items():
            if count := table.session.fetch_value(
                f"DELETE FROM cells WHERE {self._render_sql(condition)}"
            ):
                table.notes.append(f"Left out {count:,} {description}.")
        inherited = find_columns(table, self._format.inherited_pattern)
        cells = ", ".join(
            f"first_filled({column.cell}, {_PARENT_PREFIX}{column.cell}) AS {column.cell}"
            if column in inherited
            else column.cell
            for column in table.columns
        )
        table.session.execute_sql(f"""
            CREATE OR REPLACE TABLE cells AS SELECT line, {cells}, parents.* FROM cells
            LEFT JOIN parents ON parent_key = {self._render_sql(self._format.parent_reference)};
            DROP TABLE parents""")

    def _get_extra_features(self, reserved_names: set[str]) -> list[DerivedColumn]:
        """The features that the merchant named. Of two with one name, the first is kept."""
        features: dict[str, DerivedColumn] = {}
        options = self._format.options
        for feature in [
            *(self._pivot_options(options) if options else ()),
            *self._iter_custom_fields(),
        ]:
            name, cell = feature.column
            if normalize_text(name) in reserved_names:
                name = f"option {name}"
            if not is_secret(name, self._format.subject):
                features.setdefault(
                    normalize_text(name), feature._replace(column=SourceColumn(name, cell))
                )
        return list(features.values())

    def _iter_custom_fields(self) -> Iterator[DerivedColumn]:
        pattern = self._format.custom_field_pattern
        for column in self._table.columns:
            if pattern and (match := re.fullmatch(pattern, column.name)):
                yield DerivedColumn(SourceColumn(match[1], column.cell), None, [column])

    def _pivot_options(self, options: OptionColumns) -> Iterator[DerivedColumn]:
        """Yield a column for each distinct option name."""
        pairs = [
            (name_column, value_column)
            for name_column in self._table.columns
            if (
                match := re.fullmatch(options.name_pattern, normalize_column_name(name_column.name))
            )
            for value_column in find_columns(self._table, options.value_pattern.format(match[1]))
        ]
        if not pairs:
            return
        self._add_option_lists(pairs)
        sources = [column for pair in pairs for column in pair]
        for key, name in self._list_option_names(pairs, options):
            cell = f"option_values[list_position(option_keys, {quote_literal(key)})]"
            value = Template(options.expression).substitute(value=cell)
            yield DerivedColumn(SourceColumn(name, value), "tags", sources)

    def _add_option_lists(self, pairs: list[tuple[SourceColumn, SourceColumn]]) -> None:
        """Add each row's options, and then its parent's, as two parallel lists.

        With a CASE over `pairs` for each option name, the size of the SQL would be their product.
        """
        cells = [
            (prefix + name_column.cell, prefix + value_column.cell)
            for prefix in ("", _PARENT_PREFIX)
            for name_column, value_column in pairs
        ]
        keys = ", ".join(f"if({value} <> '', lower({name}), NULL)" for name, value in cells)
        values = ", ".join(value for _, value in cells)
        self._table.session.execute_sql(f"""
            CREATE OR REPLACE TABLE cells AS
            SELECT *, [{keys}] AS option_keys, [{values}] AS option_values FROM cells""")

    def _list_option_names(
        self, pairs: list[tuple[SourceColumn, SourceColumn]], options: OptionColumns
    ) -> list[tuple[str, str]]:
        occurrences = " UNION ALL ".join(
            f"SELECT line, {name_column.cell} AS name FROM cells WHERE {value_column.cell} <> '' "
            f"AND {Template(options.expression).substitute(value=value_column.cell)} <> ''"
            for name_column, value_column in pairs
        )
        names = self._table.session.fetch_rows(f"""
            SELECT lower(name), arg_min(name, line) FROM ({occurrences}) WHERE name <> ''
            GROUP BY ALL ORDER BY min(line), 1 LIMIT {MAX_COLUMN_COUNT + 1}""")
        if len(names) > MAX_COLUMN_COUNT:
            raise InvalidInput(f"the file has more than {MAX_COLUMN_COUNT:,} distinct option names")
        return names
