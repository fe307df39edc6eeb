"""CSV and its relatives, with the separator and the header found from the first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from adloom.offline.importing.files.names import normalized
from adloom.offline.importing.files.rows import BATCH_BYTES, BATCH_ROWS, CellBatch, problem_array, text_array
from adloom.offline.importing.files.sources import SourceFile
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.mapping import FileOptions

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 100
_SAMPLE_LINE_LIMIT = 1 << 20
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


class DelimitedRows:
    """A reader of delimited text. `expected` has the normalized names that tell a header from a title."""

    unit = "line"
    open_ended = False

    def __init__(self, file: SourceFile, options: FileOptions, expected: set[str]) -> None:
        self._file, self._null = file, pa.array(["", *options.null], pa.string())
        self._encoding = options.encoding or file.encoding()
        self._skipped = (options.header_line or 1) - 1
        with file.open_text(self._encoding) as text:
            lines = iter(lambda: text.readline(_SAMPLE_LINE_LIMIT), "")
            sample = list(islice(lines, self._skipped, self._skipped + _SAMPLE_LINES))
        if any("\0" in line for line in sample[:1]):
            raise AdloomError(f"{file.name} is not text; give a CSV, TSV, JSON, JSON Lines or Parquet file.")
        searched = 1 if options.header_line else len(sample)
        layouts = [_layout(sample, each, expected, searched) for each in options.separator or _SEPARATORS]
        _, separator, index, self._header = max(layouts, key=lambda layout: layout[0])
        self.separator: str | None = separator
        self._skipped += 0 if options.names else index
        self._header = list(options.names or self._header)
        self._header_line = None if options.names else self._skipped + 1
        self._names = [name.strip().encode(errors="replace").decode() for name in self._header]
        self.columns = [name for name in self._names if name]
        self._batch_rows = max(1, min(BATCH_ROWS, BATCH_BYTES * len(sample) // sum(map(len, sample), 1)))

    def batches(self, wanted: Sequence[str]) -> Iterator[CellBatch]:
        for name in wanted:
            if self._names.count(name) > 1:
                raise AdloomError(f"{self._file.name} has two columns named {name!r}; rename one.")
        indices = [self._names.index(name) for name in wanted]
        with self._file.open_text(self._encoding) as text:
            lines = islice(text, self._skipped, None)
            # The header goes first, and alone.
            line, chunk = self._skipped + 1, list(islice(lines, 1))
            while chunk:
                if batch := self._plain_batch(chunk, line, indices):
                    yield batch
                elif records := list(self._records(chunk, lines, line)):
                    yield self._batch(records, indices)
                line, chunk = line + len(chunk), list(islice(lines, self._batch_rows))

    def _plain_batch(self, chunk: list[str], line: int, indices: list[int]) -> CellBatch | None:
        """The lines as Arrow splits them, or None where any has a quote or may be no row of data."""
        if '"' in (text := "".join(chunk)):
            return None
        names = [str(index) for index in range(len(self._header))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data := text.encode()),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                pyarrow.csv.ParseOptions(delimiter=self.separator),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except ValueError:
            return None
        if len(table) != len(chunk) or _TOTAL.fullmatch(table[0][-1].as_py().strip()):
            return None
        odd = pa.array(["", self._header[0].strip()])
        if pc.any(pc.is_in(pc.utf8_trim_whitespace(table[0]), odd)).as_py():
            return None
        return CellBatch(
            pa.array(np.arange(line, line + len(chunk))),
            [self._cleaned(table[index].combine_chunks()) for index in indices],
            problem_array({}, len(chunk)),
            lambda index: chunk[index].rstrip("\n"),
        )

    def _records(self, chunk: list[str], rest: Iterator[str], line: int) -> Iterator[tuple[Any, ...]]:
        """Each data row as its first line's number, then its cells. `chunk` grows to its last row's end."""

        def lines() -> Iterator[str]:
            yield from chunk
            for more in rest:
                chunk.append(more)
                yield more

        reader, done = _reader(lines(), self.separator or ","), 0
        try:
            while done < len(chunk):
                row = next(reader)
                if reader.line_num > done + 1:
                    _check_quotes(chunk[done : reader.line_num], self.separator or ",")
                # Files that were concatenated repeat their header.
                is_header = line + done == self._header_line or row == self._header
                if row and (row[0].strip() or "".join(row).strip()) and not is_header:
                    yield (line + done, *row)
                done = reader.line_num
        except csv.Error as error:
            raise AdloomError(
                f"{self._file.name}, line {line + done}: {error}; check the row's quotes."
            ) from None

    def _batch(self, records: list[tuple[Any, ...]], indices: list[int]) -> CellBatch:
        width = len(self._header) + 1
        problems: dict[int, str] = {}
        even = [
            record if len(record) == width else self._evened(record, index, problems)
            for index, record in enumerate(records)
        ]
        if _TOTAL.fullmatch(even[-1][1].strip()):
            problems[len(even) - 1] = "this is a row of totals; remove it."
        cells = [self._cleaned(text_array([row[i + 1] for row in even], problems)) for i in indices]
        return CellBatch(
            pa.array([record[0] for record in records], pa.int64()),
            cells,
            problem_array(problems, len(records)),
            lambda index: (self.separator or ",").join(records[index][1:]),
        )

    def _evened(self, record: tuple[Any, ...], index: int, problems: dict[int, str]) -> tuple[Any, ...]:
        """The record at the header's width. Only empty or nameless cells may make the difference."""
        width, cells = len(self._header), len(record) - 1
        if "".join(record[width + 1 :]).strip() or any(self._names[cells:]):
            problems[index] = (
                f"the row has {cells} cells and the header has {width}; "
                f"give every cell, and put quotes around one that holds {self.separator!r}."
            )
        return (record + ("",) * width)[: width + 1]

    def _cleaned(self, cells: pa.Array) -> pa.Array:
        cells = pc.utf8_trim(pc.utf8_trim_whitespace(cells), "\0\ufeff\u200b")
        return pc.if_else(pc.is_in(cells, self._null), None, cells)


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _check_quotes(lines: list[str], separator: str) -> None:
    """A row of several lines must be quoted exactly, or a stray quote would swallow the rows after it."""
    try:
        next(_reader([*lines[:-1], lines[-1].rstrip()], separator, strict=True))
    except csv.Error:
        raise csv.Error("a quote is not closed") from None


def _layout(
    lines: list[str], separator: str, expected: set[str], searched: int
) -> tuple[tuple[int, float, int], str, int, list[str]]:
    """How well a separator fits, and the header that it gives, with its index."""
    rows = [_cells(line, separator) for line in lines] or [[]]
    widths = Counter(len(row) for row in rows if "".join(row).strip())
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))

    def likeness(row: list[str]) -> tuple[int, int]:
        words = {normalized(cell) for cell in row if re.match(r"\s*[^\W\d]", cell)}
        # One known name proves little: "click" is also a value.
        known = len(words & expected)
        return known if known > 1 else 0, min(len(words), width) + min(known, int(width == 1))

    index = max(range(max(searched, 1)), key=lambda index: likeness(rows[index]))
    fit = (likeness(rows[index])[0], count / len(rows) if width > 1 else 0, width)
    return fit, separator, index, rows[index]


def _cells(line: str, separator: str) -> list[str]:
    try:
        return list(next(_reader([line], separator), []))
    except csv.Error:
        return []
