"""JSON Lines, a JSON array, or indented objects one after another."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.duck import sql_text
from adloom.offline.importing.files.rows import BATCH_BYTES, BATCH_ROWS, CellBatch, problem_array, text_array
from adloom.offline.importing.files.sources import SourceFile
from adloom.schemas.errors import AdloomError
from adloom.schemas.mapping.paths import pointer
from adloom.schemas.settings.mapping import FileOptions

_CHUNK = 1 << 20
_ITEM_LIMIT = 16 << 20
_NOT_DATA = ("//", "```")
_PREAMBLE = re.compile(r"(?:\s|//.*|```.*)*+")
_BETWEEN_ITEMS = re.compile(r"(?:[\s,]|//.*|```.*)*+")
# An opening brace alone on its line, or a bracket that does not close on a line followed by more.
_SPANS_LINES = re.compile(r"\{\s*\n|\[(?!.*\]\s*\n\s*[^\s`])")
_NOT_AN_OBJECT = "this is not one JSON object; mend it, or remove it."
_OBJECTS = (
    "SELECT CASE WHEN json_valid(text) AND starts_with(ltrim(text), '{') THEN text END AS text FROM texts"
)


def looks_like_json(start: str) -> bool:
    return re.match(r"\{\s*[\"}]|\[\s*[{\]]", _without_preamble(start)) is not None


class JsonRows:
    """A reader of JSON objects. `columns` are the keys found in the first batch."""

    separator: str | None = None

    def __init__(self, file: SourceFile, options: FileOptions, connection: duckdb.DuckDBPyConnection) -> None:
        self._file, self._connection = file, connection
        self.skipped: dict[int, str] = {}
        self._encoding = options.encoding or _encoding_or_utf8(file)
        with file.open_text(self._encoding) as text:
            self._by_line = not _SPANS_LINES.match(_without_preamble(text.read(_CHUNK)))
        self.unit = "line" if self._by_line else "row"
        chunks = list(islice(self.chunks(), 2))
        self.open_ended = len(chunks) > 1
        keys = self._select(text_array(chunks[0][1] if chunks else [], {}), "json_keys(text)")
        self.columns: list[str] = pc.unique(keys.flatten()).to_pylist()

    def chunks(self) -> Iterator[tuple[list[int], list[str]]]:
        """The objects' line numbers and text, a batch at a time."""
        with self._file.open_text(self._encoding) as file:
            lines: list[int] = []
            texts: list[str] = []
            size = 0
            for line, text in enumerate(map(str.strip, file) if self._by_line else self._items(file), 1):
                if text.startswith(_NOT_DATA):
                    self.skipped[line] = text
                elif text:
                    lines.append(line)
                    texts.append(text)
                    size += len(text)
                if len(texts) == BATCH_ROWS or size > BATCH_BYTES:
                    yield lines, texts
                    lines, texts, size = [], [], 0
            if texts:
                yield lines, texts

    def batches(self, wanted: Sequence[str]) -> Iterator[CellBatch]:
        pointers = ", ".join(sql_text(pointer((name,))) for name in wanted or [""])
        for lines, texts in self.chunks():
            problems: dict[int, str] = {}
            values = self._select(text_array(texts, problems), f"json_extract_string(text, [{pointers}])")
            unparsed = pc.if_else(values.is_null(), _NOT_AN_OBJECT, None)
            yield CellBatch(
                pa.array(lines, pa.int64()),
                [pc.list_element(values, index) for index in range(len(wanted))],
                pc.coalesce(problem_array(problems, len(texts)), unparsed),
                texts.__getitem__,
            )

    def _select(self, texts: pa.Array, expression: str) -> pa.Array:
        self._connection.register("texts", pa.table({"text": texts}))
        query = f"SELECT {expression} FROM ({_OBJECTS})"
        return self._connection.sql(query).to_arrow_table().column(0).combine_chunks()

    def _items(self, file: IO[str]) -> Iterator[str]:
        """The text of each item, read a chunk at a time so that an array may exceed memory."""
        decoder = json.JSONDecoder(parse_int=str)
        held, at, count, is_open = file.read(_CHUNK), 0, 0, False
        while True:
            start = at + len(_skip(_BETWEEN_ITEMS, held, at))
            if held[start : start + 1] == ("]" if is_open else "["):
                at, is_open = start + 1, not is_open
                continue
            try:
                at = decoder.raw_decode(held, start)[1]
            except (ValueError, RecursionError):
                if len(held) - at < _ITEM_LIMIT and (more := file.read(_CHUNK)):
                    held, at = held[at:] + more, 0
                    continue
                if start == len(held) and not is_open:
                    return
                raise AdloomError(
                    f"{self._file.name}, row {count + 1}: this is not valid JSON, or the file is cut short; "
                    "mend it there."
                ) from None
            count += 1
            yield held[start:at]


def _skip(pattern: re.Pattern[str], text: str, at: int = 0) -> str:
    match = pattern.match(text, at)
    return match[0] if match else ""


def _without_preamble(text: str) -> str:
    return text[len(_skip(_PREAMBLE, text)) :]


def _encoding_or_utf8(file: SourceFile) -> str:
    # JSON is UTF-8 by its standard, so where no other encoding is plain, only the odd rows are refused.
    try:
        return file.encoding()
    except AdloomError:
        return "utf-8"
