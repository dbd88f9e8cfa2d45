"""Parses a `StagingTable` as interactions."""
