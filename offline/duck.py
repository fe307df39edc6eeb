"""DuckDB as adloom opens it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakSet

import duckdb

from adloom.schemas.errors import AdloomError, UsageError

_WRONG_QUERY = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException)
_opened: WeakSet[duckdb.DuckDBPyConnection] = WeakSet()


def open_duckdb(**config: str | int | bool) -> duckdb.DuckDBPyConnection:
    """An in-memory connection in UTC that never fetches an extension by itself."""
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False, **config}
    )
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    _opened.add(connection)
    return connection


def interrupt_queries() -> None:
    """Stop whatever this process's connections are running. Call it from another thread."""
    for connection in list(_opened):
        with suppress(duckdb.Error):  # it is closed
            connection.interrupt()


@contextmanager
def query_errors() -> Iterator[None]:
    """DuckDB's errors as one line."""
    try:
        yield
    except duckdb.Error as error:
        # DuckDB adds the statement, and passes on only the text of an error in Python code that it called.
        text = re.split(r"\n\s*LINE \d", str(error))[0]
        message = " ".join(re.sub(r"(?s).*Traceback .*?\n(?=\S)(AdloomError: )?", "", text).split())
        if message.startswith("FileNotFoundError"):
            message = "an archive file was merged into another while the query ran; run it again."
        raise (UsageError if isinstance(error, _WRONG_QUERY) else AdloomError)(message) from None


def sql_text(text: str) -> str:
    """A string literal, for the places where SQL takes no parameter."""
    return "'" + text.replace("'", "''") + "'"


def sql_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
