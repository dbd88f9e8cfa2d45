"""Items' own vectors. They are stored beside the record, so that other writes do not copy them."""

from collections.abc import Mapping, Sequence

import numpy as np
import orjson
from sqlalchemy import Connection, insert

from warmfm.dataset.sketches import compute_sketches
from warmfm.schemas.vectors import decode_vector, pack_mapping, unpack_mapping
from warmfm.storage.connection import get_driver_connection
from warmfm.storage.log_head import allocate_positions
from warmfm.storage.schema import vector_names

EncodedVectors = dict[str, bytes]  # by name, as `encode_vector` returns them

_SELECT_VECTORS = """
SELECT id, vectors FROM items
WHERE id = ANY(ARRAY(SELECT json_array_elements_text(%s::json))) AND vectors IS NOT NULL
"""
_UPDATE_VECTORS = """
UPDATE items SET position = %s, vectors = %b, sketches = %b WHERE id = %s
"""


def read_vector_lengths(conn: Connection) -> dict[str, int]:
    query = "SELECT name, length FROM vector_names"
    return dict(get_driver_connection(conn).execute(query, prepare=True))


def add_vector_lengths(conn: Connection, lengths: Mapping[str, int]) -> None:
    if rows := [{"name": name, "length": length} for name, length in lengths.items()]:
        conn.execute(insert(vector_names), rows)


def find_vectors(conn: Connection, item_ids: Sequence[str]) -> dict[str, EncodedVectors]:
    """Return the vectors of those of `item_ids` that have any."""
    parameters = [orjson.dumps(item_ids).decode()]
    rows = get_driver_connection(conn).execute(_SELECT_VECTORS, parameters, binary=True)
    return {item_id: unpack_mapping(packed) for item_id, packed in rows}


def write_vectors(conn: Connection, vectors_by_item: Mapping[str, EncodedVectors]) -> int:
    """Replace the vectors of stored items, at one position each. Return the last position."""
    sketches: dict[str, dict[str, bytes]] = {item_id: {} for item_id in vectors_by_item}
    for name in {name for vectors in vectors_by_item.values() for name in vectors}:
        item_ids = [item_id for item_id, vectors in vectors_by_item.items() if name in vectors]
        matrix = np.stack([decode_vector(vectors_by_item[item_id][name]) for item_id in item_ids])
        for item_id, sketch in zip(item_ids, compute_sketches(matrix), strict=True):
            sketches[item_id][name] = sketch.tobytes()
    last_position = allocate_positions(conn, len(vectors_by_item))
    first_position = last_position - len(vectors_by_item) + 1
    rows = [
        (position, pack_mapping(vectors) or None, pack_mapping(sketches[item_id]) or None, item_id)
        for position, (item_id, vectors) in enumerate(vectors_by_item.items(), first_position)
    ]
    with get_driver_connection(conn).cursor() as cursor:
        cursor.executemany(_UPDATE_VECTORS, rows)
    return last_position


def attach_vectors(conn: Connection, records: list[bytes]) -> list[bytes]:
    """Return item `records` (JSON), with `vectors` in those whose item has any."""
    if not read_vector_lengths(conn):
        return records
    item_ids = [orjson.loads(record)["id"] for record in records]
    stored_vectors = find_vectors(conn, item_ids)
    return [
        _append_vectors(record, stored_vectors[item_id]) if item_id in stored_vectors else record
        for item_id, record in zip(item_ids, records, strict=True)
    ]


def _append_vectors(record: bytes, vectors: EncodedVectors) -> bytes:
    arrays = {name: decode_vector(data) for name, data in vectors.items()}
    vectors_json = orjson.dumps(arrays, option=orjson.OPT_SERIALIZE_NUMPY)
    return b'%s,"vectors":%s}' % (record.removesuffix(b"}"), vectors_json)
