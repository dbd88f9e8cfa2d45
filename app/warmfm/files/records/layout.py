"""Maps the columns of an items or users file, in wide or long layout, to record fields.

A wide table has a column for each field. A long one has a row of id, field and value for each
feature, and is pivoted to a wide one whose rows each fill one column.
"""

import json
import re
from typing import Any

from warmfm.errors import InvalidInput
from warmfm.files.column_mapping import map_columns
from warmfm.files.column_names import find_role_candidates, list_roles, normalize_column_name
from warmfm.files.converters.conversion import ColumnConversion, build_filled_sql
from warmfm.files.converters.dates import build_date_conversion
from warmfm.files.converters.ids import build_id_conversion
from warmfm.files.converters.markup import strip_markup
from warmfm.files.duckdb_session import build_match_sql, quote_list, quote_literal
from warmfm.files.records.availability import (
    build_availability_conversion,
    combine_availability,
    derive_availability,
)
from warmfm.files.records.order_lines import ignore_event_columns
from warmfm.files.records.type_inference import TAG_NAME, FieldTypeLookup, MappedField, infer_field
from warmfm.files.sensitive import SECRET_VALUE, is_secret
from warmfm.files.staging_table import MAX_COLUMN_COUNT, SourceColumn, StagingTable
from warmfm.schemas.timestamps import format_time
from warmfm.schemas.validators import normalize_text

OBJECT_ROLES = "features", "attributes", "vectors"
_IGNORED_NAME = re.compile(r"_|Unnamed: |u?meta_id$")
_HTML_BLOCK = r"(?is).*</(p|div|li|h\d)>.*"
_SAMPLE_CELL_COUNT = 200
_VARIANT_GROUP = re.compile(r"itemgroupid|parent(sku|asin|productid|itemid)")


class RecordLayout:
    def __init__(self, table: StagingTable, get_field_type: FieldTypeLookup) -> None:
        self._table = table
        self._mapping = map_columns(table)
        self._roles = self._mapping.by_role
        self._other_columns = self._mapping.other_columns
        self.id_conversion = build_id_conversion(table, "id", self._roles.pop("id"))
        self._key_columns = [(self.id_conversion.column, "id")]
        self.extra_conversions: list[ColumnConversion] = []
        self.adjustment_condition = "false"  # SQL: the row contributes only its id
        self._ignore_secret_and_unnamed()
        if self._is_long_layout():
            self._pivot_long_layout()
            self._ignore_secret_and_unnamed()
        elif self._has_repeated_ids("true"):
            self._assign_repeated_id_roles()
        if table.options.subject == "users":
            for column in self._find_matching_columns(SECRET_VALUE):
                self._ignore_secret(column)
        if table.options.subject == "items":
            self._derive_item_columns()
        self.fields = [
            self._build_top_level_field(role, column) for role, column in self._roles.items()
        ]
        self.fields += [
            infer_field(table, f"field{index}", column, role, get_field_type)
            for index, (column, role) in enumerate(self._other_columns.items())
            if role != "ignore"
        ]
        self._reject_duplicate_fields()
        self.column_roles = self._describe_columns()

    def _describe_columns(self) -> list[tuple[str, str]]:
        roles = self._key_columns + [
            (field.conversion.column, _describe_field(field)) for field in self.fields
        ]
        ignored = self._mapping.mark_unused_columns(self._table, [column for column, _ in roles])
        roles += [(column, "ignore") for column in ignored]
        return [(self._mapping.get_source_names(column), role) for column, role in roles]

    def _ignore_secret_and_unnamed(self) -> None:
        for column in self._mapping.list_unassigned():
            if is_secret(column.name, self._table.options.subject):
                self._ignore_secret(column)
            elif not normalize_column_name(column.name) or _IGNORED_NAME.match(column.name):
                self._other_columns[column] = "ignore"

    def _ignore_secret(self, column: SourceColumn) -> None:
        self._table.notes.append(f"{column.name}: holds a secret, and is not imported.")
        self._other_columns[column] = "ignore"

    def _find_matching_columns(self, pattern: str) -> list[SourceColumn]:
        """Return the unassigned columns in which most of the first filled cells match `pattern`."""
        return [
            column
            for column in self._mapping.list_unassigned()
            if self._table.session.fetch_value(f"""
                SELECT 2 * count(*) FILTER ({build_match_sql("text", pattern)}) > count(*) FROM (
                    SELECT {column.cell} AS text FROM cells
                    WHERE {build_filled_sql(column.cell)} LIMIT {_SAMPLE_CELL_COUNT})""")
        ]

    def _derive_item_columns(self) -> None:
        if not self._mapping.vendor_format:
            if "description" not in self._roles:
                html_columns = self._find_matching_columns(_HTML_BLOCK)
                self._mapping.assign_unique("description", html_columns[:1])
            derive_availability(self._table, self._mapping)
            self._derive_variant_group()
        elif (available := self._roles.get("available")) in self._mapping.sources:
            combine_availability(self._table, self.id_conversion.column, available)

    def _derive_variant_group(self) -> None:
        """An item that others name as their parent belongs to their group."""
        columns = {
            normalize_column_name(column.name): column for column in self._mapping.list_unassigned()
        }
        group = next((columns[name] for name in columns if _VARIANT_GROUP.fullmatch(name)), None)
        if group and not columns.keys() & {"variantof", "attributesvariantof"}:
            id_cell = self.id_conversion.column.cell
            self._table.session.execute_sql(f"""
                CREATE OR REPLACE TABLE cells AS SELECT *, if(
                    coalesce({group.cell}, '') = '' AND {id_cell} <> ''
                    AND {id_cell} IN (SELECT {group.cell} FROM cells), {id_cell}, {group.cell}
                ) AS variant_group FROM cells ORDER BY line""")
            derived = SourceColumn("variant_of", "variant_group")
            self._other_columns[derived] = "attribute"
            self._mapping.sources[derived] = [group]

    def _has_repeated_ids(self, condition: str) -> bool:
        cell = self.id_conversion.column.cell
        query = f"SELECT count({cell}) > count(DISTINCT {cell}) FROM cells WHERE {cell} <> ''"
        return bool(self._table.session.fetch_value(f"{query} AND {condition}"))

    def _is_long_layout(self) -> bool:
        """Whether the only columns besides the id are a field, a value and optionally a weight."""
        names = [column.name for column in self._mapping.list_unassigned()]
        indices_by_role = {
            role: find_role_candidates("long", role, names) for role in list_roles("long")
        }
        matched_indices = {index for indices in indices_by_role.values() for index in indices}
        has_long_columns = (
            indices_by_role["field"]
            and indices_by_role["value"]
            and len(matched_indices) == len(names) > 1
        )
        return "field" in self._roles or bool(has_long_columns and not self._roles)

    def _pivot_long_layout(self) -> None:
        for role in list_roles("long"):
            self._mapping.assign_by_name("long", role)
        if "value" not in self._roles:
            raise InvalidInput("no column is known to be the value; use --column 'NAME=value'")
        long_columns = {
            role: self._roles.pop(role) for role in list_roles("long") if role in self._roles
        }
        self._key_columns += [(column, role) for role, column in long_columns.items()]
        field = long_columns["field"]
        value = long_columns["value"].cell
        self.extra_conversions.append(build_id_conversion(self._table, "field", field))
        if weight := long_columns.get("weight"):
            number = f"coalesce(to_json(try_cast({weight.cell} AS DOUBLE)), to_json({weight.cell}))"
            value = f"if({weight.cell} <> '', json_object({value}, {number})::VARCHAR, {value})"
        field_names = self._list_field_names(field)
        if self._table.options.subject == "users":
            secret_keys = [key for key, name in field_names if is_secret(name)]
            # A row without a field may hold any field's value.
            self._table.secret_conditions[long_columns["value"]] = (
                f"lower(coalesce({field.cell}, '')) IN {quote_list(['', *secret_keys])}"
            )
        for key, name in field_names:
            is_field_row = f"lower({field.cell}) = {quote_literal(key)}"
            column = SourceColumn(name, f"if({is_field_row}, {value}, NULL)")
            self._other_columns[column] = "tags" if self._has_repeated_ids(is_field_row) else None
        for role in list_roles(self._table.options.subject)[1:]:
            self._mapping.assign_by_name(self._table.options.subject, role)

    def _list_field_names(self, field: SourceColumn) -> list[tuple[Any, ...]]:
        names = self._table.session.fetch_rows(f"""
            SELECT lower({field.cell}), arg_min({field.cell}, line) FROM cells
            WHERE {field.cell} <> '' GROUP BY ALL ORDER BY min(line)
            LIMIT {MAX_COLUMN_COUNT + 1}""")
        if len(names) > MAX_COLUMN_COUNT:
            raise InvalidInput(f"{field.name}: names more than {MAX_COLUMN_COUNT:,} fields")
        return names

    def _assign_repeated_id_roles(self) -> None:
        """Assign roles in a file with several rows per id, such as a tag list or an event log."""
        self._table.notes.append(
            "Some ids have several rows: their tags add up, and otherwise the most frequent "
            "value wins."
        )
        names = [column.name for column in self._mapping.list_unassigned()]
        if find_role_candidates("long", "value", names):
            raise InvalidInput(
                "ids repeat beside a column of values. If each row holds one feature, say which "
                "column names it, with --column 'NAME=field'; if not, give the values a role"
            )
        self.adjustment_condition = ignore_event_columns(
            self._table, self._mapping, self.id_conversion.column
        )
        for column in self._mapping.list_unassigned():
            if TAG_NAME.fullmatch(normalize_column_name(column.name)):
                self._other_columns[column] = "tags"

    def _build_top_level_field(self, role: str, column: SourceColumn) -> MappedField:
        """Build a field outside `features` and `attributes`, or one of those objects."""
        text_conversion = ColumnConversion(role, column, column.cell)
        if role in OBJECT_ROLES:
            is_object = f"json_valid({column.cell}) AND prefix({column.cell}, '{{')"
            hint = f"if it holds tags, use --column '{column.name}=tags'"
            if role == "vectors":
                hint = f"if it holds one vector, use --column '{column.name}=vector'"
            text_conversion.checks[f"{column.cell} <> '' AND NOT ({is_object})"] = (
                f"is not a JSON object; {hint}"
            )
            return MappedField(None, role, role, text_conversion, json.loads)
        if role == "available":
            conversion = build_availability_conversion(role, column)
            return MappedField(None, role, role, conversion, json.loads)
        if role == "description" and not self._table.is_export:
            return MappedField(None, role, role, text_conversion, strip_markup)
        if role.endswith("_at"):
            conversion = build_date_conversion(self._table, role, column)
            return MappedField(
                None, role, role, conversion, lambda seconds: format_time(float(seconds))
            )
        if role in list_roles("long"):
            raise InvalidInput(f"--column: a {role} needs a field; use --column 'NAME=field'")
        return MappedField(None, role, role, text_conversion)

    def _reject_duplicate_fields(self) -> None:
        fields_by_name: dict[tuple[str | None, str], MappedField] = {}
        for field in self.fields:
            first_field = fields_by_name.setdefault(
                (field.section, normalize_text(field.name)), field
            )
            if first_field is not field and not first_field.role == field.role == "tags":
                names = (
                    f"{first_field.conversion.column.name!r} and {field.conversion.column.name!r}"
                )
                raise InvalidInput(f"the columns {names} are one field; rename or ignore one")


def _describe_field(field: MappedField) -> str:
    return f"{field.section}.{field.name} ({field.role})" if field.section else field.role
