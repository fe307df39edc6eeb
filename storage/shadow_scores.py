"""What shadows predicted: Parquet under `shadows/RELEASE/`, which each worker writes for itself."""

import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from adloom.schemas.errors import AdloomError
from adloom.storage.data_dir import Storage

FOLDER = "shadows"
SCORE_SCHEMA = pa.schema(
    {
        "release": pa.int64(),
        "model_version": pa.string(),
        "request_id": pa.string(),
        "timestamp": pa.int64(),
        "ad_id": pa.string(),
        "p_click": pa.float32(),
        "p_conversion": pa.float32(),
    }
)
_FILE_ROWS = 16_384


class ScoreWriter:
    """It replaces its newest file until that is full, so that a trickle of rows makes few files."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._path, self._held = "", SCORE_SCHEMA.empty_table()

    def write(self, rows: Sequence[tuple[Any, ...]]) -> None:
        """Add rows of one release, or raise and add none."""
        folder, held = f"{FOLDER}/{rows[0][0]:08d}/", self._held
        path = self._path
        if len(held) >= _FILE_ROWS or not path.startswith(folder):
            path, held = f"{folder}{uuid.uuid4().hex}.parquet", held[:0]
        columns = zip(zip(*rows, strict=True), SCORE_SCHEMA.types, strict=True)
        new = [pa.array(column, type_, from_pandas=True) for column, type_ in columns]  # NaN becomes null
        table, sink = (
            pa.concat_tables([held, pa.table(new, SCORE_SCHEMA)]).combine_chunks(),
            pa.BufferOutputStream(),
        )
        pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
        self._storage.write(path, sink.getvalue())
        self._path, self._held = path, table


def read_scores(storage: Storage, path: str) -> pa.Table:
    data = storage.read(path)
    try:
        return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()
    except (pa.ArrowInvalid, OSError) as error:
        raise AdloomError(f"{path} in data_dir is damaged ({error}); delete it.") from None
