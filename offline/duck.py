"""DuckDB as adloom opens it."""

import duckdb


def open_duckdb(**config: str | int | bool) -> duckdb.DuckDBPyConnection:
    """An in-memory connection in UTC that never fetches an extension by itself."""
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False, **config}
    )
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def sql_text(text: str) -> str:
    """A string literal, for the places where SQL takes no parameter."""
    return "'" + text.replace("'", "''") + "'"


def sql_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
