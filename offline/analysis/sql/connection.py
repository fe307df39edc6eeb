"""Opening DuckDB on a project."""

import tempfile
import weakref
from pathlib import Path

import duckdb

from adloom.offline.analysis.sql.archive_files import ArchiveFiles, Unarchived
from adloom.offline.analysis.sql.views import create_views
from adloom.offline.duck import open_duckdb
from adloom.schemas.settings import Settings, load_settings


def connect(project: Settings | str | Path = ".", live: bool = False) -> duckdb.DuckDBPyConnection:
    """A DuckDB connection with views of the project's archive, as it stands when each query starts.

    `live` adds what the log and the output topics hold that is not archived yet, and needs the broker.
    """
    settings = project if isinstance(project, Settings) else load_settings(project)
    scratch = tempfile.TemporaryDirectory(prefix="adloom-sql-")
    files = ArchiveFiles(settings, Path(scratch.name), _tail(settings) if live else None)
    weakref.finalize(files, scratch.cleanup)
    connection = open_duckdb(temp_directory=str(Path(scratch.name, "spill")))
    connection.register_filesystem(files)
    with files.schemas_only():
        create_views(connection, settings)
    return connection


def _tail(settings: Settings) -> Unarchived:
    # Reading Kafka takes a second or two of imports, which a query of the archive alone should not pay.
    from adloom.offline.analysis.sql.tail import Tail

    return Tail(settings).rows
