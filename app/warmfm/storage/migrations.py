"""Migrates a database to the current schema revision."""

import logging
import time

from sqlalchemy import Connection, inspect, text

from warmfm.errors import Conflict
from warmfm.storage import schema
from warmfm.storage.privileges import revoke_default_grants

_MIGRATION_LOCK_ID = int.from_bytes(b"warmfm")
_MAX_LEASE_WAIT_SECONDS = 6  # how long the lease of a killed trainer of format 0001 lasts
_WAIT_FOR_LEASE_EXPIRY = """
SELECT pg_sleep(least(date_part('epoch', expires_at - clock_timestamp()), :max_seconds)) FROM lease
"""

# Commands do not configure structlog, whose default is standard output. This logger's warnings go
# to standard error in a command, and to the structured log in a server.
log = logging.getLogger(__name__)


def upgrade_schema(conn: Connection) -> None:
    """Migrate to `schema.REVISION`. Of concurrent callers, one migrates and the others wait."""
    old_revision = get_revision(conn)
    if old_revision == schema.REVISION:
        return
    start_time = time.monotonic()
    if old_revision:
        log.warning(
            "Migrating the database from format %s to %s. An interruption changes nothing.",
            old_revision,
            schema.REVISION,
        )
    conn.execute(text("SET LOCAL lock_timeout = 0"))
    conn.execute(text("SELECT pg_advisory_xact_lock(:lock)"), {"lock": _MIGRATION_LOCK_ID})
    revision = get_revision(conn)
    if revision is None:
        _check_database_requirements(conn)
    elif revision != schema.REVISION:
        _reject_running_trainer(conn, revision)
        # Every writer locks `log` first, so one of the older release cannot cause a deadlock.
        conn.execute(text("LOCK log"))
    run_migrations(conn)
    revoke_default_grants(conn)
    if old_revision:
        log.warning("Migrated the database in %.1f s.", time.monotonic() - start_time)


def _reject_running_trainer(conn: Connection, revision: str) -> None:
    """Any command migrates, so a scheduled import could otherwise break the running release."""
    conn.execute(text(_WAIT_FOR_LEASE_EXPIRY), {"max_seconds": _MAX_LEASE_WAIT_SECONDS})
    if conn.scalar(text("SELECT expires_at > clock_timestamp() FROM lease")):
        raise Conflict(
            f"An older warmfm is running on this database, so it stays in format {revision}. "
            "Stop every `warmfm serve` and `warmfm trainer` of that release, and try again."
        )


def reject_newer_revision(revision: str, subject: str) -> None:
    if revision > schema.REVISION:
        raise Conflict(
            f"{subject} has format {revision}, written by a newer warmfm. "
            f"This one reads formats up to {schema.REVISION}: upgrade warmfm."
        )


def get_revision(conn: Connection) -> str | None:
    """Return the database's format, or None if it has none. A newer format raises Conflict."""
    if not inspect(conn).has_table(schema.VERSION_TABLE):
        return None
    revision: str | None = conn.scalar(text(f"SELECT version_num FROM {schema.VERSION_TABLE}"))
    if revision:
        reject_newer_revision(revision, "The database")
    return revision


def _check_database_requirements(conn: Connection) -> None:
    if (conn.dialect.server_version_info or ()) < (15,):
        raise Conflict("warmfm needs Postgres 15 or later.")
    if conn.scalar(text("SHOW server_encoding")) != "UTF8":
        raise Conflict("warmfm needs a database created with ENCODING 'UTF8'.")
    if not conn.scalar(text("SELECT has_schema_privilege(current_schema(), 'CREATE')")):
        raise Conflict("The database user may not create tables. Make it the database's owner.")
    existing_tables = set(inspect(conn).get_table_names())
    if conflicting_tables := sorted(existing_tables & set(schema.metadata.tables)):
        raise Conflict(
            f"The database has a table named {conflicting_tables[0]} that is not warmfm's. "
            "Give warmfm a database of its own."
        )


def run_migrations(conn: Connection, revision: str = schema.REVISION) -> None:
    # Imported here because most starts have nothing to migrate, and it is slow to load.
    from alembic import command, config

    alembic_config = config.Config(
        attributes={"connection": conn, "version_table": schema.VERSION_TABLE}
    )
    alembic_config.set_main_option("script_location", "warmfm_migrations:")
    command.upgrade(alembic_config, revision)
