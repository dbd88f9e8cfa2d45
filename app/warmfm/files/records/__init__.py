"""Parses a `StagingTable` as item or user records."""
