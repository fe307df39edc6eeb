"""An import's scratch files, as views in DuckDB."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from adloom.offline.duck import open_duckdb, sql_text

_Result = TypeVar("_Result")

# DuckDB fills what it is allowed, but cannot spill everything: many or wide rows may need the larger limit.
_LITTLE_MEMORY, _MEMORY = "96MB", "512MB"


class ScratchViews:
    """A folder and a connection, which spills there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.database = open_duckdb(memory_limit=_MEMORY, threads=1, temp_directory=str(folder))

    def close(self) -> None:
        self.database.close()

    def frugally(self, work: Callable[[], _Result]) -> _Result:
        """Run some queries in little memory, and again in more if that is too little."""
        self.database.execute(f"SET memory_limit = '{_LITTLE_MEMORY}'; BEGIN")
        try:
            result = work()
        except duckdb.OutOfMemoryException:
            self.database.execute(f"ROLLBACK; SET memory_limit = '{_MEMORY}'")
            return work()
        self.database.execute(f"COMMIT; SET memory_limit = '{_MEMORY}'")
        return result

    def spool(self, name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        with self.view(name, schema) as add:
            for table in tables:
                add(table)

    @contextmanager
    def view(self, name: str, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
        """A file to add rows to, which DuckDB then has under this name."""
        path = self._folder / f"{name}.parquet"
        with pq.ParquetWriter(
            path,
            schema,
            compression="none",
            use_dictionary=["type"],
            write_statistics=["type", "user", "decision"],
        ) as writer:
            yield writer.write_table
        self.database.execute(f"CREATE VIEW {name} AS FROM read_parquet({sql_text(str(path))})")
