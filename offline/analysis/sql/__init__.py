"""The archive as DuckDB views."""

from adloom.offline.analysis.sql.connection import connect as connect
