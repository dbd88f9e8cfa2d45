"""Revoked dashboard sessions, stored in Postgres and cached in each API process."""

import asyncio

from sqlalchemy import Engine

from warmfm.errors import Unavailable
from warmfm.storage import revoked_sessions
from warmfm.storage.connection import begin_snapshot, begin_transaction

_QUERY_TIMEOUT_SECONDS = 2.0


class SessionRevocations:
    """Queries Postgres, so that a sign-out applies to every replica at once.

    The dashboard stays usable during a database outage, so the cache is used until it ends.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._cached_digests: set[bytes] = set()
        self._pending_digests: set[bytes] = set()
        self._is_database_available = True

    async def is_revoked(self, digest: bytes) -> bool:
        if self._is_database_available:
            try:
                async with asyncio.timeout(_QUERY_TIMEOUT_SECONDS):
                    if await asyncio.to_thread(self._query_revocation, digest):
                        return True
            except Unavailable, TimeoutError:
                self._is_database_available = False
        return digest in self._cached_digests or digest in self._pending_digests

    async def revoke_session(self, digest: bytes) -> None:
        """Raise `Unavailable` if `digest` was not stored. `refresh_cache` then retries."""
        self._pending_digests.add(digest)
        await self.refresh_cache()

    async def refresh_cache(self) -> None:
        """Store the pending revocations, and reload the cache."""
        digests = set(self._pending_digests)
        try:
            self._cached_digests = await asyncio.to_thread(self._synchronize_table, digests)
        except Unavailable:
            self._is_database_available = False
            raise
        self._pending_digests -= digests
        self._is_database_available = True

    def _query_revocation(self, digest: bytes) -> bool:
        with begin_snapshot(self._engine) as connection:
            return revoked_sessions.is_session_revoked(connection, digest)

    def _synchronize_table(self, pending_digests: set[bytes]) -> set[bytes]:
        if pending_digests:
            with begin_transaction(self._engine) as connection:
                revoked_sessions.revoke_sessions(connection, pending_digests)
        with begin_snapshot(self._engine) as connection:
            return revoked_sessions.list_revoked_sessions(connection)
