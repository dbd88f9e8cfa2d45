"""Dashboard sessions that were signed out, kept until their cookies have expired."""

from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import Connection, delete, exists, func, select
from sqlalchemy.dialects.postgresql import insert

from warmfm.storage.schema import revoked_sessions

SESSION_LIFETIME = timedelta(hours=12)


def revoke_sessions(conn: Connection, digests: Collection[bytes]) -> None:
    """Insert `digests` and prune expired rows, so that the table stays bounded."""
    delete_expired_sessions(conn)
    # A full lifetime on the database's clock outlasts the cookie regardless of clock offsets.
    statement = insert(revoked_sessions).values(expires_at=func.now() + SESSION_LIFETIME)
    conn.execute(statement.on_conflict_do_nothing(), [{"digest": digest} for digest in digests])


def delete_expired_sessions(conn: Connection) -> None:
    conn.execute(delete(revoked_sessions).where(revoked_sessions.c.expires_at < func.now()))


def is_session_revoked(conn: Connection, digest: bytes) -> bool:
    return bool(conn.scalar(select(exists().where(revoked_sessions.c.digest == digest))))


def list_revoked_sessions(conn: Connection) -> set[bytes]:
    return set(conn.scalars(select(revoked_sessions.c.digest)))
