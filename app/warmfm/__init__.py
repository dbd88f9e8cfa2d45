"""A self-hosted, real-time recommendation service on Postgres."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warmfm.client import Client
    from warmfm.model.hybrid import HybridModel

__all__ = ["Client", "HybridModel"]

# Imported on first use: the client needs no Numba, and the model no HTTP.
_MODULES = {"Client": "warmfm.client", "HybridModel": "warmfm.model.hybrid"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'warmfm' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
