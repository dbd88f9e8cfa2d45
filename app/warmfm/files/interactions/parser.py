"""Validates interactions and serializes them in chunks, with no Python object per row."""

from collections.abc import Iterator
from typing import Any

import orjson

from warmfm.files.column_names import EXPORT_COLUMNS
from warmfm.files.converters.conversion import apply_conversions
from warmfm.files.duckdb_session import quote_literal
from warmfm.files.interactions.column_mapper import InteractionColumnMapper
from warmfm.files.interactions.item_titles import StreamItems
from warmfm.files.interactions.order_lines import (
    convert_totals_to_unit_prices,
    merge_repeated_lines,
)
from warmfm.files.interactions.returns import exclude_returned_purchases, move_returns
from warmfm.files.interactions.superseded import (
    SupersededRows,
    build_timestamp_text_sql,
)
from warmfm.files.records.privacy import sanitize_object
from warmfm.files.rejected_rows import reject_parsed_rows
from warmfm.files.staging_table import StagingTable
from warmfm.schemas.settings import Settings
from warmfm.schemas.timestamps import format_time
from warmfm.schemas.validators import check_attributes

_CONTENT_COLUMNS = "user_id, item_id, type, timestamp, file_value, attributes"
_MICROSECONDS = "round(timestamp * 1e6)::BIGINT"
_DISTINCT_ATTRIBUTES = "SELECT DISTINCT attributes FROM parsed WHERE attributes <> ''"
_OPTIONAL_COLUMN_DEFAULTS = {
    "timestamp": "NULL::DOUBLE",
    "event_id": "NULL::VARCHAR",
    "quantity": "NULL::DOUBLE",
    "recommendation_id": "NULL::VARCHAR",
    "exclusion": "NULL::VARCHAR",
}


class InteractionParser:
    """Validates every row on construction. Invalid rows go to the table `row_errors`."""

    def __init__(
        self, table: StagingTable, settings: Settings, stream_items: StreamItems = list
    ) -> None:
        self._table = table
        self._session = table.session
        mapper = InteractionColumnMapper(table, settings, stream_items)
        self.column_roles = mapper.describe_columns()
        conversions = mapper.build_conversions()
        previous_values = mapper.get_previous_values()
        apply_conversions(
            table,
            conversions,
            _OPTIONAL_COLUMN_DEFAULTS
            | {conversion.name: conversion.name for conversion in conversions}
            | {"file_value": "value"}
            | {f"previous_{name}": value for name, value in previous_values.items()},
        )
        move_returns(table)
        convert_totals_to_unit_prices(table, mapper.mapping)
        self._check_attributes()
        changed_fields = list(previous_values)
        if self._remove_secret_attributes():
            changed_fields.append("attributes")
        self._move_excluded_rows()
        merge_repeated_lines(table, mapper.mapping)
        exclude_returned_purchases(table)
        self._describe_excluded_rows()
        self._describe_ratings(settings)
        self.superseded = SupersededRows(
            table, mapper.get_timestamp_column(), changed_fields, mapper.is_vendor_export
        )
        self.record_count: int = self._session.fetch_value("SELECT count(*) FROM parsed")
        self.has_added_fields: bool = self._session.fetch_value(
            "SELECT EXISTS (FROM parsed WHERE quantity <> 1 OR recommendation_id IS NOT NULL)"
        )

    def format_summary(self) -> str:
        user_count, item_count = self._session.fetch_row(
            "SELECT count(DISTINCT user_id), count(DISTINCT item_id) FROM parsed"
        )
        type_counts = self._session.fetch_rows(
            "SELECT type, count(*) FROM parsed GROUP BY ALL ORDER BY ALL"
        )
        breakdown = ", ".join(f"{count:,} {name}" for name, count in type_counts) or "none"
        return (
            f"{self.record_count:,} interactions ({breakdown}) of {user_count:,} users with "
            f"{item_count:,} items"
        )

    def get_time_range(self) -> tuple[float, float] | None:
        earliest, latest = self._session.fetch_row(
            "SELECT min(timestamp), max(timestamp) FROM parsed"
        )
        return None if earliest is None else (earliest, latest)

    def list_first_records(self, limit: int) -> list[dict[str, Any]]:
        query = f"SELECT to_json(parsed) FROM parsed ORDER BY line LIMIT {limit}"
        return [
            _format_api_record(orjson.loads(text)) for (text,) in self._session.fetch_rows(query)
        ]

    def iter_chunks(self, chunk_size: int) -> Iterator[bytes]:
        """Yield Postgres CSV with the columns of an export, in chunks of `chunk_size` rows.

        A missing event id is derived from the row's content and its ordinal among identical rows.
        The digest omits user, item and type, which are already part of the deduplication key.
        It has the file's own value and no quantity, so that it equals that of release 0.1.0.
        """
        self._number_identical_rows()
        digest = f"md5_number_lower(concat({_MICROSECONDS}, ' ', file_value, ' ', attributes))"
        event_id = f"coalesce(event_id, concat('file-', hex({digest}), '-', coalesce(ordinal, 1)))"
        path = self._session.directory / "chunk"
        line_ranges = (
            f"SELECT min(line), max(line) FROM parsed GROUP BY rowid // {chunk_size} ORDER BY 1"
        )
        for first_line, last_line in self._session.fetch_rows(line_ranges):
            in_chunk = f"WHERE line BETWEEN {first_line} AND {last_line}"
            self._session.execute_sql(f"""COPY (
                SELECT user_id, item_id, type, {build_timestamp_text_sql("timestamp")},
                    {event_id}, value, attributes, quantity, recommendation_id
                FROM (FROM parsed {in_chunk}) LEFT JOIN (FROM ordinals {in_chunk}) USING (line)
                ORDER BY line) TO {quote_literal(path)} (FORMAT csv, HEADER false)""")
            yield path.read_bytes()

    def _number_identical_rows(self) -> None:
        """Sort only the rows that share a hash, which are few in most files."""
        without_event_id = "FROM parsed WHERE event_id IS NULL"
        self._session.execute_sql(f"""
            CREATE OR REPLACE TABLE ordinals AS
            SELECT line, row_number() OVER (PARTITION BY {_CONTENT_COLUMNS} ORDER BY line)
                AS ordinal
            {without_event_id} AND hash({_CONTENT_COLUMNS}) IN (
                SELECT hash({_CONTENT_COLUMNS}) {without_event_id} GROUP BY ALL HAVING count(*) > 1)
            QUALIFY ordinal > 1 ORDER BY line""")

    def _move_excluded_rows(self) -> None:
        self._session.execute_sql("""
            CREATE TABLE excluded AS FROM parsed WHERE exclusion IS NOT NULL;
            DELETE FROM parsed WHERE exclusion IS NOT NULL""")

    def _describe_excluded_rows(self) -> None:
        query = "SELECT exclusion, count(*) FROM excluded GROUP BY ALL ORDER BY ALL"
        for reason, row_count in self._session.fetch_rows(query):
            self._table.notes.append(f"Left out {row_count:,} rows {reason}.")

    def _describe_ratings(self, settings: Settings) -> None:
        scale = settings.rating
        rating_count, liked_count = self._session.fetch_row(f"""
            SELECT count(*), count(*) FILTER (value >= {scale.liked_from})
            FROM parsed WHERE type = 'rating'""")
        if rating_count:
            self._table.notes.append(
                f"{liked_count:,} of {rating_count:,} ratings are at least {scale.liked_from:g} "
                f"of {scale.maximum:g}, and count as likes. The others count as seen. "
                "The setting rating.liked_from changes that."
            )

    def _remove_secret_attributes(self) -> bool:
        """Return whether any row changed. If so, `previous_attributes` has the original text."""
        if self._table.is_export:
            return False
        if not (lookup := self._session.stage_lookup_table(self._iter_sanitized_attributes())):
            return False
        self._session.execute_sql(f"""
            ALTER TABLE parsed ADD previous_attributes VARCHAR;
            UPDATE parsed SET previous_attributes = attributes;
            UPDATE parsed SET attributes = lookup_value FROM {lookup}
            WHERE attributes = lookup_key""")
        return True

    def _iter_sanitized_attributes(self) -> Iterator[tuple[str, str]]:
        for (text,) in self._session.stream_rows(_DISTINCT_ATTRIBUTES):
            attributes = orjson.loads(text)
            if (sanitized := sanitize_object(self._table, attributes)) != attributes:
                yield text, orjson.dumps(sanitized).decode()

    def _check_attributes(self) -> None:
        texts = self._session.stream_rows(_DISTINCT_ATTRIBUTES)
        errors = ((text, message) for (text,) in texts if (message := _get_attributes_error(text)))
        reject_parsed_rows(self._session, "attributes", errors)


def _get_attributes_error(text: str) -> str | None:
    try:
        check_attributes(orjson.loads(text))
    except orjson.JSONDecodeError:
        return "attributes: expected a JSON object"
    except ValueError as error:
        return f"attributes: {error}"
    return None


def _format_api_record(row: dict[str, Any]) -> dict[str, Any]:
    record = {name: value for name, value in row.items() if value is not None}
    for name, convert in (("timestamp", format_time), ("attributes", orjson.loads)):
        if name in record:
            record[name] = convert(record[name])
    return {name: value for name, value in record.items() if name in EXPORT_COLUMNS["interactions"]}
