"""Arrow IPC messages, measured before they are unpacked.

Compression, dictionaries, runs, views and nulls each let a few bytes stand for gigabytes. pyarrow allocates
whatever a message claims, so its headers are read here first.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.schemas.errors import TooLarge

MAX_ARROW_ROWS = 100_000
MAX_ARROW_BYTES = 64 << 20
STREAM_MAGIC, FILE_MAGIC = b"\xff\xff\xff\xff", b"ARROW1"
BROKEN = (pa.ArrowException, OSError, ValueError, LookupError, OverflowError, EOFError, struct.error)

# What a value counts for beside its text, and what a list or a struct does.
_VALUE_BYTES, _NESTED_BYTES = 4, 16
_OLD_COMPRESSION = b"ARROW:experimental_compression"
# Fields of the tables in Arrow's Message.fbs and File.fbs, by their numbers.
_HEADER = 2
_DATA, _IS_DELTA = 1, 2
_NODES, _BUFFERS, _COMPRESSION = 1, 2, 3
_DICTIONARY_BLOCKS, _RECORD_BLOCKS = 2, 3

Sizes = NDArray[np.float64]


def arrow_batches(data: bytes) -> list[pa.RecordBatch]:
    """The checked batches of a stream or a file. A broken one raises any of BROKEN."""
    _check_headers(data)
    if data.startswith(FILE_MAGIC):
        file = pa.ipc.open_file(data)
        batches = list(map(file.get_batch, range(file.num_record_batches)))
    else:
        batches = list(pa.ipc.open_stream(data))
    sizer = _Sizer()
    check_arrow_size(sum(map(len, batches)), 0)
    for batch in batches:
        batch.validate()
        sizer.add(batch.to_struct_array())
        batch.validate(full=True)
    return batches


def check_arrow_size(rows: int, size: float) -> None:
    if rows > MAX_ARROW_ROWS or size > MAX_ARROW_BYTES:
        limits = f"{MAX_ARROW_ROWS} rows, and {MAX_ARROW_BYTES >> 20} MB once unpacked"
        raise TooLarge(f"the Arrow batch is too large; send at most {limits}.")


class _FlatTable:
    """A FlatBuffers table, found through the pointer at `at`."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self._data = data
        self._start = at + self._number("<I", at)
        self._fields = self._start - self._number("<i", self._start)

    def place(self, field: int) -> int:
        """Where a field is, or 0 if it is absent."""
        is_listed = 4 + 2 * field < self._number("<H", self._fields)
        offset = self._number("<H", self._fields + 4 + 2 * field) if is_listed else 0
        return offset and self._start + offset

    def flag(self, field: int) -> bool:
        return bool((at := self.place(field)) and self._data[at])

    def table(self, field: int) -> "_FlatTable":
        if not (at := self.place(field)):
            raise ValueError("a header is missing")
        return _FlatTable(self._data, at)

    def structs(self, field: int, words: int) -> NDArray[np.int64]:
        """A vector of structs, each as so many 64-bit words."""
        if not (at := self.place(field)):
            return np.empty((0, words), np.int64)
        at += self._number("<I", at)
        return np.frombuffer(self._data, "<i8", words * self._number("<I", at), at + 4).reshape(-1, words)

    def _number(self, form: str, at: int) -> int:
        return int(struct.unpack_from(form, self._data, at)[0])


def _messages(data: bytes) -> Iterator[Any]:
    if not data.startswith(FILE_MAGIC):
        yield from pa.ipc.MessageReader.open_stream(data)
        return
    end = len(data) - len(FILE_MAGIC) - 4
    footer = _FlatTable(data[end - struct.unpack_from("<I", data, end)[0] : end])
    for blocks in (_DICTIONARY_BLOCKS, _RECORD_BLOCKS):
        for offset in footer.structs(blocks, 3)[:, 0].tolist():
            yield pa.ipc.read_message(pa.py_buffer(data)[offset:])


def _check_headers(data: bytes) -> None:
    """Bound the bytes and the values that reading the message would give."""
    size = values = dictionaries = 0.0
    for message in _messages(data):
        if message.type not in ("record batch", "dictionary"):
            continue
        metadata = message.metadata.to_pybytes()
        header = _FlatTable(metadata).table(_HEADER)
        batch = header.table(_DATA) if message.type == "dictionary" else header
        buffers = batch.structs(_BUFFERS, 2).tolist()
        own = sum(abs(length) for _, length in buffers)
        if batch.place(_COMPRESSION) or _OLD_COMPRESSION in metadata:  # each starts with its whole length
            own += sum(abs(struct.unpack_from("<q", message.body, at)[0]) for at, length in buffers if length)
        if message.type == "dictionary":  # adding to one copies it
            size, dictionaries = size + dictionaries * header.flag(_IS_DELTA), dictionaries + own
        size += own
        values += np.abs(batch.structs(_NODES, 2)[:, 0].astype(np.float64)).sum()
        check_arrow_size(0, max(size, values * _VALUE_BYTES))


class _Sizer:
    """A running total of the bytes of arrays once spelled out. They need not be fully validated."""

    def __init__(self) -> None:
        self._total = 0.0

    def add(self, array: pa.Array) -> Sizes:
        sizes = self._sizes(array)
        self._total += sizes.sum()
        check_arrow_size(0, self._total)
        return sizes

    def _sizes(self, array: pa.Array) -> Sizes:
        kind, types = array.type, pa.types
        if isinstance(array, pa.ExtensionArray):
            return self._sizes(array.storage)
        if types.is_dictionary(kind):  # it is validated again with every batch, so it counts each time
            entries = np.append(self.add(array.dictionary), _VALUE_BYTES)
            return np.asarray(entries.take(array.indices.cast(pa.int64()).fill_null(-1).to_numpy()))
        if types.is_run_end_encoded(kind):
            runs = np.searchsorted(array.run_ends.to_numpy(), np.arange(len(array)), "right")
            return np.asarray(self.add(array.values).take(runs))
        if types.is_struct(kind) or types.is_union(kind):
            sizes = np.full(len(array), float(_NESTED_BYTES))
            for number, field in enumerate(kind):
                child = array.field(number)
                if getattr(kind, "mode", None) != "dense":
                    sizes += self._sizes(child) + len(field.name)
                elif len(choices := self.add(child)) and len(array):  # an empty union has no buffers to read
                    chosen = array.type_codes.to_numpy() == kind.type_codes[number]
                    sizes[chosen] += choices.take(array.offsets.to_numpy()[chosen])
            return sizes
        if types.is_nested(kind):
            before = np.concatenate([[0], self._sizes(array.values).cumsum()])
            check_arrow_size(0, before[-1])
            starts, ends = _list_bounds(array)
            return np.asarray(np.abs(before.take(ends) - before.take(starts)) + _NESTED_BYTES)
        return np.abs(np.broadcast_to(_lengths(array), len(array)).astype(np.float64)) + _VALUE_BYTES


def _list_bounds(lists: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    if pa.types.is_fixed_size_list(lists.type):
        offsets = np.arange(len(lists) + 1) * lists.type.list_size
    else:
        offsets = lists.offsets.to_numpy() if len(lists) else np.zeros(1, np.int64)
    if hasattr(lists, "sizes") and len(lists):  # views, which may overlap
        return offsets, offsets + lists.sizes.to_numpy()
    return offsets[:-1], offsets[1:]


def _lengths(array: pa.Array) -> Any:
    """The bytes of each text, or 0 for other values."""
    if array.type in (pa.string_view(), pa.binary_view()) and len(array):
        return np.frombuffer(array.buffers()[1], "<i4", 4 * len(array))[::4]
    if array.type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return pc.binary_length(array).fill_null(0).to_numpy()
    return array.type.byte_width if pa.types.is_fixed_size_binary(array.type) else 0
