"""Infers each item or user column's section and role: category, tags, number or attribute."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import orjson

from warmfm import limits
from warmfm.files.column_names import normalize_column_name
from warmfm.files.converters.conversion import (
    ColumnConversion,
    build_filled_sql,
    build_spreadsheet_checks,
)
from warmfm.files.converters.dates import DATE_PATTERN
from warmfm.files.converters.numbers import build_number_conversion, build_numeric_sql
from warmfm.files.duckdb_session import build_match_sql
from warmfm.files.sensitive import EMAIL_VALUE, PERSONAL_VALUE, is_personal
from warmfm.files.staging_table import SourceColumn, StagingTable
from warmfm.schemas.settings import Kind, Section

_LIST_NAME = re.compile(
    r".*(tags|genres|categories|keywords|labels|topics|interests|sizes|colou?rs)"
)
TAG_NAME = re.compile(rf"{_LIST_NAME.pattern}|tag|genre|category|keyword|label|topic|interest")
_PRICE_NAME = re.compile(r"(unit|sale|list|regular|retail|variant)?(price|cost)(usd|eur|gbp)?")
_CODE_NAME = re.compile(r".*(zip|code|phone|isbn|sku)|ean|upc|gtin")
_IMAGE_NAME = re.compile(r"(image|img|picture|photo|thumbnail|poster)(url|link|src)?")
_FLOAT_VECTOR = r"\[\s*(-?\d\.\d+([eE][-+]?\d+)?\s*,\s*){15}.*"
_VECTOR_PREFIX = "vectors."
_VECTOR_COMPONENT = re.compile(r"[^\s,\[\]]+")
_DECLARED_ROLES = {"token": "category", "token_seq": "tags", "float": "number"}
_MIN_NUMERIC_FRACTION = 0.9

FieldTypeLookup = Callable[[Section, str], Kind | None]  # the stored type, if any


class MappedField(NamedTuple):
    section: Section | Literal["vectors"] | None  # None for a key of the record itself
    name: str
    role: str  # as shown to the user
    conversion: ColumnConversion
    convert: Callable[[str], Any] = str


class _ColumnProfile(NamedTuple):
    """The number of cells in a column that meet each condition."""

    filled_count: int
    number_count: int
    code_count: int  # digit strings that conversion to a number would alter
    boolean_count: int
    piped_count: int
    json_count: int
    url_or_date_count: int
    long_text_count: int
    nested_json_count: int  # JSON other than a tag list or weighted tags
    personal_count: int  # email addresses, and for users also phone numbers and IP addresses


def infer_field(
    table: StagingTable,
    alias: str,
    column: SourceColumn,
    role: str | None,
    get_field_type: FieldTypeLookup,
) -> MappedField:
    """Build the field for `column`, named `alias` in `parsed`. A `role` of None is inferred."""
    is_vector_name = column.name.startswith(_VECTOR_PREFIX) and table.options.subject == "items"
    if role == "vector" or (is_vector_name and not role):
        name = column.name.removeprefix(_VECTOR_PREFIX)
        conversion = ColumnConversion(alias, column, column.cell)
        return MappedField("vectors", name, "vector", conversion, _parse_vector)
    profile = _profile_column(table, column.cell)
    declared_type = table.declared_types.get(column, "")
    if not role and (declared_type == "float_seq" or _is_attribute(table, column.name, profile)):
        role = "attribute"
    section, name = _infer_section(column.name, role, profile, get_field_type)
    if not role and (declared_type == "token_seq" or not get_field_type(section, name)):
        role = _DECLARED_ROLES.get(declared_type)
    if section == "attributes":
        profile = profile._replace(piped_count=0)
    if not role or role == "attribute":
        role = _infer_role(name, profile, get_field_type(section, name))
    text_conversion = ColumnConversion(
        alias, column, column.cell, build_spreadsheet_checks(column.cell)
    )
    if section == "attributes" and name == "variant_of":
        return MappedField(section, name, "category", text_conversion)
    if declared_type == "token_seq" and section == "features" and role == "tags":
        return MappedField(section, name, role, text_conversion, str.split)
    if role == "number":
        conversion = build_number_conversion(table, alias, column)
        hint = f"; if the column is not numeric, use --column '{column.name}=category'"
        conversion.checks = {
            condition: message + hint for condition, message in conversion.checks.items()
        }
        return MappedField(section, name, role, conversion, _parse_number)
    if role == "tags":
        separators = r"\|" if profile.piped_count else _get_tag_separators(name)
        return MappedField(section, name, role, text_conversion, _create_tag_parser(separators))
    if profile.boolean_count == profile.filled_count > 0:
        return MappedField(section, name, role, text_conversion, _parse_boolean)
    if profile.filled_count / 2 < profile.number_count < profile.filled_count:
        table.notes.append(
            f"{column.name}: not every value is a number, so it is a category. "
            f"To find the others, use --column '{column.name}=number'."
        )
    return MappedField(section, name, role, text_conversion)


def _profile_column(table: StagingTable, cell: str) -> _ColumnProfile:
    conditions = (
        "true",
        build_numeric_sql("text"),
        build_match_sql("text", r"0\d+|\+?\d{16,}|\d+[eE]\d+"),
        "lower(text) IN ('true', 'false')",
        "contains(text, '|')",
        build_match_sql("text", r"(?s)\[.*\]|\{.*\}"),
        build_match_sql("text", rf"https?://.*|{DATE_PATTERN}"),
        f"length(text) > {limits.MAX_VALUE_CHARACTERS}",
        build_match_sql("text", r'(?s)\[\s*[\[{].*\]|\{.*":\s*["\[{].*\}|' + _FLOAT_VECTOR),
        build_match_sql(
            "text", PERSONAL_VALUE if table.options.subject == "users" else EMAIL_VALUE
        ),
    )
    counts = ", ".join(
        f"coalesce(sum(cell_count) FILTER ({condition}), 0)" for condition in conditions
    )
    values = f"SELECT {cell} AS text, count(*) AS cell_count FROM cells GROUP BY ALL"
    return _ColumnProfile(
        *table.session.fetch_row(
            f"SELECT {counts} FROM ({values}) WHERE {build_filled_sql('text')}"
        )
    )


def _is_attribute(table: StagingTable, name: str, profile: _ColumnProfile) -> bool:
    """Whether the column stays out of the features, even if a feature of that name is stored."""
    has_personal_values = profile.personal_count > profile.filled_count / 2
    return name == "variant_of" or has_personal_values or is_personal(name, table.options.subject)


def _infer_section(
    name: str, role: str | None, profile: _ColumnProfile, get_field_type: FieldTypeLookup
) -> tuple[Section, str]:
    """Return the field's section, and its name without a section prefix."""
    prefix, _, field_name = name.partition(".")
    if field_name and prefix in ("features", "attributes"):
        return ("features" if prefix == "features" else "attributes"), field_name
    if role:
        return ("attributes" if role == "attribute" else "features"), name
    if get_field_type("features", name) and not get_field_type("attributes", name):
        return "features", name
    if _IMAGE_NAME.fullmatch(normalize_column_name(name)):
        return "attributes", "image" if normalize_column_name(name).startswith("image") else name
    is_prose = profile.long_text_count and not (
        profile.piped_count or profile.json_count or _get_tag_separators(name) != r"\|"
    )
    is_link = normalize_column_name(name).endswith(("url", "link"))
    is_attribute = (
        is_prose
        or is_link
        or profile.nested_json_count
        or profile.url_or_date_count > profile.filled_count / 2
        or get_field_type("attributes", name)
    )
    return ("attributes" if is_attribute else "features"), name


def _infer_role(name: str, profile: _ColumnProfile, stored_type: Kind | None) -> str:
    name = normalize_column_name(name)
    if stored_type == "number" or (stored_type is None and _PRICE_NAME.fullmatch(name)):
        return "number"
    if profile.piped_count or profile.json_count or _LIST_NAME.fullmatch(name):
        return "tags"
    if stored_type or profile.code_count or _CODE_NAME.fullmatch(name):
        return "category"
    # A few non-numeric cells are more likely typos than categories, so they become row errors.
    is_numeric = profile.number_count > _MIN_NUMERIC_FRACTION * profile.filled_count
    return "number" if is_numeric else "category"


def _get_tag_separators(name: str) -> str:
    return "[|,;]" if _LIST_NAME.fullmatch(normalize_column_name(name)) else r"\|"


def _create_tag_parser(separator_pattern: str) -> Callable[[str], Any]:
    split = re.compile(separator_pattern).split

    def parse_tags(text: str) -> Any:
        if text[0] in "[{" and (nested := _parse_collection(text)) is not None:
            return nested
        return [tag for piece in split(text) if (tag := piece.strip())]

    return parse_tags


def _parse_collection(text: str) -> Any:
    """Parse JSON, or a Python literal as data frames write it. Return None if it is neither."""
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return orjson.loads(orjson.dumps(ast.literal_eval(text), default=sorted))
    return None


def _parse_vector(text: str) -> list[float]:
    """Parse a JSON array, or numbers between spaces as NumPy and RecBole write them."""
    try:
        return list(map(float, _VECTOR_COMPONENT.findall(text)))
    except ValueError as error:
        raise ValueError(f"vectors: expected a list of numbers: {error}"[:200]) from None


def _parse_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _parse_boolean(text: str) -> bool | None:
    return {"true": True, "false": False}.get(text.lower())
