"""Opening DuckDB on a project."""

import logging
import tempfile
import weakref
from pathlib import Path

import duckdb

from adloom.offline.analysis.sql.archive_files import ArchiveFiles, Unarchived
from adloom.offline.analysis.sql.views import create_views
from adloom.offline.duck import open_duckdb
from adloom.schemas.settings import Settings, load_settings
from adloom.storage.archive.archive import LOG_DATASETS
from adloom.storage.archive.gaps import given_up
from adloom.storage.data_dir import Storage

log = logging.getLogger(__name__)


def connect(project: Settings | str | Path = ".", live: bool = False) -> duckdb.DuckDBPyConnection:
    """A DuckDB connection with views of the project's archive, as it stands when each query starts.

    `live` adds what the log and the output topics hold that is not archived yet, and needs the broker.
    """
    settings = project if isinstance(project, Settings) else load_settings(project)
    if lost := [gap for gap in given_up(Storage(settings)) if gap.dataset in LOG_DATASETS]:
        datasets = " and ".join(sorted({gap.dataset for gap in lost}))
        log.warning(
            "Some %s were given up, so bills may be wrong; `adloom archive verify` lists them.", datasets
        )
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
