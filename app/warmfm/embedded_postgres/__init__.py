"""The embedded Postgres server: its binaries, data directory and lifecycle."""
