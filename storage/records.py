"""JSON records in `data_dir`, which carry their format's version and never change."""

from typing import Generic, TypeVar

import msgspec

from adloom.schemas.errors import AdloomError, check_format
from adloom.storage.data_dir import Storage

Record = TypeVar("Record")


class NumberedRecords(Generic[Record]):
    """A folder of records, numbered from 1 with no gap. It holds the last one read, and those of `all`."""

    def __init__(self, storage: Storage, folder: str, type_: type[Record], format_: int) -> None:
        self._storage, self._folder, self._type, self._format = storage, folder, type_, format_
        self._read: list[Record] = []
        self._last: tuple[int, Record] | None = None
        self._count: int | None = None

    def count(self) -> int:
        """When nothing is new this costs one look at a path."""
        listed = set(self._storage.list(self._folder)) if self._count is None else set()
        count = self._count or 0
        while (path := self._path(count + 1)) in listed or self._storage.exists(path):
            count += 1
        self._count = count
        return count

    def all(self) -> list[Record]:
        """Every record, oldest first."""
        records = list(self._read)
        records += map(self.get, range(len(records) + 1, self.count() + 1))
        self._read = records
        return list(records)

    def get(self, number: int) -> Record:
        if 1 <= number <= len(records := self._read):
            return records[number - 1]
        if (last := self._last) and last[0] == number:
            return last[1]
        if not 1 <= number <= (self._count or 0) and not 1 <= number <= self.count():
            raise AdloomError(
                f"{self._path(number)} is not in data_dir; check that data_dir is the right one."
            )
        path = self._path(number)
        record = decode_record(path, self._storage.read(path), self._type, self._format)
        self._last = number, record
        return record

    def create(self, number: int, record: Record) -> bool:
        """Write the record unless its number is taken, and say whether it was written."""
        return self._storage.create(self._path(number), msgspec.json.encode(record))

    def _path(self, number: int) -> str:
        return f"{self._folder}/{number:08d}.json"


def decode_record(path: str, data: bytes, type_: type[Record], format_: int) -> Record:
    """The record in a file's bytes. Its format is checked first, since a newer one may have other fields."""
    try:
        fields = msgspec.json.decode(data, type=dict)
        check_format(path, fields.get("format"), format_)
        return msgspec.convert(fields, type_)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise AdloomError(f"{path} in data_dir is damaged ({error}); restore it from a backup.") from None
