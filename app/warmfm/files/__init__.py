"""Parses and writes users' files with DuckDB. No access to Postgres."""
