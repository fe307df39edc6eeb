"""The archive as DuckDB views."""

from adloom.offline.sql.connection import connect

__all__ = ["connect"]
