"""A digest's key: the offsets of the log that it stands for, of which only the last holds a record."""

import struct

_SPAN = struct.Struct(">qq")


def span_key(start: int, end: int) -> bytes:
    return _SPAN.pack(start, end)


def span_of(key: bytes | None) -> tuple[int, int]:
    """It is empty for a key that intake did not write."""
    return _SPAN.unpack(key) if key and len(key) == _SPAN.size else (0, 0)
