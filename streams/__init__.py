"""Kafka and stored history: intake, the worker, the client, the archive and replay."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adloom.streams.client import Client
    from adloom.streams.replaying import Replay, replay

__all__ = ["Client", "Replay", "replay"]

# Imported on first use: pytest loads this package with the plugin in every run.
_HOMES = {"Client": "client", "Replay": "replaying", "replay": "replaying"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
