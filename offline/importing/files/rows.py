"""What every format's reader gives: named columns, and batches of cells as text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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


class RowReader(Protocol):
    """A reader of one file format."""

    columns: list[str]
    unit: str  # what `CellBatch.lines` count: "line" or "row"
    separator: str | None  # set where cells were typed or exported as text, and so are read leniently
    open_ended: bool  # whether later rows may have columns beyond `columns`

    def batches(self, wanted: Sequence[str]) -> Iterator[CellBatch]: ...


def text_array(texts: Sequence[str], problems: dict[int, str]) -> pa.Array:
    """The texts as an array. One that has undecodable bytes is null, and is noted in `problems`."""
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError:
        spoiled = {index for index, text in enumerate(texts) if text != text.encode(errors="ignore").decode()}
        problems.update(dict.fromkeys(spoiled, NOT_TEXT))
        return pa.array([None if index in spoiled else text for index, text in enumerate(texts)], pa.string())


def problem_array(problems: dict[int, str], rows: int) -> pa.Array:
    if not problems:
        return pa.nulls(rows, pa.string())
    return pa.array([problems.get(index) for index in range(rows)], pa.string())
