"""A compiled scan that checks many JSON messages, and finds where the values at some routes lie.

It converts nothing. A message that repeats a key on a route, escapes one or nests deeply counts as invalid.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from adloom.kernels.arrays import Mask, string_array
from adloom.kernels.intrinsics import load_word, store_word
from adloom.kernels.jit import compiled, inlined
from adloom.schemas.codecs.plain.tokens import (
    COLON,
    COMMA,
    ESCAPED,
    FAILED,
    LIST,
    MAX_LENGTH,
    OBJECT,
    OPEN,
    OPEN_LIST,
    WORD,
    Bytes,
    Spans,
    after,
    byte_at,
    scalar_end,
    skip_space,
    span_of,
    text_end,
)
from adloom.schemas.mapping.paths import Route, list_index

_MAX_DEPTH = 16
_CLOSES = ord("}") - OPEN  # and as much lies between the square brackets
# The routes form a tree whose root is node 0. A node is a row of these, and its children are neighbours.
_FIRST_CHILD, _END_CHILD, _NAME, _NAME_LENGTH, _INDEX, _IS_HOLDER, _IS_CLAIMED = range(7)
# A list or an object that is being read is a row of these.
_NODE, _START, _KEY, _ITEMS = range(4)


class Scanned(NamedTuple):
    """What a scan found. It means nothing for a message that is not `valid`."""

    data: Bytes
    sizes: Spans
    valid: Mask
    spans: dict[Route, Spans]
    others: pa.Array | None
    """Each message's members of the holders that are not claimed, as JSON text without the braces."""


class JsonScanner:
    """A finder of the values at `routes`, and of the members of `holders` whose keys are not `claimed`."""

    def __init__(
        self, routes: Iterable[Route] = (), holders: Collection[Route] = (), claimed: Collection[str] = ()
    ) -> None:
        tree = {route[:depth] for route in [(), *routes, *holders] for depth in range(len(route) + 1)}
        self._routes = sorted(tree, key=lambda route: (len(route), route))
        self._nodes, names = np.zeros((len(tree), _IS_CLAIMED + 1), np.int64), b""
        numbers = {route: number for number, route in enumerate(self._routes)}
        for route, number in numbers.items():
            node, key = self._nodes[number], route[-1] if route else ""
            index = list_index(key)
            node[_NAME], node[_NAME_LENGTH] = len(names), len(key.encode())
            node[_INDEX] = -1 if index is None else min(index, 2**31)
            node[_IS_HOLDER], node[_IS_CLAIMED] = route in holders, key in claimed
            names += key.encode()
            if route:
                parent = self._nodes[numbers[route[:-1]]]
                parent[_FIRST_CHILD], parent[_END_CHILD] = parent[_FIRST_CHILD] or number, number + 1
        self._names = np.frombuffer(names + bytes(WORD), np.uint8)

    def scan(self, values: Sequence[Any], lead: bytes = b"") -> Scanned:
        """Scan these messages. `data` starts with `lead`, which is empty or starts with a zero byte."""
        data = _joined(values, lead)
        spans, valid = np.zeros((len(self._nodes), len(values)), np.int64), np.zeros(len(values), np.bool_)
        others, ends = np.empty(len(data), np.uint8), np.zeros(len(values) + 1, np.int64)
        starts, stack = np.full(len(values) + 1, len(lead) + 1), np.empty((_MAX_DEPTH, _ITEMS + 1), np.int64)
        _scan(data, starts, self._nodes, self._names, stack, spans, valid, others, ends)
        if starts[-1] != len(data) - WORD:  # the scan took a zero byte within a message for its end
            return self.scan([v if isinstance(v, bytes) and 0 not in v else b"" for v in values], lead)
        sizes = np.diff(starts) - 1
        valid &= sizes <= MAX_LENGTH
        kept = None
        if ends[-1]:
            held = pa.py_buffer(np.packbits(ends[1:] > ends[:-1], bitorder="little"))
            kept = string_array(ends, others[: ends[-1]], held)
        return Scanned(data, sizes, valid, dict(zip(self._routes, spans, strict=True)), kept)


def _joined(values: Sequence[Any], lead: bytes) -> Bytes:
    """The messages between zero bytes. What is not UTF-8 text counts as empty."""
    try:
        data = b"\0".join([lead, *values, bytes(WORD)])
    except TypeError:
        return _joined([value if isinstance(value, bytes) else b"" for value in values], lead)
    if len(data) >= 2**31:  # past 32-bit places
        return _joined([b""] * len(values), lead)
    if not _is_text(data):
        return _joined([value if _is_text(value) else b"" for value in values], lead)
    return np.frombuffer(data, np.uint8)


def _is_text(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


@compiled
def _scan(
    data: Any, starts: Any, nodes: Any, names: Any, stack: Any, spans: Any, valid: Any, others: Any, ends: Any
) -> None:
    """Fills in `starts` after the first, since asking Python for each message's length would cost more."""
    for message in range(len(valid)):
        at, kept = skip_space(data, starts[message]), ends[message]
        depth = node = key = form = 0
        while at != FAILED:
            # Here starts the value of `node`, which is -1 where no route leads. Its key starts at `key`.
            start, opens = at, byte_at(data, at) in (OPEN, OPEN_LIST)
            if not opens:
                form, at = scalar_end(data, at)
            elif depth < _MAX_DEPTH:
                stack[depth, _NODE], stack[depth, _START] = node, at
                stack[depth, _KEY], stack[depth, _ITEMS] = key, 0
                depth, at = depth + 1, at + 1
            else:
                break

            # Note that value if it has ended, and each list or object that ends after it.
            parent = bracket = 0
            while at != FAILED:
                if not opens and node >= 0:
                    at = FAILED if spans[node, message] else at
                    spans[node, message] = span_of(form, start, at)
                if depth == 0 or at == FAILED:
                    break
                parent, bracket = stack[depth - 1, _NODE], byte_at(data, stack[depth - 1, _START])
                in_holder = parent >= 0 and nodes[parent, _IS_HOLDER] and bracket == OPEN
                if in_holder and not opens and (node < 0 or not nodes[node, _IS_CLAIMED]):
                    kept = _append(data, key, at, others, kept, ends[message])
                at = skip_space(data, at)
                if byte_at(data, at) != bracket + _CLOSES:
                    break
                depth, at, opens = depth - 1, at + 1, False
                node, start, key = stack[depth, _NODE], stack[depth, _START], stack[depth, _KEY]
                form = OBJECT if bracket == OPEN else LIST
            if depth == 0:
                at = skip_space(data, at)
                valid[message] = at != FAILED and byte_at(data, at) == 0
                break

            key = at = at if opens else after(data, at, COMMA)
            if bracket == OPEN:
                form, at = text_end(data, key)
                node = _member(data, key + 1, at - key - 2, parent, nodes, names)
                at = FAILED if form == ESCAPED and parent >= 0 else after(data, at, COLON)
            else:
                node = _item(stack[depth - 1, _ITEMS], parent, nodes)
                stack[depth - 1, _ITEMS] += 1
        at = at if valid[message] else starts[message]
        while byte_at(data, at):
            at += 1
        starts[message + 1] = at + 1
        ends[message + 1] = kept if valid[message] else ends[message]


@inlined
def _member(data: Any, start: int, length: int, parent: int, nodes: Any, names: Any) -> int:
    if parent >= 0:
        for node in range(np.uint64(nodes[parent, _FIRST_CHILD]), np.uint64(nodes[parent, _END_CHILD])):
            if nodes[node, _NAME_LENGTH] == length and _same(data, start, names, nodes[node, _NAME], length):
                return int(np.int64(node))
    return -1


@inlined
def _item(index: int, parent: int, nodes: Any) -> int:
    if parent >= 0:
        for node in range(nodes[parent, _FIRST_CHILD], nodes[parent, _END_CHILD]):
            if nodes[node, _INDEX] == index:
                return node
    return -1


@inlined
def _same(data: Any, at: int, other: Any, other_at: int, length: int) -> bool:
    while length > 0:
        if (load_word(data, at) ^ load_word(other, other_at)) << np.uint64(8 * max(0, WORD - length)):
            return False
        at, other_at, length = at + WORD, other_at + WORD, length - WORD
    return True


@inlined
def _append(data: Any, start: int, end: int, text: Any, at: int, first: int) -> int:
    """Copy a member, after a comma unless it is its message's first. Returns the text's new end."""
    if at + end - start + WORD >= len(text):  # only holders within holders, which are refused, can fill it
        return at
    text[at] = COMMA
    at += at > first
    for step in range(0, end - start, WORD):
        store_word(text, at + step, load_word(data, start + step))
    return at + end - start
