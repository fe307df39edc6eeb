"""JSON records in `data_dir`, which carry their format's version and never change."""

from typing import Generic, TypeVar

import msgspec

from adloom.schemas.errors import AdloomError, check_format
from adloom.storage.data_dir import Storage

Record = TypeVar("Record")


class NumberedRecords(Generic[Record]):
    """A folder of records, numbered from 1 with no gap. Each is read once."""

    def __init__(self, storage: Storage, folder: str, type_: type[Record], format_: int) -> None:
        self._storage, self._folder, self._type, self._format = storage, folder, type_, format_
        self._read: list[Record] = []

    def all(self) -> list[Record]:
        """Every record, oldest first. When nothing is new this costs one look at a path."""
        records = list(self._read)
        while self._storage.exists(path := self._path(len(records) + 1)):
            records.append(decode_record(path, self._storage.read(path), self._type, self._format))
        self._read = records
        return list(records)

    def get(self, number: int) -> Record:
        if number > len(records := self._read):
            records = self.all()
        if not 1 <= number <= len(records):
            raise AdloomError(
                f"{self._path(number)} is not in data_dir; check that data_dir is the right one."
            )
        return records[number - 1]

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
