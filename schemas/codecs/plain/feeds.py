"""Which of a message's values each field gets under a mapping, for a whole batch at once."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.codecs.plain.scanner import JsonScanner, Scanned
from adloom.schemas.codecs.plain.tokens import DECIMAL, LIST, NULL, OBJECT, UNREADABLE, Bytes, Spans
from adloom.schemas.codecs.plain.values import read_texts
from adloom.schemas.fields import ATTRIBUTE
from adloom.schemas.mapping.mapper import Feed
from adloom.schemas.mapping.paths import Route, routes

# `as_cell` spells values of these forms in a way of its own, and always as this pattern starts.
_RESPELLED = DECIMAL | LIST | OBJECT
_may_be_respelled = re.compile(r"[\[{]|-?\d+[.e]").match


class Constants:
    """A mapping's own values as JSON, which leads each batch's bytes so that they have spans too."""

    def __init__(self, feeds: Iterable[Feed]) -> None:
        texts = list({_as_json(value) for feed in feeds for value in (feed.default, *feed.values.values())})
        scanned = JsonScanner().scan(texts)
        self.data = scanned.data.tobytes()
        self._spans = dict(zip(texts, np.where(scanned.valid, scanned.spans[()], UNREADABLE), strict=True))

    def span(self, value: Any) -> int:
        return 0 if value is None else int(self._spans[_as_json(value)])


class SpanFeed:
    """A feed in terms of spans. `holders` are the routes at which a message may have its attributes."""

    def __init__(self, feed: Feed, holders: Collection[Route], constants: Constants) -> None:
        self.default = constants.span(feed.default)
        name = feed.field.removeprefix(ATTRIBUTE)
        self._own = [(name,)] if name == feed.field else [(*holder, name) for holder in holders]
        self._paths = [*map(routes, feed.paths[:-1]), self._own] if feed.paths else []
        self._null = _Table(dict.fromkeys(feed.null, 0))
        self._values = _Table({cell: constants.span(value) for cell, value in feed.values.items()})

    @property
    def routes(self) -> list[Route]:
        return [route for path in (*self._paths, self._own) for route in path]

    def pick(self, scanned: Scanned) -> Spans:
        """Each message's value before the default, in a new array."""
        found = (self._null.apply(scanned.data, _follow(scanned, path)) for path in self._paths)
        return self._values.apply(scanned.data, _first(found, len(scanned.valid)))

    def own(self, scanned: Scanned) -> Spans:
        """What each message has under the field's own name."""
        return _follow(scanned, self._own)


class _Table:
    """Replacements for values, by the value as `as_cell` writes it."""

    def __init__(self, spans: dict[str, int]) -> None:
        self._cells, self._spans = pa.array(spans, pa.string()), np.array(list(spans.values()), np.int64)
        self._unsure = _RESPELLED if any(map(_may_be_respelled, spans)) else 0

    def apply(self, data: Bytes, spans: Spans) -> Spans:
        if not len(self._spans) or not spans.any():
            return spans
        cells = read_texts(data, np.where(spans & (_RESPELLED | UNREADABLE), 0, spans))
        places = pc.index_in(cells, self._cells).fill_null(-1).to_numpy()
        return np.where(spans & self._unsure, UNREADABLE, np.where(places < 0, spans, self._spans[places]))


def _follow(scanned: Scanned, path: Iterable[Route]) -> Spans:
    spans = _first((scanned.spans[route] for route in path), len(scanned.valid))
    return np.where(scanned.valid & (spans & NULL == 0), spans, 0)


def _first(choices: Iterable[Spans], count: int) -> Spans:
    first = None
    for spans in choices:
        first = spans if first is None else np.where(first, first, spans)
    return np.zeros(count, np.int64) if first is None else first


def _as_json(value: Any) -> bytes:
    """Empty, which is not valid, for what JSON would change."""
    with suppress(TypeError, ValueError, OverflowError, msgspec.MsgspecError):
        if msgspec.json.decode(text := msgspec.json.encode(value)) == value:
            return text
    return b""
