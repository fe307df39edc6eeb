"""Sorting more rows than fit in memory."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from adloom.offline.duck import open_duckdb, sql_name, sql_text

BATCH_ROWS = 32_768
_IN_MEMORY_BYTES = 64 << 20


def sorted_tables(tables: Iterable[pa.Table], key: str) -> Iterator[pa.Table]:
    """The rows of tables that share a schema, in batches, by one column. Many rows go through the disk."""
    held, size, rest = [], 0, iter(tables)
    for table in rest:
        held.append(table)
        if (size := size + table.nbytes) > _IN_MEMORY_BYTES:
            yield from _sorted_on_disk(chain(held, rest), table.schema, key)
            return
    if held:
        table = pa.concat_tables(held).sort_by(key)
        yield from (table.slice(start, BATCH_ROWS) for start in range(0, len(table), BATCH_ROWS))


def _sorted_on_disk(tables: Iterable[pa.Table], schema: pa.Schema, key: str) -> Iterator[pa.Table]:
    with TemporaryDirectory(prefix="adloom-") as folder:
        spool = str(Path(folder, "rows.parquet"))
        with pq.ParquetWriter(spool, schema) as writer:
            for table in tables:
                writer.write_table(table)
        with open_duckdb(temp_directory=folder, memory_limit="1GB") as duck:
            found = duck.sql(f"FROM read_parquet({sql_text(spool)}) ORDER BY {sql_name(key)}")
            for batch in found.to_arrow_reader(BATCH_ROWS):
                yield pa.Table.from_batches([batch]).cast(schema)
