"""An import's scratch files, as views in DuckDB."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from adloom.offline.duck import open_duckdb, sql_text

# DuckDB fills what it is allowed. It needs room for some thousands of rows, so wide ones get more.
_MEMORY, _WIDE_MEMORY = "128MB", "512MB"
_NARROW_ROW_BYTES = 256


class ScratchViews:
    """A folder and a connection, which spills there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = open_duckdb(memory_limit=_MEMORY, threads=1, temp_directory=str(folder))

    def close(self) -> None:
        self.database.close()

    def spool(self, name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        with self.view(name, schema) as add:
            for table in tables:
                add(table)

    @contextmanager
    def view(self, name: str, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
        """A file to add rows to, which DuckDB then has under this name."""
        path = self.folder / f"{name}.parquet"
        with pq.ParquetWriter(
            path, schema, compression="none", use_dictionary=["type"], write_statistics=False
        ) as writer:

            def add(table: pa.Table) -> None:
                writer.write_table(table)
                if table.nbytes > _NARROW_ROW_BYTES * max(len(table), 1):
                    self.database.execute(f"SET memory_limit = '{_WIDE_MEMORY}'")

            yield add
        self.database.execute(f"CREATE VIEW {name} AS FROM read_parquet({sql_text(str(path))})")
