"""Checksums over every byte of a Parquet file, whose own cover only pages and are ignored by DuckDB.

They stand between the last page and the footer, where no Parquet reader looks: a CRC-32 for each block of the
pages, one for the footer, then their count and a mark. So a query checks just the blocks that it reads.
The footer's also covers an archive file's dataset and offsets, so that no file can stand in for another.
"""

import io
import struct
import threading
import zlib

import pyarrow as pa
import pyarrow.parquet as pq

from adloom.schemas.errors import AdloomError
from adloom.storage.archive.files import ROOT

_BLOCK = 1 << 16
_MARK = b"adloom.crc32"
_END = 8  # Parquet ends with its footer's length and a magic number
_CRC = struct.Struct("<I")


def damaged(path: str, why: object) -> AdloomError:
    """The error for a stored Parquet file. Only one of the archive can be written again."""
    refill = ", or delete it, and intake writes it again if Kafka still has its offsets"
    cure = "restore it from a backup" + (refill if path.startswith(f"{ROOT}/") else "")
    return AdloomError(f"{path} in data_dir is damaged ({str(why).strip()}); {cure}.")


def with_checksums(parquet: pa.Buffer, path: str) -> list[bytes | memoryview]:
    """The parts of the file to store."""
    data = memoryview(parquet)
    footer_at = len(data) - _END - _CRC.unpack_from(data, len(data) - _END)[0]
    pages, footer = data[:footer_at], data[footer_at:]
    sums = [*_crcs(pages), zlib.crc32(footer, _seed(path))]
    return [pages, struct.pack(f"<{len(sums) + 1}I", *sums, len(sums)), _MARK, footer]


class CheckedFile(io.RawIOBase):
    """A file whose bytes are checked as they are read. One from before these checksums has none.

    Each thread has its own position, since DuckDB's threads share a file and each seeks before it reads.
    """

    def __init__(self, file: pa.NativeFile, path: str) -> None:
        self._file, self._path, self._size = file, path, int(file.size())
        self._positions: dict[int, int] = {}
        self._sums: list[int] = []
        self._pages_end = 0
        try:
            footer_at = self._size - _END - _CRC.unpack(self._before(self._size - 4, 4))[0]
            if footer_at > len(_MARK) and self._before(footer_at, len(_MARK)) == _MARK:
                (count,) = _CRC.unpack(self._before(footer_at - len(_MARK), 4))
                sums = self._before(footer_at - 4 - len(_MARK), 4 * count)
                *self._sums, of_footer = struct.unpack(f"<{count}I", sums)
                self._pages_end = footer_at - 4 - len(_MARK) - len(sums)
                if zlib.crc32(self._before(self._size, self._size - footer_at), _seed(path)) != of_footer:
                    raise ValueError("its footer fails its checksum, or it is a copy of another file")
        except ValueError as error:
            raise damaged(path, error) from None

    @property
    def has_checksums(self) -> bool:
        return self._pages_end > 0

    def size(self) -> int:
        return self._size

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._positions.get(threading.get_ident(), 0)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._positions[threading.get_ident()] = offset + (0, self.tell(), self._size)[whence]
        return self.tell()

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(size if size >= 0 else self._size, self.tell())
        self.seek(len(data), io.SEEK_CUR)
        return data

    def read_at(self, size: int, start: int) -> bytes:
        end = min(start + size, self._size)
        if start >= self._pages_end:
            return bytes(self._file.read_at(max(end - start, 0), min(start, end)))
        first, checked_end = start - start % _BLOCK, min(end + -end % _BLOCK, self._pages_end)
        data: bytes = self._file.read_at(max(end, checked_end) - first, first)
        found = _crcs(memoryview(data)[: checked_end - first])
        if found != self._sums[first // _BLOCK :][: len(found)]:
            raise damaged(self._path, f"bytes {first} to {checked_end} fail their checksum")
        return data[start - first : end - first]

    def check_all(self) -> None:
        """Without checksums of its own, the file is decoded, which checks those of its pages."""
        if self.has_checksums:
            for start in range(0, self._pages_end, 64 * _BLOCK):
                self.read_at(64 * _BLOCK, start)
            return
        try:
            parquet = pq.ParquetFile(self._file, page_checksum_verification=True)
            for group in range(parquet.num_row_groups):
                parquet.read_row_group(group)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:  # a bad page is an OSError
            raise damaged(self._path, error) from None

    def close(self) -> None:
        self._file.close()
        super().close()

    def _before(self, end: int, size: int) -> bytes:
        if size > end:
            raise ValueError("it does not end as a Parquet file does")
        return bytes(self._file.read_at(size, end - size))


def _seed(path: str) -> int:
    parts = path.split("/")
    return zlib.crc32(f"{parts[1]}/{parts[-1]}".encode()) if parts[0] == ROOT else 0


def _crcs(data: memoryview) -> list[int]:
    return [zlib.crc32(data[start : start + _BLOCK]) for start in range(0, len(data), _BLOCK)]
