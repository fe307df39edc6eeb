"""Spans of checked JSON as Arrow columns."""

from typing import Any

import numpy as np
import pyarrow as pa

from adloom.kernels.arrays import Mask, list_array, string_array
from adloom.kernels.intrinsics import load_word, store_word
from adloom.kernels.jit import compiled, inlined, outlined
from adloom.schemas.codecs.plain.tokens import (
    BACKSLASH,
    COMMA,
    ESCAPED,
    FAILED,
    HIGH_SURROGATES,
    LENGTH_SHIFT,
    MAX_LENGTH,
    START_SHIFT,
    TEXT,
    UNESCAPED,
    UNICODE,
    UNREADABLE,
    VERBATIM,
    WORD,
    Bytes,
    Spans,
    after,
    bounds_of,
    code_unit,
    fetch_ahead,
    number_end,
    scalar_end,
    skip_space,
    span_of,
)

_CLOSE_LIST = ord("]")
# Added to a text's span, this takes in its quotes.
_WITH_QUOTES = (2 << LENGTH_SHIFT) - (1 << START_SHIFT)


def lengths_of(spans: Spans) -> Spans:
    return spans >> LENGTH_SHIFT & MAX_LENGTH


def keep_fitting(spans: Spans, forms: int, least: int, most: int, taken: Mask) -> None:
    """Clear each value that has none of these forms or lengths, and its message's mark."""
    _keep_fitting(spans, forms, least, most, taken)


def unquote(data: Bytes, spans: Spans, forms: int) -> None:
    """Turn each text that holds just a number, of one of these forms, into that number."""
    _unquote(data, spans, forms)


def read_texts(data: Bytes, spans: Spans) -> pa.Array:
    """What each text says, and how any other value is spelled."""
    ends, packed = np.zeros(len(spans) + 1, np.int32), np.empty(_total_length(spans) + WORD, np.uint8)
    _gather(data, spans, ends, packed)
    return string_array(ends, packed, pa.py_buffer(np.packbits(spans != 0, bitorder="little")))


def read_json(data: Bytes, spans: Spans) -> pa.Array:
    """How each value is spelled."""
    return read_texts(data, np.where(spans & TEXT, spans + _WITH_QUOTES & ~TEXT | VERBATIM, spans))


def read_lists(data: Bytes, spans: Spans, forms: int) -> tuple[pa.Array, Mask]:
    """Lists of texts, and which of them have only items of these forms."""
    ends = np.zeros(len(spans) + 1, np.int64)
    items, fits = np.empty(_total_length(spans) // 2, np.int64), np.ones(len(spans), np.bool_)
    _split(data, spans, forms, ends, items, fits)
    return list_array(ends, read_texts(data, items[: ends[-1]]), spans != 0), fits


@compiled
def _keep_fitting(spans: Any, forms: int, least: int, most: int, taken: Any) -> None:
    for row in range(len(spans)):
        fits = (spans[row] & forms != 0) & (least <= spans[row] >> LENGTH_SHIFT & MAX_LENGTH <= most)
        taken[row] &= fits | (spans[row] == 0)
        spans[row] = spans[row] if fits else 0


@compiled
def _unquote(data: Any, spans: Any, forms: int) -> None:
    for row in range(len(spans)):
        if spans[row] & VERBATIM:
            start, end = bounds_of(spans[row])
            form, at = number_end(data, start)
            spans[row] = span_of(form, start, end) if at == end and form & forms else UNREADABLE


@compiled
def _total_length(spans: Any) -> int:
    total = 0
    for row in range(len(spans)):
        total += spans[row] >> LENGTH_SHIFT & MAX_LENGTH
    return total


@compiled
def _gather(data: Any, spans: Any, ends: Any, packed: Any) -> None:
    at = 0
    for row in range(len(spans)):
        fetch_ahead(data, spans, row)
        start, end = bounds_of(spans[row])
        if spans[row] & ESCAPED:
            at = _unescape(data, start, end, packed, at)
        else:
            for step in range(0, end - start, WORD):
                store_word(packed, at + step, load_word(data, start + step))
            at += end - start
        ends[row + 1] = at


@outlined
def _unescape(data: Any, start: int, end: int, packed: Any, at: int) -> int:
    while start < end:
        if data[start] != BACKSLASH:
            packed[at], at, start = data[start], at + 1, start + 1
        elif data[start + 1] != UNICODE:
            packed[at], at, start = UNESCAPED[data[start + 1]], at + 1, start + 2
        else:
            point, start = code_unit(data, start), start + 6
            if point >> 10 == HIGH_SURROGATES:
                point, start = 0x10000 + ((point & 1023) << 10 | code_unit(data, start) & 1023), start + 6
            at = _encode(point, packed, at)
    return at


@inlined
def _encode(point: int, packed: Any, at: int) -> int:
    """Write a code point in UTF-8."""
    more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
    packed[at] = (0xFF80 >> more if more else 0) | point >> 6 * more
    for place in range(1, more + 1):
        packed[at + place] = 0x80 | point >> 6 * (more - place) & 0x3F
    return at + more + 1


@compiled
def _split(data: Any, spans: Any, forms: int, ends: Any, items: Any, fits: Any) -> None:
    count = 0
    for row in range(len(spans)):
        fetch_ahead(data, spans, row)
        at = skip_space(data, bounds_of(spans[row])[0] + 1) if spans[row] else FAILED
        while at != FAILED and data[at] != _CLOSE_LIST:
            form, end = scalar_end(data, at)
            if end == FAILED or not form & forms:
                fits[row] = False
                break
            items[count], count, at = span_of(form, at, end), count + 1, after(data, end, COMMA)
        ends[row + 1] = count
