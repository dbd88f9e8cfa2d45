"""The in-memory replica of an API process, and batch export."""
