"""Kafka and the processes around it: intake, the worker, the client and replay."""

from typing import TYPE_CHECKING

from adloom.schemas.lazy import lazy_exports

if TYPE_CHECKING:
    from adloom.streams.client import Client
    from adloom.streams.playback.replay import Replay, replay

__all__ = ["Client", "Replay", "replay"]

__getattr__ = lazy_exports(
    __name__, {"Client": "client", "Replay": "playback.replay", "replay": "playback.replay"}
)
