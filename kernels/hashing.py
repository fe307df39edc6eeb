"""XXH64 of Arrow strings, compiled. Stored state and trained models depend on it, so it never changes."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.arrays import null_mask
from adloom.kernels.intrinsics import load_word
from adloom.kernels.jit import compiled, inlined

_P1 = np.uint64(0x9E3779B185EBCA87)
_P2 = np.uint64(0xC2B2AE3D27D4EB4F)
_P3 = np.uint64(0x165667B19E3779F9)
_P4 = np.uint64(0x85EBCA77C2B2AE63)
_P5 = np.uint64(0x27D4EB2F165667C5)
_PLAIN = pa.string(), pa.large_string()


class StringBuffers(NamedTuple):
    """Strings as compiled code reads them: string i is `data[offsets[i]:offsets[i + 1]]`."""

    offsets: NDArray[np.int64]
    data: NDArray[np.uint8]


def as_strings(strings: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Any column that casts to text, as one plain string array."""
    if strings.type not in _PLAIN:
        strings = strings.cast(pa.string())
    if isinstance(strings, pa.ChunkedArray):
        return strings.chunk(0) if strings.num_chunks == 1 else strings.combine_chunks()
    return strings


def string_buffers(strings: pa.Array) -> StringBuffers:
    """The buffers of a plain string array. The bytes are not copied."""
    _, offsets, data = strings.buffers()
    view = np.frombuffer(data or b"", np.uint8)
    view.flags.writeable = False  # Arrow's buffers come both ways, and each way would compile separately
    if len(strings) == 0:
        return StringBuffers(np.zeros(1, np.int64), view)
    width = np.dtype(np.int64 if pa.types.is_large_string(strings.type) else np.int32)
    bounds = np.frombuffer(offsets, width, len(strings) + 1, strings.offset * width.itemsize)
    return StringBuffers(bounds.astype(np.int64), view)


def hash_strings(strings: pa.Array | pa.ChunkedArray, seed: int = 0) -> NDArray[np.uint64]:
    """XXH64 of each string's UTF-8 bytes, and 0 for a null."""
    strings = as_strings(strings)
    hashes = np.empty(len(strings), np.uint64)
    _hash_all(*string_buffers(strings), np.uint64(seed), hashes, np.empty(256, np.uint64))
    if strings.null_count:
        hashes[null_mask(strings)] = 0
    return hashes


def hash_string(text: str, seed: int = 0) -> int:
    """`hash_strings` for one string."""
    data, hashes = np.frombuffer(text.encode(), np.uint8), np.empty(2, np.uint64)
    _hash_all(np.array([0, len(data)], np.int64), data, np.uint64(seed), hashes[:1], hashes[1:])
    return int(hashes[0])


@inlined
def _rotate(word: Any, bits: Any) -> Any:
    return (word << bits) | (word >> (np.uint64(64) - bits))


@inlined
def _round(state: Any, word: Any) -> Any:
    return _rotate(state + word * _P2, np.uint64(31)) * _P1


@inlined
def _words(data: Any, size: Any, at: Any, end: Any, seed: Any) -> tuple[Any, Any]:
    """The state after a string's whole words, and up to 7 bytes that are left, above their number."""
    u, length = np.uint64, end - at
    h = seed + _P5
    if length >= 32:
        a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
        while end - at >= 32:
            a, b = _round(a, load_word(data, at)), _round(b, load_word(data, at + 8))
            c, d = _round(c, load_word(data, at + 16)), _round(d, load_word(data, at + 24))
            at += 32
        h = _rotate(a, u(1)) + _rotate(b, u(7)) + _rotate(c, u(12)) + _rotate(d, u(18))
        for lane in (a, b, c, d):
            h = (h ^ _round(u(0), lane)) * _P1 + _P4
    h += u(length)
    while end - at >= 8:
        h = _rotate(h ^ _round(u(0), load_word(data, at)), u(27)) * _P1 + _P4
        at += 8
    if at + 8 <= size:
        tail = load_word(data, at)
    else:
        tail = u(0)
        for i in range(end - at):
            tail |= u(data[at + i]) << u(8 * i)
    return h, tail << u(8) | u(end - at)


@inlined
def _finish(h: Any, rest: Any) -> Any:
    u = np.uint64
    tail, left = rest >> u(8), rest & u(7)
    longer = _rotate(h ^ (tail & u(0xFFFFFFFF)) * _P1, u(23)) * _P2 + _P3
    h = longer if left >= u(4) else h
    tail >>= (left & u(4)) * u(8)
    for i in range(3):
        longer = _rotate(h ^ (tail >> u(8 * i) & u(0xFF)) * _P5, u(11)) * _P1
        h = longer if left & u(3) > u(i) else h
    h = (h ^ h >> u(33)) * _P2
    h = (h ^ h >> u(29)) * _P3
    return h ^ h >> u(32)


@inlined
def hash_bytes(data: Any, size: Any, start: Any, stop: Any, seed: Any) -> Any:
    """XXH64 of `data[start:stop]`, for compiled callers. Nothing past `size` bytes is read."""
    h, rest = _words(data, size, start, stop, seed)
    return _finish(h, rest)


@compiled
def _hash_all(offsets: Any, data: Any, seed: Any, hashes: Any, tails: Any) -> None:
    """Whole words a string at a time, then the last few bytes of many in a loop that has no branch."""
    for first in range(0, len(hashes), len(tails)):
        states, bounds = hashes[first : first + len(tails)], offsets[first:]
        for row in range(len(states)):
            states[row], tails[row] = _words(data, len(data), bounds[row], bounds[row + 1], seed)
        for row in range(len(states)):
            states[row] = _finish(states[row], tails[row])
