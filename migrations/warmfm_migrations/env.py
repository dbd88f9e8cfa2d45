"""Runs migrations on the caller's connection, inside the caller's transaction."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
