"""Imports, training sets, analysis and the traffic simulator."""

from typing import TYPE_CHECKING

from adloom.schemas.lazy import lazy_exports

if TYPE_CHECKING:
    from adloom.offline.analysis.sql import connect

__all__ = ["connect"]

__getattr__ = lazy_exports(__name__, {"connect": "analysis.sql"})
