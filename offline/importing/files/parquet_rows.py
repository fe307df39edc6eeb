"""Parquet, with its cells as text so that one set of rules reads every format."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import duckdb
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from adloom.offline.importing.files.rows import BATCH_ROWS, CellBatch
from adloom.offline.importing.files.sources import SourceFile
from adloom.schemas.errors import AdloomError

MAGIC = b"PAR1"


class ParquetRows:
    """A reader of one Parquet file."""

    unit = "row"
    separator: str | None = None
    open_ended = False

    def __init__(self, file: SourceFile, connection: duckdb.DuckDBPyConnection) -> None:
        self._file, self._connection = file, connection
        self.skipped: dict[int, str] = {}
        with self._open() as parquet:
            self.columns: list[str] = parquet.schema_arrow.names

    def batches(self, wanted: Sequence[str]) -> Iterator[CellBatch]:
        first = 1
        with self._open() as parquet:
            for batch in parquet.iter_batches(BATCH_ROWS, columns=list(wanted), use_threads=False):
                lines = pa.array(np.arange(first, first + len(batch)))
                cells = [self._as_text(batch[name]) for name in wanted]
                yield CellBatch(lines, cells, pa.nulls(len(batch), pa.string()), partial(_row_text, batch))
                first += len(batch)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self._file.open() as stream:
            if not stream.seekable():
                raise AdloomError(
                    f"{self._file.name} is Parquet inside another compression; unpack it first."
                )
            yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)

    def _as_text(self, column: pa.Array) -> pa.Array:
        if pa.types.is_integer(column.type) or pa.types.is_string(column.type):
            return column.cast(pa.string())
        if pa.types.is_float16(column.type):
            column = column.cast(pa.float32())
        expression = "cell"
        if pa.types.is_nested(column.type):
            expression = "to_json(cell)"
        elif pa.types.is_floating(column.type):
            # pandas writes a missing value of any kind as NaN.
            expression = "CASE WHEN NOT isnan(cell) THEN cell END"
        self._connection.register("cells", pa.table({"cell": column}))
        text = self._connection.sql(f"SELECT ({expression})::VARCHAR FROM cells").to_arrow_table()
        return text.column(0).combine_chunks()


def _row_text(batch: pa.RecordBatch, index: int) -> str:
    return msgspec.json.encode(batch.slice(index, 1).to_pylist()[0], enc_hook=str).decode()
