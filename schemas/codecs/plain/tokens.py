"""JSON's tokens for compiled code, and the span: one integer that holds a value's form, start and length.

Each message lies between two zero bytes. No token holds one, so no loop can run past a message, and once a
step has returned FAILED, the place of the first zero, every later step fails too.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from adloom.kernels.intrinsics import load_word, lowest_bit, prefetch
from adloom.kernels.jit import inlined, outlined

Bytes: TypeAlias = NDArray[np.uint8]
Spans: TypeAlias = NDArray[np.int64]
"""Zero stands for an absent value. A text's span leaves out its quotes."""

# The forms of a value, as bits.
VERBATIM, ESCAPED, NATURAL, NEGATIVE, DECIMAL, BOOLEAN, NULL, LIST, OBJECT = (1 << bit for bit in range(9))
TEXT, INTEGER = VERBATIM | ESCAPED, NATURAL | NEGATIVE
NUMBER = INTEGER | DECIMAL
UNREADABLE = 1 << 9  # no field takes it

LENGTH_SHIFT, START_SHIFT = 10, 32
MAX_LENGTH = (1 << START_SHIFT - LENGTH_SHIFT) - 1

FAILED = 0
# Bytes are read and written eight at a time, so a buffer needs this many to spare at its end.
WORD = 8
QUOTE, BACKSLASH, COMMA, COLON, OPEN, OPEN_LIST, PLUS, MINUS, POINT, ZERO = b'"\\,:{[+-.0'
UNICODE, LOWER_CASE = ord("u"), 32
HIGH_SURROGATES, LOW_SURROGATES = 0xD800 >> 10, 0xDC00 >> 10
# By the letter after a backslash, the byte that it stands for.
_MEANINGS = dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True))
UNESCAPED = np.array([_MEANINGS.get(letter, 0) for letter in range(256)], np.uint8)

_LONGEST_NUMBER = 40
_ROWS_AHEAD = 16
_E = ord("e")
_ONES, _HIGH_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_TRUE, _FALSE, _NULL = (np.uint64(int.from_bytes(word, "little")) for word in (b"true", b"false", b"null"))
_HEX_VALUES = np.array(["0123456789abcdef".find(chr(byte).lower()) for byte in range(256)])


@inlined
def span_of(form: int, start: int, end: int) -> int:
    """The span of a token."""
    quotes = form & TEXT != 0
    return (start + quotes) << START_SHIFT | (end - start - 2 * quotes & MAX_LENGTH) << LENGTH_SHIFT | form


@inlined
def bounds_of(span: int) -> tuple[int, int]:
    return span >> START_SHIFT, (span >> START_SHIFT) + (span >> LENGTH_SHIFT & MAX_LENGTH)


@inlined
def fetch_ahead(data: Any, spans: Any, row: int) -> None:
    """Start fetching a later row's value. A batch outgrows the cache, and its values lie a message apart."""
    start, end = bounds_of(spans[min(row + _ROWS_AHEAD, len(spans) - 1)])
    prefetch(data, start)
    prefetch(data, end)


@inlined
def byte_at(data: Any, at: int) -> int:
    return int(data[np.uint64(at)])  # unsigned, which spares the test for a negative index


@inlined
def is_digit(byte: int) -> bool:
    return ZERO <= byte <= ZERO + 9


@inlined
def skip_space(data: Any, at: int) -> int:
    while byte_at(data, at) <= 32 and byte_at(data, at) in (32, 10, 9, 13):
        at += 1
    return at


@inlined
def after(data: Any, at: int, mark: int) -> int:
    """The next token after the mark."""
    at = skip_space(data, at)
    return skip_space(data, at + 1) if byte_at(data, at) == mark else FAILED


@outlined
def code_unit(data: Any, at: int) -> int:
    """The number that an escape with four hexadecimal digits spells. It is negative if there is none."""
    if byte_at(data, at) != BACKSLASH or byte_at(data, at + 1) != UNICODE:
        return -1
    unit = 0
    for place in range(at + 2, at + 6):
        unit = unit << 4 | _HEX_VALUES[byte_at(data, place)]
    return unit


@inlined
def text_end(data: Any, at: Any) -> tuple[int, int]:
    """A text's form and end."""
    if byte_at(data, at) != QUOTE:
        return VERBATIM, FAILED
    form, at = VERBATIM, at + 1
    while True:
        while not _stops(load_word(data, at)):
            at += WORD
        at += lowest_bit(_stops(load_word(data, at))) >> 3
        if byte_at(data, at) != BACKSLASH:
            return form, at + 1 if byte_at(data, at) == QUOTE else FAILED
        form, at = ESCAPED, _escape_end(data, at)


@outlined
def number_end(data: Any, start: int) -> tuple[int, int]:
    """A number's form and end. Only short ones are taken, which are finite, and not -0, as parsers differ."""
    negative = byte_at(data, start) == MINUS
    digits = start + negative
    at = digits + 1 if byte_at(data, digits) == ZERO else _digits_end(data, digits)
    form = NEGATIVE if negative else NATURAL
    if byte_at(data, at) == POINT:
        form, at = DECIMAL, _digits_end(data, at + 1)
    if byte_at(data, at) | LOWER_CASE == _E:
        exponent = at + 1 + (byte_at(data, at + 1) in (PLUS, MINUS))
        form, at = DECIMAL, _digits_end(data, exponent)
        at = at if at - exponent <= 2 else FAILED
    plain = at - start <= _LONGEST_NUMBER and not (form == NEGATIVE and byte_at(data, digits) == ZERO)
    return form, at if plain else FAILED


@inlined
def scalar_end(data: Any, at: int) -> tuple[int, int]:
    """The form and end of a value that is no list or object."""
    if byte_at(data, at) == QUOTE:
        return text_end(data, at)
    four, five = load_word(data, at) & np.uint64(2**32 - 1), load_word(data, at) & np.uint64(2**40 - 1)
    if four == _NULL:
        return NULL, at + 4
    if four == _TRUE:
        return BOOLEAN, at + 4
    if five == _FALSE:
        return BOOLEAN, at + 5
    return number_end(data, at)


@inlined
def _stops(word: Any) -> Any:
    """Its lowest set bit is in the word's first quote, backslash or control character."""
    quotes, backslashes = word ^ _ONES * np.uint64(QUOTE), word ^ _ONES * np.uint64(BACKSLASH)
    # Subtracting n sets the high bit of a byte under n. Bytes past ASCII had it before, and do not count.
    under = (quotes - _ONES) | (backslashes - _ONES) | (word - _ONES * np.uint64(32))
    return under & ~word & _HIGH_BITS


@outlined
def _escape_end(data: Any, at: int) -> int:
    if UNESCAPED[byte_at(data, at + 1)]:
        return at + 2
    unit = code_unit(data, at)
    if unit >> 10 == HIGH_SURROGATES:
        return at + 12 if code_unit(data, at + 6) >> 10 == LOW_SURROGATES else FAILED
    return at + 6 if unit >= 0 and unit >> 10 != LOW_SURROGATES else FAILED


@inlined
def _digits_end(data: Any, start: int) -> int:
    at = start
    while is_digit(byte_at(data, at)):
        at += 1
    return at if at > start else FAILED
