"""API keys and revocations."""

import sqlalchemy as sa

from warmfm.storage.schema.columns import (
    TIME_TYPE,
    define_identity_column,
    define_key_column,
    define_required_column,
    metadata,
)

keys = sa.Table(
    "keys",
    metadata,
    define_identity_column(),
    define_required_column("scope", sa.Text),
    define_required_column("name", sa.Text),
    define_required_column("prefix", sa.Text),
    define_required_column("created_at", TIME_TYPE, "now()"),
    sa.Column("digest", sa.LargeBinary, nullable=False, unique=True),
    # Verifies browser tokens. A key of format 0001 has none until it creates its first token.
    sa.Column("token_public_key", sa.LargeBinary),
)

# Prevents a restore from making a revoked key valid again.
revoked_keys = sa.Table("revoked_keys", metadata, define_key_column("digest", sa.LargeBinary))

# Dashboard sessions that were signed out before their cookie expired.
revoked_sessions = sa.Table(
    "revoked_sessions",
    metadata,
    define_key_column("digest", sa.LargeBinary),
    define_required_column("expires_at", TIME_TYPE),
)
