"""The write path, shared by the HTTP API and file imports."""
