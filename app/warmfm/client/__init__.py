"""The Python client of the HTTP API."""

from warmfm.client.client import Client, JobFailed
from warmfm.client.transport import ApiError

__all__ = ["ApiError", "Client", "JobFailed"]
