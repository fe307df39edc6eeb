"""What shadows predicted: Parquet under `shadows/RELEASE/`, which each worker writes for itself."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from adloom.schemas.errors import AdloomError
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList, scrubbed

if TYPE_CHECKING:
    from adloom.schemas.erasure.users import ErasedUsers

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
        self._storage, self._erasures = storage, ErasureList(storage)
        self._path, self._held = "", SCORE_SCHEMA.empty_table()

    def write(self, rows: Sequence[tuple[Any, ...]]) -> None:
        """Add rows of one release, or raise and add none."""
        folder, held = f"{FOLDER}/{rows[0][0]:08d}/", self._held
        path = self._path
        if len(held) >= _FILE_ROWS or not path.startswith(folder):
            path, held = f"{folder}{uuid.uuid4().hex}.parquet", held[:0]
        columns = zip(zip(*rows, strict=True), SCORE_SCHEMA.types, strict=True)
        new = [pa.array(column, type_, from_pandas=True) for column, type_ in columns]  # NaN becomes null
        table, erased = pa.concat_tables([held, pa.table(new, SCORE_SCHEMA)]), self._erasures.recent()
        _write(self._storage, path, table := scrubbed(FOLDER, table, erased).combine_chunks())
        self._path, self._held = path, table
        with suppress(OSError):  # the rows are stored, and the next write looks again
            if self._erasures.read() is not erased:
                scrub_scores(self._storage, path, self._erasures)


def scrub_scores(storage: Storage, path: str, erasures: ErasureList) -> bool:
    """Replace the request ids that hold an erased user's, as in results. Says whether there were any."""

    def rewrite(erased: "ErasedUsers") -> bool:
        if (table := scrubbed(FOLDER, before := read_scores(storage, path), erased)) is not before:
            _write(storage, path, table)
        return table is not before

    return erasures.scrub(rewrite)


def _write(storage: Storage, path: str, table: pa.Table) -> None:
    pq.write_table(table, sink := pa.BufferOutputStream(), compression="zstd", write_page_checksum=True)
    storage.write(path, sink.getvalue())


def read_scores(storage: Storage, path: str) -> pa.Table:
    data = storage.read(path)
    try:
        return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()
    except (pa.ArrowInvalid, OSError) as error:
        raise AdloomError(f"{path} in data_dir is damaged ({error}); delete it.") from None
