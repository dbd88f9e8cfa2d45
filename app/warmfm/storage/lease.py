"""The lease that elects one trainer as the leader. It uses the database's clock.

An advisory lock is insufficient: it provides no fencing, and a pooler shares it among clients.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from sqlalchemy import Connection, Engine, func, update

from warmfm.storage.connection import begin_transaction
from warmfm.storage.schema import lease

LEASE_DURATION = timedelta(seconds=6)
_RENEW_LEASE = update(lease).values(expires_at=func.clock_timestamp() + LEASE_DURATION)


class LeaseLostError(Exception):
    """Another trainer has taken over, or may have."""


def acquire_lease(conn: Connection) -> int | None:
    """Return the new epoch, or None while another trainer holds the lease."""
    statement = _RENEW_LEASE.where(lease.c.expires_at < func.now()).values(epoch=lease.c.epoch + 1)
    return conn.execute(statement.returning(lease.c.epoch)).scalar()


@contextmanager
def begin_fenced_transaction(engine: Engine, epoch: int) -> Iterator[Connection]:
    """Begin a transaction that commits only if `epoch` holds the lease, which it renews.

    The check comes last, or its row lock would block renewals during a long transaction.
    """
    with begin_transaction(engine) as conn:
        yield conn
        if not conn.execute(_RENEW_LEASE.where(lease.c.epoch == epoch)).rowcount:
            raise LeaseLostError


def release_lease(conn: Connection, epoch: int) -> None:
    conn.execute(
        update(lease).where(lease.c.epoch == epoch).values(expires_at=func.now() - LEASE_DURATION)
    )
