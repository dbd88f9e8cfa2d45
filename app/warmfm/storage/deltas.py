"""The parameter rows that each training step changed, for replicas. No names or accumulators."""

import io
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from warmfm.features.metadata import EmbeddingRows, ModelUpdate, NewRowNames
from warmfm.storage import parameters
from warmfm.storage.connection import get_driver_connection
from warmfm.storage.event_log import CursorInvalidError
from warmfm.storage.models import ModelVersion

RETENTION_SECONDS = 120
# A reader that has just loaded the parameters of a large model needs the deltas since it began.
_EXTRA_RETENTION_SECONDS_PER_ROW = 30 / 1_000_000
_MAX_DELTAS_PER_READ = 8
_INSERT_DELTA = """
INSERT INTO deltas (model_id, step, cursor, step_id, previous_step_id, data)
SELECT id, step, cursor, step_id, previous_step_id, %b FROM models WHERE id = %s
"""
_DELETE_OLD_DELTAS = """
DELETE FROM deltas WHERE created_at < now() - make_interval(secs => %s + %s * (
    SELECT coalesce(sum(last_row), 0) FROM models, generate_series(0, 2) AS table_type, LATERAL (
        SELECT max("row") AS last_row FROM parameters
        WHERE model_id = models.id AND side = table_type
    ) AS table_size
    WHERE active
))
"""
_SELECT_DELTAS = """
SELECT previous_step_id, step_id, step, cursor, CASE WHEN cursor <= %s THEN data END
FROM deltas WHERE model_id = %s AND step > %s ORDER BY step LIMIT %s
"""


class ModelDelta(NamedTuple):
    version: ModelVersion  # the model after this step
    new_rows: list[tuple[int, NewRowNames]]  # (table type, names)
    changed_rows: list[EmbeddingRows]  # by table type

    def to_model_update(self) -> ModelUpdate:
        return ModelUpdate(self.new_rows, dict(enumerate(self.changed_rows)), self.version.cursor)


def append_delta(conn: Connection, model: ModelVersion, changed_rows: list[EmbeddingRows]) -> None:
    """Store the step that `models.record_step` has just recorded.

    Its data is two .npy arrays for each table type: the row indices, and the values.
    """
    file = io.BytesIO()
    for rows in changed_rows:
        np.save(file, rows.parameter_rows, allow_pickle=False)
        np.save(file, rows.values, allow_pickle=False)
    get_driver_connection(conn).execute(_INSERT_DELTA, [file.getvalue(), model.id])


def read_deltas(
    conn: Connection, model: ModelVersion, table_sizes: list[int], position: int
) -> list[ModelDelta]:
    """Return the deltas after `model.step` that trained on nothing past `position`.

    Raise CursorInvalidError if the next step is missing, or continues another history than that of
    `model`. `table_sizes` is updated in place.
    """
    arguments = position, model.id, model.step, _MAX_DELTAS_PER_READ
    rows = get_driver_connection(conn).execute(_SELECT_DELTAS, arguments, binary=True).fetchall()
    if not rows or rows[0][0] != model.step_id:
        raise CursorInvalidError
    deltas = []
    for _, step_id, step, cursor, data in rows:
        if data is None:
            continue
        file = io.BytesIO(data)
        changed_rows = []
        while file.tell() < len(data):
            changed_rows.append(EmbeddingRows(np.load(file), np.load(file)))
        new_rows = _read_new_row_names(conn, model.id, changed_rows, table_sizes)
        version = model._replace(step=step, cursor=cursor, step_id=step_id)
        deltas.append(ModelDelta(version, new_rows, changed_rows))
    return deltas


def prune_deltas(conn: Connection) -> None:
    arguments = RETENTION_SECONDS, _EXTRA_RETENTION_SECONDS_PER_ROW
    get_driver_connection(conn).execute(_DELETE_OLD_DELTAS, arguments)


def _read_new_row_names(
    conn: Connection,
    model_id: int,
    changed_rows: list[EmbeddingRows],
    table_sizes: list[int],
) -> list[tuple[int, NewRowNames]]:
    """Return the names of the rows past `table_sizes`, and add their count to `table_sizes`."""
    new_rows = []
    for table_type, rows in enumerate(changed_rows):
        last_row = int(rows.parameter_rows.max(initial=-1))
        parameter_rows = range(table_sizes[table_type], last_row + 1)
        table_sizes[table_type] += len(parameter_rows)
        for chunk in parameters.read_chunks(
            conn, model_id, table_type, parameter_rows, with_values=False
        ):
            new_rows.append((table_type, NewRowNames(chunk.first_row, chunk.names, chunk.weights)))
    return new_rows
