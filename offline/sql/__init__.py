"""The archive as DuckDB views."""

from adloom.offline.sql.connection import connect as connect
