"""What every format's reader gives: named columns, and batches of cells as text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import pyarrow as pa

BATCH_ROWS = 32_768
BATCH_BYTES = 16 << 20

NOT_TEXT = "the row has bytes that are not UTF-8; set `encoding` under [file] in a mapping."


@dataclass(frozen=True)
class CellBatch:
    """Rows as a text array for each column asked for; a list or an object is JSON text."""

    lines: pa.Array
    cells: list[pa.Array]
    problems: pa.Array  # why a row could not be split into cells, else null
    text: Callable[[int], str]  # a row as the file has it

    def pieces(self, rows: int) -> Iterator["CellBatch"]:
        for start in range(0, len(self.lines), rows):
            taken = slice(start, start + rows)
            cells = [each[taken] for each in self.cells]
            yield CellBatch(self.lines[taken], cells, self.problems[taken], partial(self._text_from, start))

    def _text_from(self, start: int, index: int) -> str:
        return self.text(start + index)


class RowReader(Protocol):
    """A reader of one file format."""

    columns: list[str]
    unit: str  # what `CellBatch.lines` count: "line" or "row"
    separator: str | None  # set where cells were typed or exported as text, and so are read leniently
    open_ended: bool  # whether later rows may have columns beyond `columns`
    skipped: dict[int, str]  # by number, the lines read so far that have text but are no rows

    def batches(self, wanted: Sequence[str]) -> Iterator[CellBatch]: ...


def text_array(texts: Sequence[str | None], problems: dict[int, str]) -> pa.Array:
    """The texts as an array. One that has undecodable bytes is null, and is noted in `problems`."""
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError:
        spoiled = {
            index
            for index, text in enumerate(texts)
            if text and text != text.encode(errors="ignore").decode()
        }
        problems.update(dict.fromkeys(spoiled, NOT_TEXT))
        return pa.array([None if index in spoiled else text for index, text in enumerate(texts)], pa.string())


def readable(text: str) -> str:
    """The text with its undecodable bytes spelled out."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def problem_array(problems: dict[int, str], rows: int) -> pa.Array:
    if not problems:
        return pa.nulls(rows, pa.string())
    return pa.array([problems.get(index) for index in range(rows)], pa.string())
