"""Revisions by position, retention, vectors, withdrawals, the retrain schedule and revocations."""

from sqlalchemy import Connection, text
from xxhash import xxh3_64_intdigest

_TABLES = """
ALTER TABLE items ADD withdrawn_by_feed boolean NOT NULL DEFAULT false;
ALTER TABLE items ADD created_position bigint NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD start_position bigint;
ALTER TABLE keys ADD token_public_key bytea;

ALTER TABLE items ADD vectors bytea, ADD sketches bytea;
ALTER TABLE items ADD text_sketch bytea, ADD text_hash bigint;
CREATE TABLE vector_names (
    name text PRIMARY KEY,
    length integer NOT NULL
);
CREATE TABLE text_vector_scan (
    id boolean PRIMARY KEY DEFAULT true CHECK (id),
    model text,
    error text,
    vector_name text,
    position bigint NOT NULL DEFAULT 0
);
INSERT INTO text_vector_scan DEFAULT VALUES;

ALTER TABLE log ADD server_started_at timestamptz;
CREATE TABLE log_epochs (
    token uuid PRIMARY KEY,
    last_position bigint NOT NULL
);

-- Only running processes need these rows, and none of format 0001 can read this format.
TRUNCATE changes, deltas;
UPDATE log SET reload_below = position;
ALTER TABLE changes DROP user_id, DROP other_id, ADD data bytea;
CREATE INDEX changes_deletions ON changes (position)
WHERE kind IN ('pair_deletion', 'erasure', 'purge');
ALTER TABLE deltas ADD step_id uuid NOT NULL, ADD previous_step_id uuid NOT NULL;
ALTER TABLE models ADD step_id uuid NOT NULL DEFAULT gen_random_uuid(), ADD previous_step_id uuid;

ALTER TABLE interactions ADD is_expired boolean NOT NULL DEFAULT false;
ALTER TABLE interactions ADD quantity float8, ADD recommendation_id text COLLATE "C";
CREATE INDEX interactions_expired ON interactions (user_id, hashtextextended(item_id, 0))
WHERE is_expired;
CREATE TABLE retention_blocks (
    type text COLLATE "C",
    first_position bigint,
    due_cutoff timestamptz NOT NULL,
    PRIMARY KEY (type, first_position)
);
CREATE INDEX retention_blocks_due ON retention_blocks (type, due_cutoff);
CREATE TABLE retention_scan (
    id boolean PRIMARY KEY DEFAULT true CHECK (id),
    position bigint NOT NULL DEFAULT 0
);
INSERT INTO retention_scan DEFAULT VALUES;

CREATE TABLE revoked_sessions (
    digest bytea PRIMARY KEY,
    expires_at timestamptz NOT NULL
);

CREATE TABLE retrain_baseline (
    id boolean PRIMARY KEY DEFAULT true CHECK (id),
    log_position bigint NOT NULL DEFAULT 0,
    recorded_at timestamptz NOT NULL DEFAULT 'epoch',
    settings_fingerprint text NOT NULL DEFAULT '',
    is_rollback boolean NOT NULL DEFAULT false,
    purge_position bigint NOT NULL DEFAULT 0
);
INSERT INTO retrain_baseline DEFAULT VALUES;
-- A rollback made under format 0001 must survive the restart that upgrades it.
UPDATE retrain_baseline
SET is_rollback = true, recorded_at = now(), log_position = (SELECT position FROM log)
WHERE (SELECT id FROM models WHERE active) < (SELECT max(id) FROM models WHERE metrics IS NOT NULL);

CREATE TABLE import_timezones (
    name text PRIMARY KEY,
    earliest timestamptz NOT NULL,
    latest timestamptz NOT NULL
);
-- Format 0001 did not record the zone of an import, and the default was UTC.
INSERT INTO import_timezones SELECT 'UTC', '1900-01-01Z', now() + interval '1 hour'
WHERE EXISTS (SELECT FROM interactions);

CREATE TABLE cancellations (
    line_key bigint PRIMARY KEY,
    refunded_quantity float8 NOT NULL,
    cancelled_at timestamptz NOT NULL
);

ALTER TABLE settings ADD former_erasure_keys bytea[] NOT NULL DEFAULT '{}';
ALTER TABLE erasures ADD account_digest bytea;
CREATE TABLE erased_events (digest bytea PRIMARY KEY);

CREATE TABLE former_features (
    user_id text COLLATE "C",
    name_hash bigint,
    position bigint NOT NULL,
    PRIMARY KEY (user_id, name_hash)
);
CREATE INDEX former_features_position ON former_features (position);
CREATE INDEX parameters_of_user_features ON parameters (hashtextextended(name, 0))
WHERE side = 0 AND NOT starts_with(name, ':');

-- Format 0001 kept no digest of a revoked key, only a gap in the ids. Each gap is recorded as a
-- hash of the id and of a value that identifies the installation.
CREATE TABLE revoked_keys (digest bytea PRIMARY KEY);
INSERT INTO revoked_keys
SELECT sha256(erasure_key || int4send(key_id))
FROM settings, keys_id_seq, generate_series(1, last_value::int) AS key_id
WHERE is_called AND key_id NOT IN (SELECT id FROM keys);
"""

# Rows named ":id" are users, and rows named "field:low..high" are buckets of a numeric field.
_USER_FEATURE_NAMES = """
SELECT DISTINCT name FROM parameters JOIN models ON models.id = model_id
WHERE side = 0 AND name <> '' AND NOT starts_with(name, ':') AND NOT EXISTS (
    SELECT FROM jsonb_object_keys(spec->'edges'->0) AS field
    WHERE starts_with(name, field || ':') AND strpos(name, '..') > 0
)
"""
_CLEAR_UNUSED_FEATURES = """
UPDATE parameters SET name = '', weight = 0,
    vector = decode(repeat('00', length(vector)), 'hex'),
    accumulator = decode(repeat('00', length(accumulator)), 'hex')
WHERE side = 0 AND name IN (
    SELECT feature_name
    FROM unnest(CAST(:names AS text[]), CAST(:hashes AS bigint[])) AS f (feature_name, feature_hash)
    WHERE NOT EXISTS (SELECT FROM users WHERE traits @> ARRAY[feature_hash] OFFSET 0)
)
"""
_BATCH_SIZE = 20_000


def upgrade(conn: Connection) -> None:
    conn.exec_driver_sql(_TABLES)
    _clear_unused_user_features(conn)


def _clear_unused_user_features(conn: Connection) -> None:
    """Format 0001 did not record whose former values these are, so no erasure could find them."""
    # A sequential scan of `users` for each name would be quadratic.
    conn.execute(text("SET LOCAL enable_seqscan = off"))
    for names in conn.scalars(text(_USER_FEATURE_NAMES)).partitions(_BATCH_SIZE):
        hashes = [xxh3_64_intdigest(name.encode()) >> 1 for name in names]
        conn.execute(text(_CLEAR_UNUSED_FEATURES), {"names": list(names), "hashes": hashes})
    conn.execute(text("SET LOCAL enable_seqscan TO DEFAULT"))
