"""Every feature's vector, bias and Adagrad accumulators, as little-endian float32, bias last.

Rows are transferred as one byte string that Postgres splits or concatenates, because a Python
object for each row would cost more than training it.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection

from warmfm.storage.connection import get_driver_connection
from warmfm.storage.erasure_sql import select_erasures_sql

FloatArray = NDArray[np.float32]
_ROWS_PER_CHUNK = 20_000
_ROW_SLICE = (
    "substring(%({})b FROM (ordinal::int - 1) * %(row_bytes)s::int + 1 FOR %(row_bytes)s::int)"
)
_INSERT_ROWS = f"""
INSERT INTO parameters (model_id, side, "row", name, weight, vector, accumulator)
SELECT %(model)s, %(table_type)s, %(first)s + ordinal - 1, name, weight,
       {_ROW_SLICE.format("values")}, {_ROW_SLICE.format("accumulators")}
FROM unnest(%(names)b::text[], %(weights)b::float8[]) WITH ORDINALITY AS new (name, weight, ordinal)
"""
# The subquery forces one key lookup per row, although a new model has no planner statistics.
_UPDATE_ROWS = f"""
UPDATE parameters
SET vector = {_ROW_SLICE.format("values")}, accumulator = {_ROW_SLICE.format("accumulators")}
FROM (
    SELECT ordinal, (
        SELECT ctid FROM parameters
        WHERE model_id = %(model)s AND side = %(table_type)s AND "row" = row_index
    ) AS tuple_id
    FROM unnest(%(rows)s::int[]) WITH ORDINALITY AS changed (row_index, ordinal) OFFSET 0
) AS located
WHERE ctid = tuple_id AND name <> ''
"""
_SELECT_CHUNK = r"""
SELECT string_agg(textsend(name), '\x00'), string_agg(float4send(weight), ''),
       string_agg(vector, '') FILTER (WHERE %(values)s),
       string_agg(accumulator, '') FILTER (WHERE %(accumulators)s)
FROM (
    SELECT * FROM parameters
    WHERE model_id = %(model)s AND side = %(table_type)s
    AND "row" >= %(first)s AND "row" < %(stop)s
    ORDER BY "row"
) AS chunk
"""
# An erased row is zeroed instead of deleted, so that row numbers never change.
_ZERO_USER_ROWS = """
UPDATE parameters SET name = '', weight = 0, vector = zeros, accumulator = zeros
FROM (
    SELECT id, decode(repeat('00', 4 * (spec->'recipe'->'no_components')::int + 4), 'hex') AS zeros
    FROM models
) AS model
WHERE model_id = model.id AND side = 0 AND
"""


class ParameterChunk(NamedTuple):
    """Consecutive rows of one of a model's tables."""

    first_row: int
    names: list[str]
    weights: FloatArray  # float32 [rows]: the IDF of each feature
    values: FloatArray  # float32 [rows, components + 1]
    accumulators: FloatArray  # float32 [rows, components + 1]


def insert_rows(conn: Connection, model_id: int, table_type: int, chunk: ParameterChunk) -> None:
    for start in range(0, len(chunk.names), _ROWS_PER_CHUNK):
        chunk_slice = slice(start, start + _ROWS_PER_CHUNK)
        name_arguments = {
            "names": chunk.names[chunk_slice],
            "weights": chunk.weights[chunk_slice].tolist(),
        }
        arguments = _build_query_arguments(
            model_id, table_type, chunk.values[chunk_slice], chunk.accumulators[chunk_slice]
        )
        get_driver_connection(conn).execute(
            _INSERT_ROWS, arguments | name_arguments | {"first": chunk.first_row + start}
        )


def update_rows(
    conn: Connection,
    model_id: int,
    table_type: int,
    parameter_rows: list[int],
    values: FloatArray,
    accumulators: FloatArray,
) -> None:
    """Overwrite unerased rows. `values` and `accumulators` are float32 [rows, components + 1]."""
    for start in range(0, len(parameter_rows), _ROWS_PER_CHUNK):
        chunk_slice = slice(start, start + _ROWS_PER_CHUNK)
        rows_literal = "{" + ",".join(map(str, parameter_rows[chunk_slice])) + "}"
        arguments = _build_query_arguments(
            model_id, table_type, values[chunk_slice], accumulators[chunk_slice]
        )
        get_driver_connection(conn).execute(_UPDATE_ROWS, arguments | {"rows": rows_literal})


def read_chunks(
    conn: Connection,
    model_id: int,
    table_type: int,
    parameter_rows: range = range(2**31 - 1),
    *,
    with_values: bool = True,
    with_accumulators: bool = False,
) -> Iterator[ParameterChunk]:
    """Yield `parameter_rows` in chunks. An array that is not requested has zero columns."""
    arguments = {
        "model": model_id,
        "table_type": table_type,
        "values": with_values,
        "accumulators": with_accumulators,
    }
    for first_row in parameter_rows[::_ROWS_PER_CHUNK]:
        row_range = {
            "first": first_row,
            "stop": min(first_row + _ROWS_PER_CHUNK, parameter_rows.stop),
        }
        [(names, weights, *float_columns)] = get_driver_connection(conn).execute(
            _SELECT_CHUNK, arguments | row_range, binary=True
        )
        if weights is None:
            return
        idf = np.frombuffer(weights, ">f4").astype(np.float32)
        arrays = (np.frombuffer(data or b"", "<f4").reshape(len(idf), -1) for data in float_columns)
        yield ParameterChunk(first_row, names.decode().split("\0"), idf, *arrays)


def erase_users(
    conn: Connection, user_ids: Sequence[str], feature_names: Sequence[str] = ()
) -> None:
    """Zero the id rows of `user_ids`, and the rows of `feature_names`, in every model."""
    get_driver_connection(conn).execute(
        f"{_ZERO_USER_ROWS} name = ANY(%s)",
        [[*(f":{user_id}" for user_id in user_ids), *feature_names]],
    )


def erase_rows(conn: Connection, model_id: int, parameter_rows: list[int]) -> None:
    """In every model, zero the user rows named like `parameter_rows` of `model_id`.

    A step that ran during an erasure can have left the name in a model that is now inactive.
    """
    names_query = 'SELECT name FROM parameters WHERE model_id = %s AND side = 0 AND "row" = ANY(%s)'
    get_driver_connection(conn).execute(
        f"{_ZERO_USER_ROWS} name = ANY(ARRAY({names_query} AND name <> ''))",
        [model_id, parameter_rows],
    )


def erase_users_erased_since(conn: Connection, model_id: int, since: datetime) -> None:
    """Zero the rows of users who were erased while `model_id` was being fitted."""
    is_recent = "erased_at >= %(since)s"
    has_erasures = f"EXISTS (SELECT FROM erasures WHERE {is_recent})"
    is_erased = f"EXISTS ({select_erasures_sql('substr(name, 2)')} AND {is_recent})"
    query = f"{_ZERO_USER_ROWS} model_id = %(model)s AND {has_erasures} AND starts_with(name, ':')"
    query += f" AND {is_erased}"
    get_driver_connection(conn).execute(query, {"model": model_id, "since": since})


def _build_query_arguments(
    model_id: int, table_type: int, values: FloatArray, accumulators: FloatArray
) -> dict[str, object]:
    return {
        "model": model_id,
        "table_type": table_type,
        "row_bytes": 4 * values.shape[1],
        "values": values.astype("<f4", copy=False).tobytes(),
        "accumulators": accumulators.astype("<f4", copy=False).tobytes(),
    }
