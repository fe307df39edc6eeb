"""CSV and its relatives, with the separator and the header found from the first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from adloom.offline.importing.files.names import normalized
from adloom.offline.importing.files.rows import BATCH_BYTES, BATCH_ROWS, CellBatch, problem_array, text_array
from adloom.offline.importing.files.sources import SourceFile
from adloom.schemas.errors import AdloomError
from adloom.schemas.mapping.cells import may_hold
from adloom.schemas.settings.mapping import FileOptions

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 100
_SAMPLE_LINE_LIMIT = 1 << 20
_TOTAL = re.compile(r"(grand |sub)?totals?( ?:.*)?", re.IGNORECASE)
_NO_FIGURE = "--"
# The readers split at one character, so this one stands in for a longer separator.
_STAND_IN = "\x1f"
_STRAY_QUOTE = "mend the row, or set `quotes = false` under [file] in a mapping if quotes are only text"


class _SplitRow(NamedTuple):
    """A row, with the number of its first line."""

    line: int
    cells: list[str]
    text: str
    has_stray_quote: bool


class DelimitedRows:
    """A reader of delimited text. `expected` has the normalized names that tell a header from a title."""

    unit = "line"
    open_ended = False

    def __init__(self, file: SourceFile, options: FileOptions, expected: set[str]) -> None:
        self._file, self._null = file, pa.array(["", *options.null], pa.string())
        self._null_starts = b"".join(cell.encode()[:1] for cell in options.null)
        self._encoding = options.encoding or file.encoding()
        self._quotes, self._long = (
            options.quotes,
            options.separator if len(options.separator or "") > 1 else None,
        )
        self.skipped: dict[int, str] = {}
        self._above = (options.header_line or 1) - 1
        with file.open_text(self._encoding) as text:
            lines = iter(lambda: text.readline(_SAMPLE_LINE_LIMIT), "")
            sample = list(self._marked(islice(lines, self._above, self._above + _SAMPLE_LINES)))
        if any("\0" in line for line in sample[:1]):
            raise AdloomError(f"{file.name} is not text; give a CSV, TSV, JSON, JSON Lines or Parquet file.")
        searched = 1 if options.header_line else len(sample)
        marks = _STAND_IN if self._long else options.separator or _SEPARATORS
        layouts = {m: _layout([self._cells(line, m) for line in sample], expected, searched) for m in marks}
        self._mark = max(layouts, key=lambda mark: layouts[mark][0])
        _, index, self._header = layouts[self._mark]
        self.separator: str | None = self._long or self._mark
        self._above += 0 if options.names else index
        self._header = list(options.names or self._header)
        self._header_line = None if options.names else self._above + 1
        self._names = [name.strip().encode(errors="replace").decode() for name in self._header]
        self.columns = [name for name in self._names if name]
        self._block_size = min(BATCH_BYTES, BATCH_ROWS * sum(map(len, sample)) // max(len(sample), 1))

    def batches(self, wanted: Sequence[str]) -> Iterator[CellBatch]:
        for name in wanted:
            if self._names.count(name) > 1:
                raise AdloomError(f"{self._file.name} has two columns named {name!r}; rename one.")
        indices = [self._names.index(name) for name in wanted]
        with self._file.open_text(self._encoding) as text:
            above = enumerate(islice(text, self._above), 1)
            self.skipped.update(
                (n, line.strip()) for n, line in above if line.strip(f"{self.separator} \t\n")
            )
            # The header goes first, and alone.
            line, block = self._above + 1, text.readline()
            while block:
                block = block.replace(self._long, _STAND_IN) if self._long else block
                if batch := self._plain_batch(block, line, indices):
                    yield batch
                    line += len(batch.lines)
                else:
                    chunk = io.StringIO(block).readlines()
                    if records := list(self._records(chunk, self._marked(text), line)):
                        yield self._batch(records, indices)
                    line += len(chunk)
                block = text.read(self._block_size) + text.readline()

    def _plain_batch(self, text: str, line: int, indices: list[int]) -> CellBatch | None:
        """The lines as Arrow splits them, or None where any has an odd quote or may be no row of data."""
        names = [str(index) for index in range(len(self._header))]
        try:
            data = text.encode()
            if self._quotes is not False and '"' in text and not _is_plainly_quoted(text, self._mark):
                return None
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self._mark,
                    quote_char=self._quotes is not False and '"',
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except ValueError:
            return None
        if not len(table) or _TOTAL.fullmatch(table[0][-1].as_py().strip()):
            return None
        if ("otal" in text or "OTAL" in text) and _NO_FIGURE in text:
            return None
        odd = pa.array(["", self._header[0].strip()])
        if pc.any(pc.is_in(pc.utf8_trim_whitespace(table[0]), odd)).as_py():
            return None
        lines = cache(lambda: text.split("\n"))
        return CellBatch(
            pa.array(np.arange(line, line + len(table))),
            [self._cleaned(table[index].chunk(0)) for index in indices],
            problem_array({}, len(table)),
            lambda index: self._as_written(lines()[index]),
        )

    def _records(self, chunk: list[str], rest: Iterator[str], line: int) -> Iterator[_SplitRow]:
        """The rows of data. `chunk` grows to its last row's end."""

        def lines() -> Iterator[str]:
            yield from chunk
            for more in rest:
                chunk.append(more)
                yield more

        reader, done = self._reader(lines(), self._mark), 0
        try:
            while done < len(chunk):
                row, spanned = next(reader), chunk[done : reader.line_num]
                record = _SplitRow(
                    line + done, row, self._as_written("".join(spanned)), self._has_stray(spanned)
                )
                # Files that were concatenated repeat their header.
                if record.line == self._header_line or not "".join(row).strip():
                    pass
                elif row == self._header or (_is_total(row) and _NO_FIGURE in map(str.strip, row)):
                    self.skipped[record.line] = record.text
                else:
                    yield record
                done = reader.line_num
        except csv.Error as error:
            raise AdloomError(f"{self._file.name}, line {line + done}: {error}; {_STRAY_QUOTE}.") from None

    def _has_stray(self, lines: list[str]) -> bool:
        """Whether a quote opens a cell and does not end it. Raises if that may have swallowed other rows."""
        if self._quotes is False or '"' not in lines[0]:
            return False
        is_sound = _quoted_row(self._mark).fullmatch("".join(lines)) is not None
        if len(lines) > 1 and not is_sound:
            raise csv.Error("a quote is not closed")
        like_rows = (line.count(self._mark) == len(self._header) - 1 for line in (lines[0], lines[-1]))
        if len(lines) > 1 and self._quotes is None and all(like_rows):
            raise csv.Error(
                f"a quote joins {len(lines)} lines that look like rows (`quotes = true` reads them as one)"
            )
        return not is_sound

    def _batch(self, records: list[_SplitRow], indices: list[int]) -> CellBatch:
        problems: dict[int, str] = {}
        even = [
            record.cells
            if len(record.cells) == len(self._header)
            else self._evened(record.cells, i, problems)
            for i, record in enumerate(records)
        ]
        for index in takewhile(lambda index: _is_total(even[index]), reversed(range(len(even)))):
            problems[index] = "this is a row of totals; remove it."
        stray = (index for index, record in enumerate(records) if record.has_stray_quote)
        problems |= dict.fromkeys(stray, f"a quote opens a cell and does not end it; {_STRAY_QUOTE}.")
        cells = [self._cleaned(text_array([row[i] for row in even], problems)) for i in indices]
        return CellBatch(
            pa.array([record.line for record in records], pa.int64()),
            cells,
            problem_array(problems, len(records)),
            lambda index: records[index].text,
        )

    def _evened(self, row: list[str], index: int, problems: dict[int, str]) -> list[str]:
        """The row at the header's width. Only empty or nameless cells may make the difference."""
        width = len(self._header)
        if "".join(row[width:]).strip() or any(self._names[len(row) :]):
            problems[index] = (
                f"the row has {len(row)} cells and the header has {width}; "
                f"give every cell, and put quotes around one that holds {self.separator!r}."
            )
        return (row + [""] * width)[:width]

    def _cleaned(self, cells: pa.Array) -> pa.Array:
        if self._long:
            cells = pc.replace_substring(cells, _STAND_IN, self._long)
        if _may_have_blank_ends(cells):
            cells = pc.utf8_trim(pc.utf8_trim_whitespace(cells), "\0\ufeff\u200b")
        if not may_hold(cells, self._null_starts) and pc.min(pc.binary_length(cells)).as_py():
            return cells
        is_null = pc.is_in(cells, self._null)
        return pc.if_else(is_null, None, cells) if is_null.true_count else cells

    def _marked(self, lines: Iterator[str]) -> Iterator[str]:
        return (line.replace(self._long, _STAND_IN) for line in lines) if self._long else lines

    def _as_written(self, text: str) -> str:
        return text.rstrip("\n").replace(self._mark, self._long or self._mark)

    def _reader(self, lines: Iterable[str], mark: str) -> Any:
        quoting: Any = csv.QUOTE_NONE if self._quotes is False else csv.QUOTE_MINIMAL
        return csv.reader(lines, delimiter=mark, skipinitialspace=True, quoting=quoting)

    def _cells(self, line: str, mark: str) -> list[str]:
        try:
            return list(next(self._reader([line], mark), []))
        except csv.Error:
            return []


def _may_have_blank_ends(cells: pa.Array) -> bool:
    """False if every cell starts and ends with visible ASCII, which is quicker to see than to trim."""
    _, offsets, data = cells.buffers()
    if not data:
        return False
    bounds = np.frombuffer(offsets, np.int32)[cells.offset :][: len(cells) + 1]
    ends = np.frombuffer(data, np.int8).take(np.concatenate([bounds[:-1], bounds[1:] - 1]), mode="clip")
    return bool(ends.min() <= ord(" "))


def _is_total(row: list[str]) -> bool:
    return _TOTAL.fullmatch(next(filter(None, map(str.strip, row)), "")) is not None


@cache
def _quoted_row(mark: str) -> re.Pattern[str]:
    """A row in which each quote that opens a cell also ends it."""
    mark = re.escape(mark)
    cell = rf""" *+(?:"(?:[^"]++|"")*+"[^\S{mark}]*+|(?!")[^{mark}]*+)"""
    return re.compile(f"{cell}(?:{mark}{cell})*+")


def _is_plainly_quoted(text: str, mark: str) -> bool:
    """Whether quotes stand only around whole cells, each within its line."""
    ends = f"\\x{{{ord(mark):x}}}\\n"
    cell = f'''(?:"(?:[^"\\n]|"")*"|[^"{ends}]*)'''
    return bool(pc.match_substring_regex(text, f"^(?:{cell}[{ends}])*{cell}$").as_py())


def _layout(
    rows: list[list[str]], expected: set[str], searched: int
) -> tuple[tuple[int, float, int], int, list[str]]:
    """How well the rows that a separator gives fit together, and their header with its index."""
    rows = rows or [[]]
    widths = Counter(len(row) for row in rows if "".join(row).strip())
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))

    def likeness(row: list[str]) -> tuple[int, int]:
        words = {normalized(cell) for cell in row if re.match(r"\s*[^\W\d]", cell)}
        # One known name proves little: "click" is also a value.
        known = len(words & expected)
        return known if known > 1 else 0, min(len(words), width) + min(known, int(width == 1))

    index = max(range(max(searched, 1)), key=lambda index: likeness(rows[index]))
    fit = (likeness(rows[index])[0], count / len(rows) if width > 1 else 0, width)
    return fit, index, rows[index]
