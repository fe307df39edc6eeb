"""The record of a request's candidates, as JSON. An object for each would cost several times as much."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from adloom.kernels.jit import compiled, inlined
from adloom.models.interface import Floats
from adloom.operators.tables.keys import END, Joined

_BEFORE_ID, _BEFORE_SCORE, _ESCAPE, _DIGITS = (
    np.frombuffer(text, np.uint8) for text in (b'{"ad_id":"', b'","score":', b"\\u00", b"0123456789abcdef")
)
_QUOTE, _BACKSLASH, _SPACE, _COMMA, _CLOSE_LIST, _CLOSE = b'"\\ ,]}'
_ESCAPED, _AROUND = len(_ESCAPE) + 2, len(_BEFORE_ID) + len(_BEFORE_SCORE) + 1


class Retrieved(NamedTuple):
    """One request's candidates. It holds copies, so the catalogue may change."""

    ids: Joined
    scores: Floats

    def to_json(self) -> msgspec.Raw:
        """As a list of `RetrievedAd`."""
        scores = np.frombuffer(msgspec.json.encode(self.scores.tolist()), np.uint8)
        text = np.empty(_ESCAPED * len(self.ids) + _AROUND * len(self.scores) + len(scores), np.uint8)
        return msgspec.Raw(text[: _interleave(self.ids, scores, text)].data)


@compiled
def _interleave(ids: Any, scores: Any, text: Any) -> int:
    """Make each number of the JSON list `scores` an object with its id, and return the text's length."""
    text[0], text[1], at, read, is_first = scores[0], _CLOSE_LIST, 1, 1, True
    for byte in ids:
        if is_first:
            at = _append(text, at, _BEFORE_ID)
        is_first = byte == END
        if byte == END:
            at = _append(text, at, _BEFORE_SCORE)
            while scores[read] != _COMMA and scores[read] != _CLOSE_LIST:
                text[at] = scores[read]
                at, read = at + 1, read + 1
            text[at], text[at + 1] = _CLOSE, scores[read]
            at, read = at + 2, read + 1
        elif byte < _SPACE or byte in (_QUOTE, _BACKSLASH):
            at = _append(text, at, _ESCAPE) + 2
            text[at - 2], text[at - 1] = _DIGITS[byte >> 4], _DIGITS[byte & 15]
        else:
            text[at] = byte
            at += 1
    return max(at, 2)


@inlined
def _append(text: Any, at: int, part: Any) -> int:
    for i in range(len(part)):
        text[np.uint64(at + i)] = part[i]
    return at + len(part)
