"""An import's scratch files, as views in DuckDB."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from adloom.offline.duck import open_duckdb, sql_text

# DuckDB fills what it is allowed. Briefs need little, and so do whole rows unless they are many or wide.
_MEMORY, _MORE_MEMORY = "64MB", "512MB"
_MANY_BYTES, _WIDE_ROW_BYTES = 96 << 20, 256


class ScratchViews:
    """A folder and a connection, which spills there."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._whole_bytes = folder, 0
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
        path = self._folder / f"{name}.parquet"
        with pq.ParquetWriter(
            path,
            schema,
            compression="none",
            use_dictionary=["type"],
            write_statistics=["type", "user", "decision"],
        ) as writer:

            def add(table: pa.Table) -> None:
                writer.write_table(table)
                self._whole_bytes += 0 if name == "briefs" else table.nbytes
                if self._whole_bytes > _MANY_BYTES or table.nbytes > _WIDE_ROW_BYTES * max(len(table), 1):
                    self.database.execute(f"SET memory_limit = '{_MORE_MEMORY}'")

            yield add
        self.database.execute(f"CREATE VIEW {name} AS FROM read_parquet({sql_text(str(path))})")
