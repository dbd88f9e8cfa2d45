"""Typed access to the application's state, which Starlette leaves untyped."""

from fastapi import Request

from warmfm.serving.replica import Replica


def get_replica(request: Request) -> Replica:
    replica: Replica = request.app.state.replica
    return replica
