import numpy as np
import pytest
from warmfm.features.metadata import EmbeddingRows
from warmfm.storage import deltas, models
from warmfm.storage.connection import begin_transaction
from warmfm.storage.event_log import CursorInvalidError
from warmfm.storage.lease import LeaseLostError

NO_ROWS = EmbeddingRows(np.zeros(0, np.int64), np.zeros((0, 3), np.float32))


def create_model(conn):
    return models.get_model(conn, models.create_model(conn, {}, b"", 0, model_id=1))


def record_step(conn, model):
    model = models.record_step(conn, model, model.cursor + 1)
    deltas.append_delta(conn, model, (NO_ROWS, NO_ROWS))
    return model


def read_versions(conn, model):
    return [delta.version for delta in deltas.read_deltas(conn, model, [0, 0], 100)]


def test_lost_step_is_detected_after_its_number_is_reused(engine):
    with begin_transaction(engine) as conn:
        common_version = record_step(conn, create_model(conn))
        with conn.begin_nested() as savepoint:
            lost_version = record_step(conn, common_version)
            savepoint.rollback()
        regrown_version = record_step(conn, common_version)
        assert regrown_version != lost_version
        with pytest.raises(LeaseLostError):
            record_step(conn, lost_version)
        last_version = record_step(conn, regrown_version)
        assert read_versions(conn, common_version) == [regrown_version, last_version]
        assert last_version == models.get_model(conn, 1)
        with pytest.raises(CursorInvalidError):
            read_versions(conn, lost_version)


def test_lost_model_is_detected_after_its_id_is_reused(engine):
    with begin_transaction(engine) as conn:
        with conn.begin_nested() as savepoint:
            lost_version = create_model(conn)
            savepoint.rollback()
        record_step(conn, create_model(conn))
        with pytest.raises(CursorInvalidError):
            read_versions(conn, lost_version)
