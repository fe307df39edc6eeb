"""A compiled scan that finds where each known field's value lies in many JSON objects.

It takes only a plain subset of JSON: no escapes, no repeated keys, and no nesting but what the fields
name. It converts nothing, and any other message is left to a full parser.
"""

from typing import Any

import numpy as np

from adloom.kernels.intrinsics import load_word, lowest_bit, store_word
from adloom.kernels.jit import compiled, inlined

# The forms of a value, as bits. A list holds only texts.
TEXT, NATURAL, NEGATIVE, DECIMAL, BOOLEAN, NULL, LIST, OBJECT = (1 << bit for bit in range(8))
# A field is a row of these. Its parent is TOP or an object's row, and the sizes count bytes or items.
PARENT, NAME_START, NAME_END, FORMS, LEAST, MOST = range(6)
TOP = -1
# Bytes are read and written eight at a time, so a buffer needs this many to spare at its end.
WORD = 8

# Each message lies between two zero bytes. No JSON token holds one, so no loop can run past a message,
# and once a step has returned _FAILED, the place of the first zero, every later step fails too.
_FAILED = 0
_LONGEST_NUMBER = 40
_QUOTE, _BACKSLASH, _COMMA, _COLON, _OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST = b'"\\,:{}[]'
_PLUS, _MINUS, _POINT, _ZERO, _NINE, _E, _CAPITAL_E = b"+-.09eE"
_ONES, _HIGH_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_TRUE, _FALSE, _NULL = (np.frombuffer(word, np.uint8) for word in (b"true", b"false", b"null"))


@compiled
def scan(data: Any, starts: Any, fields: Any, names: Any, spans: Any, items: Any, taken: Any) -> None:
    """Marks each message that it takes. `spans[field, message]`, zero before, gets the value's bounds.

    Those are places in `data`, or for a list rows of `items`. A null or absent value starts at 0 or less.
    """
    item = 1
    for message in range(len(taken)):
        at = _skip_space(data, starts[message])
        at = at + 1 if data[at] == _OPEN else _FAILED
        parent, first = TOP, True
        while at != _FAILED:
            at = _skip_space(data, at)
            if data[at] == _CLOSE:
                if parent == TOP:
                    taken[message] = _skip_space(data, at + 1) == starts[message + 1] - 1
                    break
                at, parent, first = at + 1, TOP, False
                continue
            if not first:
                at = _after(data, at, _COMMA)
            key_end = _text_end(data, at)
            field = _find_field(data, at + 1, key_end - 1, parent, fields, names)
            start = _after(data, key_end, _COLON)
            if data[start] == _OPEN:
                form, at, end = OBJECT, start + 1, start
            elif data[start] == _OPEN_LIST:
                at, end = _list_end(data, start, items, item)
                form, start, item = LIST, item, end
            else:
                form, at = _scalar_end(data, start)
                start, end = (start + 1, at - 1) if form == TEXT else (start, at)
            first = form == OBJECT
            if field < 0:  # an unknown key is skipped only at the top
                if parent != TOP or form == OBJECT:
                    break
            elif spans[field, message, 0] != 0:
                break
            elif form == NULL:
                spans[field, message, 0] = -1
            elif form & fields[field, FORMS] and fields[field, LEAST] <= end - start <= fields[field, MOST]:
                spans[field, message, 0], spans[field, message, 1] = start, end
                parent = field if form == OBJECT else parent
            else:
                break


@compiled
def measure(spans: Any, offsets: Any) -> None:
    """Fills in the offsets, after the first, that these values have in an Arrow array."""
    for row in range(len(spans)):
        offsets[row + 1] = offsets[row] + (spans[row, 1] - spans[row, 0] if spans[row, 0] > 0 else 0)


@compiled
def gather(data: Any, spans: Any, offsets: Any, packed: Any) -> None:
    for row in range(len(spans)):
        source, target = np.int64(spans[row, 0]), np.int64(offsets[row])
        while target < offsets[row + 1]:
            store_word(packed, target, load_word(data, source))
            source, target = source + WORD, target + WORD


@inlined
def _byte(data: Any, at: int) -> int:
    return int(data[np.uint64(at)])  # unsigned, which spares the test for a negative index


@inlined
def _skip_space(data: Any, at: int) -> int:
    while _byte(data, at) <= 32 and _byte(data, at) in (32, 10, 9, 13):
        at += 1
    return at


@inlined
def _after(data: Any, at: int, mark: int) -> int:
    """The next token after the mark."""
    at = _skip_space(data, at)
    return _skip_space(data, at + 1) if _byte(data, at) == mark else _FAILED


@inlined
def _holds(data: Any, at: int, word: Any, start: int, end: int) -> bool:
    while start < end and _byte(data, at) == _byte(word, start):
        at, start = at + 1, start + 1
    return start == end


@inlined
def _find_field(data: Any, start: int, end: int, parent: int, fields: Any, names: Any) -> int:
    for field in range(len(fields)):
        first, last = fields[field, NAME_START], fields[field, NAME_END]
        if last - first == end - start and fields[field, PARENT] == parent:  # noqa: SIM102
            if _holds(data, start, names, first, last):
                return field
    return -1


@inlined
def _stops(word: Any) -> Any:
    """Its lowest set bit is in the word's first quote, backslash or control character."""
    quotes, backslashes = word ^ _ONES * np.uint64(_QUOTE), word ^ _ONES * np.uint64(_BACKSLASH)
    # Subtracting n sets the high bit of a byte under n. Bytes past ASCII had it before, and do not count.
    under = (quotes - _ONES) | (backslashes - _ONES) | (word - _ONES * np.uint64(32))
    return under & ~word & _HIGH_BITS


@inlined
def _text_end(data: Any, at: Any) -> Any:
    if _byte(data, at) != _QUOTE:
        return _FAILED
    at += 1
    while not _stops(load_word(data, at)):
        at += WORD
    at += lowest_bit(_stops(load_word(data, at))) >> 3
    return at + 1 if _byte(data, at) == _QUOTE else _FAILED


@inlined
def _digits_end(data: Any, start: int) -> int:
    at = start
    while _ZERO <= _byte(data, at) <= _NINE:
        at += 1
    return at if at > start else _FAILED


@inlined
def _number_end(data: Any, start: int) -> tuple[int, int]:
    """A number's form and end. Only short ones are taken, which are finite, and not -0, as parsers differ."""
    negative = data[start] == _MINUS
    digits = start + negative
    at = digits + 1 if data[digits] == _ZERO else _digits_end(data, digits)
    form = NEGATIVE if negative else NATURAL
    if data[at] == _POINT:
        form, at = DECIMAL, _digits_end(data, at + 1)
    if data[at] in (_E, _CAPITAL_E):
        exponent = at + 1 + (data[at + 1] in (_PLUS, _MINUS))
        form, at = DECIMAL, _digits_end(data, exponent)
        at = at if at - exponent <= 2 else _FAILED
    plain = at - start <= _LONGEST_NUMBER and not (form == NEGATIVE and data[digits] == _ZERO)
    return form, at if plain else _FAILED


@inlined
def _scalar_end(data: Any, at: int) -> tuple[int, int]:
    if _byte(data, at) == _QUOTE:
        return TEXT, _text_end(data, at)
    if _holds(data, at, _NULL, 0, 4):
        return NULL, at + 4
    if _holds(data, at, _TRUE, 0, 4):
        return BOOLEAN, at + 4
    if _holds(data, at, _FALSE, 0, 5):
        return BOOLEAN, at + 5
    return _number_end(data, at)


@inlined
def _list_end(data: Any, at: int, items: Any, first: int) -> tuple[int, int]:
    """Notes the items from row `first` on. Returns the list's end, and the next free row."""
    at, item = _skip_space(data, at + 1), first
    while data[at] != _CLOSE_LIST:
        start = at if item == first else _after(data, at, _COMMA)
        end = _text_end(data, start)
        if end == _FAILED:
            return _FAILED, first
        items[item, 0], items[item, 1] = start + 1, end - 1
        at, item = _skip_space(data, end), item + 1
    return at + 1, item
