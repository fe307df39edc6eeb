"""Arrow columns that are written in place and read by slot, in time that does not grow with their length."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.arrays import Mask, list_array, null_mask, number_array, string_array
from adloom.kernels.hashing import string_buffers
from adloom.operators.tables.keys import KeyTable
from adloom.operators.tables.memory import growable
from adloom.operators.tables.memory import grown as grown
from adloom.operators.tables.sorted_runs import key_of
from adloom.operators.tables.word_kernels import take_integers, take_numbers
from adloom.schemas.attributes import parse_type
from adloom.schemas.rows import LIST_BITS, LIST_LENGTH, NULL, WordColumn, Words, WordType, float_words
from adloom.schemas.targeting import Clause

Arrays = dict[str, np.ndarray]

_CACHE_LINE = 64
_FEW_VALUES = 16  # for which NumPy compares a long column with each, and sorts nothing
_SEPARATOR = b"\xff"  # never part of UTF-8
_WORD_TYPES: dict[str, WordType] = {"b": "bool", "i": "int", "f": "float"}


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return np.ndarray(shape, dtype, raw, start)


def _holding(array: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The array, widened if its integers are too narrow for `values`."""
    if array.dtype.kind != "i" or array.itemsize == 8 or not len(values):
        return array
    needed = np.min_scalar_type(min(int(values.min()), -1 - int(values.max())))
    return growable(array, needed) if needed.itemsize > array.itemsize else array


def nested(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def unnested(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {name[len(prefix) + 1 :]: arrays[name] for name in arrays if name.startswith(f"{prefix}/")}


class Acquired(NamedTuple):
    """The codes of a column of texts."""

    codes: np.ndarray
    new: np.ndarray  # for each text that was not held before, the first row that has it


class Dictionary:
    """A reference-counted dictionary encoding: a small, reusable code for each distinct text. Null is 0."""

    def __init__(self) -> None:
        self.keys = KeyTable()  # in which a text's slot is its code less one
        self._users = np.zeros(1, np.int64)

    @property
    def size(self) -> int:
        """Every code is below this."""
        return self.keys.capacity + 1

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self._users.nbytes

    def lookup(self, texts: pa.Array) -> np.ndarray:
        """Each text's code; 0 if it is not held."""
        return self.keys.lookup(texts) + 1

    def take(self, codes: np.ndarray) -> pa.Array:
        return self.keys.take(codes - 1)

    def acquire(self, texts: pa.Array) -> Acquired:
        # The key table makes room for all that it is given, so it gets each text once.
        encoded = texts.dictionary_encode(null_encoding="encode")
        distinct, rows = self.keys.insert(encoded.dictionary) + 1, encoded.indices.to_numpy()
        self._users = grown(self._users, self.size)
        first = np.empty(len(distinct), np.int64)
        first[rows[::-1]] = np.arange(len(rows))[::-1]
        new = first[(self._users[distinct] == 0) & (distinct > 0)]
        self._users[distinct] += np.bincount(rows, minlength=len(distinct))
        return Acquired(distinct[rows], new)

    def release(self, codes: np.ndarray) -> np.ndarray:
        """Let go of one use of each code, and return those that are now free."""
        if not len(codes := codes[codes > 0]):
            return codes
        np.subtract.at(self._users, codes, 1)
        if len(unused := np.unique(codes[self._users[codes] == 0])):
            self.keys.remove(self.take(unused))
        return unused

    def snapshot(self) -> Arrays:
        return {"users": self._users[: self.size].copy(), **nested("keys", self.keys.snapshot())}

    def restore(self, arrays: Arrays) -> None:
        self.keys, self._users = KeyTable.restore(unnested("keys", arrays)), growable(arrays["users"])


class Column(Protocol):
    """A mutable column. Row 0 is always null, so a caller that shifts its slots by one reads null for -1."""

    @property
    def nbytes(self) -> int: ...

    def write(self, rows: np.ndarray, values: pa.Array, length: int) -> None:
        """Set distinct rows, all below `length`."""

    def take(self, rows: np.ndarray) -> pa.Array: ...

    def words(self, rows: np.ndarray, seed: int) -> WordColumn: ...

    def meeting(self, test: Clause, rows: np.ndarray | slice) -> Mask:
        """Whether each row meets a leaf of a filter."""

    def snapshot(self) -> Arrays: ...

    def restore(self, arrays: Arrays) -> None: ...


def column_for(field: pa.Field) -> Column:
    if pa.types.is_string(field.type):
        return Texts()
    if not pa.types.is_list(field.type):
        return Numbers(field.type)
    size = parse_type(field.metadata[b"type"].decode()).size
    return Vectors(size) if size else TextLists()


class Numbers:
    """A numeric column. It takes no memory until it holds a value, since many fields go unused."""

    def __init__(self, kind: pa.DataType, shape: tuple[int, ...] = ()) -> None:
        self._type = kind
        self._dtype = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
        self._values = np.zeros((1, *shape), np.int8 if self._dtype.kind == "i" else self._dtype)
        self._valid = np.zeros(1, np.bool_)

    @property
    def nbytes(self) -> int:
        return self._values.nbytes + self._valid.nbytes

    def write(self, rows: np.ndarray, values: pa.Array, length: int) -> None:
        valid = ~null_mask(values)
        if len(self._valid) == 1 and not valid.any():
            return
        given = self._to_numpy(values.drop_null() if values.null_count else values)
        self._values, self._valid = grown(_holding(self._values, given), length), grown(self._valid, length)
        self._values[rows[valid]], self._valid[rows] = given, valid

    def take(self, rows: np.ndarray) -> pa.Array:
        if len(self._valid) == 1:
            rows = np.zeros_like(rows)
        return self._to_arrow(self._values[rows], self._valid[rows])

    def words(self, rows: np.ndarray, seed: int) -> WordColumn:
        values, type_, words = self._values, _WORD_TYPES[self._dtype.kind], np.empty(len(rows), np.int64)
        take_numbers(values.view(np.uint8), values.itemsize, type_ == "float", self._valid, rows, words)
        return WordColumn(type_, words)

    def meeting(self, test: Clause, rows: np.ndarray | slice) -> Mask:
        if len(self._valid) == 1:
            return np.zeros(len(rows) if isinstance(rows, np.ndarray) else rows.stop - rows.start, np.bool_)
        values, met = self._values[rows], self._valid[rows].copy()
        if "in" in test:
            return met & np.isin(values, np.array(test["in"], self._dtype))
        # Whole bounds for integers, since a float cannot hold every one.
        (low, high), is_whole = test["range"], self._dtype.kind == "i"
        if low is not None:
            met &= values >= (math.ceil(low) if is_whole else low)
        if high is not None:
            met &= values <= (math.floor(high) if is_whole else high)
        return met

    def snapshot(self) -> Arrays:
        return {"values": self._values.copy(), "valid": self._valid.copy()}

    def restore(self, arrays: Arrays) -> None:
        self._values, self._valid = growable(arrays["values"]), growable(arrays["valid"])

    def _to_numpy(self, values: pa.Array) -> Any:
        return values.to_numpy(zero_copy_only=False)

    def _to_arrow(self, values: np.ndarray, valid: np.ndarray) -> pa.Array:
        return number_array(self._type, values.astype(self._dtype, copy=False), valid)


class Vectors(Numbers):
    """A column of float vectors of one size."""

    def __init__(self, size: int) -> None:
        super().__init__(pa.float32(), (size,))
        self._size = size

    def _to_numpy(self, values: pa.Array) -> Any:
        return values.flatten().to_numpy(zero_copy_only=False).reshape(-1, self._size)

    def _to_arrow(self, values: np.ndarray, valid: np.ndarray) -> pa.Array:
        return list_array(np.append(0, valid.cumsum() * self._size), pa.array(values[valid].ravel()), valid)

    def words(self, rows: np.ndarray, seed: int) -> WordColumn:
        # A column that never held a value has only its null row.
        values, valid = self._values.take(rows, 0, mode="clip"), self._valid.take(rows, mode="clip")
        lists = np.arange(len(values)) * self._size << LIST_BITS | self._size
        return WordColumn("float", np.where(valid, lists, NULL), float_words(values.ravel()))


class Texts:
    """A dictionary-encoded column of strings."""

    def __init__(self) -> None:
        self.dictionary = Dictionary()
        self.codes = np.zeros(1, np.int8)

    @property
    def nbytes(self) -> int:
        return self.dictionary.nbytes + self.codes.nbytes

    def write(self, rows: np.ndarray, values: pa.Array, length: int) -> None:
        if values.null_count == len(values) and not len(self.dictionary.keys):  # many fields go unused
            self.codes = grown(self.codes, length)
            return
        # New texts come in before old ones go, so that a code never changes meaning within one write.
        new = self.dictionary.acquire(values).codes
        self.codes = grown(_holding(self.codes, new), length)
        self.dictionary.release(self.codes[rows])
        self.codes[rows] = new

    def take(self, rows: np.ndarray) -> pa.Array:
        return self.dictionary.take(self.codes[rows])

    def words(self, rows: np.ndarray, seed: int) -> WordColumn:
        return WordColumn("string", self.dictionary.keys.hashes(self.codes_at(rows, -1), seed))

    def meeting(self, test: Clause, rows: np.ndarray | slice) -> Mask:
        codes, wanted = self.codes[rows], self.dictionary.keys.lookup_hashes(_hashes(test["in"])) + 1
        wanted = wanted[wanted > 0].astype(codes.dtype)
        return np.isin(codes, wanted, kind="sort" if len(wanted) <= _FEW_VALUES else "table")

    def snapshot(self) -> Arrays:
        return {"codes": self.codes.copy(), **self.dictionary.snapshot()}

    def restore(self, arrays: Arrays) -> None:
        self.codes = growable(arrays["codes"])
        self.dictionary.restore(arrays)

    def codes_or_null(self, rows: np.ndarray) -> np.ndarray:
        """The codes of rows that may never have been written."""
        codes: np.ndarray = self.codes[np.where(rows < len(self.codes), rows, 0)]
        return codes

    def codes_at(self, rows: np.ndarray, offset: int = 0) -> Words:
        codes = np.empty(len(rows), np.int64)
        take_integers(self.codes.view(np.uint8), self.codes.itemsize, rows, offset, codes)
        return codes


class TextLists(Texts):
    """A column of lists of strings. A list is held as one text, with a separator before each item."""

    def write(self, rows: np.ndarray, values: pa.Array, length: int) -> None:
        items, nothing = values.values.fill_null("").view(pa.binary()), pa.scalar(b"")
        marked = pc.binary_join_element_wise(nothing, items, pa.scalar(_SEPARATOR))
        offsets = pa.array(values.offsets.to_numpy())
        lists = pa.ListArray.from_arrays(offsets, marked, mask=values.is_null())
        super().write(rows, pc.binary_join(lists, nothing).view(pa.string()), length)

    def take(self, rows: np.ndarray) -> pa.Array:
        joined = super().take(rows)
        bounds, text = string_buffers(joined)
        marks = text == _SEPARATOR[0]
        (starts,) = marks.nonzero()
        items = string_array(np.append(starts, len(text)) - np.arange(len(starts) + 1), text[~marks])
        return list_array(starts.searchsorted(bounds), items, ~null_mask(joined))

    def words(self, rows: np.ndarray, seed: int) -> WordColumn:
        return self.dictionary.keys.split_hashes(self.codes_at(rows, -1), _SEPARATOR[0], seed)

    def meeting(self, test: Clause, rows: np.ndarray | slice) -> Mask:
        codes, wanted = self.codes[rows].astype(np.int64), _hashes(test["in"])
        if self.dictionary.size < len(codes):
            return self._holding(wanted, np.arange(self.dictionary.size))[codes]
        return self._holding(wanted, codes)

    def _holding(self, wanted: Words, codes: Words) -> Mask:
        _, lists, items = self.dictionary.keys.split_hashes(codes - 1, _SEPARATOR[0])
        assert items is not None
        lists, found = np.where(lists == NULL, 0, lists), np.append(0, np.isin(items, wanted).cumsum())
        holding: Mask = found[(lists >> LIST_BITS) + (lists & LIST_LENGTH)] > found[lists >> LIST_BITS]
        return holding


def _hashes(texts: list[str]) -> Words:
    return np.array(list(map(key_of, texts)), np.int64)
