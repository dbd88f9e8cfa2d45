"""Loads a file of any supported format into a `StagingTable` of text cells."""
