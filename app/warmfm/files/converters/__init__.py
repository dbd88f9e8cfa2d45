"""Converts text cells to ids, numbers, timestamps and plain text."""
