"""How large an Avro message is once spelled out. A few bytes can claim billions of nulls."""

from collections.abc import Mapping
from typing import Any

from adloom.schemas.errors import TooLarge

MAX_AVRO_BYTES = 2 << 20
MAX_AVRO_DEPTH = 100

_VALUE_BYTES = 4  # what any value counts for, beside its text
_MAX_DECIMAL_BYTES = 64  # a longer one takes time by the square of its length
_WIDTHS = {"null": 0, "boolean": 1, "float": 4, "double": 8}


class AvroSizer:
    """A walk over one message that builds nothing. Bytes that are not of the schema raise LookupError."""

    def __init__(self, named: Mapping[str, Any], data: bytes) -> None:
        self._named, self._data = named, data
        self._at = self._size = 0

    def check(self, schema: Any, depth: int = 0) -> None:
        self._size += _VALUE_BYTES
        if self._size > MAX_AVRO_BYTES or depth > MAX_AVRO_DEPTH:
            raise _too_large()
        while type(schema) is list:
            schema = schema[self._count()]
        if type(schema) is str:
            schema = self._named.get(schema, schema)
        kind = schema if type(schema) is str else schema["type"]
        if kind in _WIDTHS:
            self._at += _WIDTHS[kind]
        elif kind in ("int", "long"):
            self._long()
        elif kind in ("string", "bytes", "fixed"):
            length = self._skip(schema["size"] if kind == "fixed" else self._count())
            if length > _MAX_DECIMAL_BYTES and schema is not kind and schema.get("logicalType") == "decimal":
                raise _too_large()
        elif kind == "enum":
            self._size += len(schema["symbols"][self._count()])
        elif kind in ("array", "map"):
            self._blocks(schema["items" if kind == "array" else "values"], kind == "map", depth + 1)
        else:
            for field in schema["fields"]:
                self._size += len(field["name"])
                self.check(field["type"], depth + 1)

    def _blocks(self, item: Any, has_keys: bool, depth: int) -> None:
        while count := self._long():
            if count < 0:  # the block's bytes follow
                self._long()
            if self._size + abs(count) * _VALUE_BYTES > MAX_AVRO_BYTES:
                raise _too_large()
            for _ in range(abs(count)):
                if has_keys:
                    self._skip(self._count())
                self.check(item, depth)

    def _skip(self, length: int) -> int:
        self._at, self._size = self._at + length, self._size + length
        if self._at > len(self._data):
            raise IndexError("a value runs past the end")
        return length

    def _count(self) -> int:
        if (count := self._long()) < 0:
            raise IndexError("a length is negative")
        return count

    def _long(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._data[self._at]
            self._at, number = self._at + 1, number | (byte & 0x7F) << shift
            if byte < 0x80:
                return (number >> 1) ^ -(number & 1)
        raise IndexError("a number has no end")


def _too_large() -> TooLarge:
    return TooLarge(
        f"the Avro record is too large; send at most {MAX_AVRO_BYTES >> 20} MiB once unpacked, "
        f"{MAX_AVRO_DEPTH} levels, and decimals of {_MAX_DECIMAL_BYTES} bytes."
    )
