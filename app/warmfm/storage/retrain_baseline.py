"""The retrain scheduler's durable state, shared by all trainers and kept across restarts."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, func, select, update

from warmfm.storage.schema import retrain_baseline


@dataclass(frozen=True)
class RetrainBaseline:
    """The log position, time and settings fingerprint at the last retrain attempt or rollback."""

    log_position: int
    recorded_at: datetime
    settings_fingerprint: str
    is_rollback: bool  # suspends automatic retraining; the trainer clears it after enough growth
    purge_position: int  # a model fitted before this position was trained on purged rows


def read_baseline(conn: Connection) -> RetrainBaseline:
    row = conn.execute(select(retrain_baseline)).mappings().one()
    return RetrainBaseline(
        log_position=row["log_position"],
        recorded_at=row["recorded_at"],
        settings_fingerprint=row["settings_fingerprint"],
        is_rollback=row["is_rollback"],
        purge_position=row["purge_position"],
    )


def record_attempt(conn: Connection, position: int, settings_fingerprint: str) -> None:
    """Record the start of a retrain, so that one that fails is not repeated immediately."""
    _update_baseline(
        conn,
        log_position=position,
        recorded_at=func.now(),
        settings_fingerprint=settings_fingerprint,
        is_rollback=False,
    )


def record_rollback(conn: Connection, position: int) -> None:
    _update_baseline(conn, log_position=position, recorded_at=func.now(), is_rollback=True)


def clear_rollback(conn: Connection) -> None:
    _update_baseline(conn, is_rollback=False)


def record_purge(conn: Connection, position: int) -> None:
    """A purge requests a retrain, so it also ends the hold of an earlier rollback."""
    _update_baseline(conn, purge_position=position, is_rollback=False)


def _update_baseline(conn: Connection, **values: object) -> None:
    conn.execute(update(retrain_baseline).values(values))
