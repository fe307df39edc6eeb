"""The user ids in a file. An erasure cannot be undone, so a line that may be anything else stops it."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from adloom.offline.duck import open_duckdb
from adloom.offline.importing.files.joined import open_rows
from adloom.offline.importing.files.names import find_column, normalized, usual_names
from adloom.offline.importing.files.parquet_rows import MAGIC
from adloom.offline.importing.files.sources import SourceFile, source_files
from adloom.schemas.errors import UsageError, quoted
from adloom.schemas.mapping.cells import Cells
from adloom.schemas.settings.mapping import FieldSource, FileOptions, Mapping

_Cell = tuple[str, str | None]  # its place in the file, and its text

_COLUMNS = ["user_id", *usual_names("events", "user_id")]
_HEADERS = {normalized(name) + plural for name in (*_COLUMNS, "id") for plural in ("", "s")}
_OTHER_HEADER = re.compile(r"[^\W\d]+(?:[ .-][^\W\d]+)*(?:[ _.-](?i:ids?)|(?<=[a-z])I[dD]s?)")
_BLANK_ENDS = re.compile(r"^[\s\0\ufeff\u200b]+|[\s\0\ufeff\u200b]+$")
_NOT_BARE = re.compile(r"""^["'\[{#]|[,;\t]""")
_CURE = "put one id on each line, or in a column named user_id; an odd id can be an argument."


def read_user_ids(path: Path) -> list[str]:
    """From a list, one on each line, or from the users' column of a table that `import` could read."""
    with source_files(path) as files:
        cells = [cell for file in files for cell in _cells(file)]
    texts = pa.array([text for _, text in cells], pa.string())
    ids, problems = Cells(Mapping(), None).convert(texts, "id", FieldSource())
    for (place, _), problem in zip(cells, problems.to_pylist(), strict=True):
        if problem:
            raise UsageError(f"{place}: {problem}.")
    return list(ids.drop_null().to_pylist())


def _cells(file: SourceFile) -> Iterator[_Cell]:
    if file.head().startswith(MAGIC):
        return _column(file, "")
    with file.open_text(file.encoding()) as text:
        lines = [(f"{file.name}, line {number}", _bare(line)) for number, line in enumerate(text, 1)]
    lines = [(place, line) for place, line in lines if line]
    for place, line in lines:
        if line != line.encode(errors="replace").decode():
            raise UsageError(f"{place} is not UTF-8 text; save the file as that.")
        if _NOT_BARE.search(line):
            return _column(file, f"{place} looks like CSV or JSON, and ")
    ids = [(place, line) for place, line in lines if normalized(line) not in _HEADERS]
    if ids and ids[0] == lines[0] and (len(ids) < len(lines) or _OTHER_HEADER.fullmatch(ids[0][1])):
        raise UsageError(f"{ids[0][0]}: {quoted(ids[0][1])} looks like a heading; {_CURE}")
    return iter(ids)


def _bare(line: str) -> str:
    return re.sub(r'^"([^"]*)"$', r"\1", _BLANK_ENDS.sub("", line))


def _column(file: SourceFile, why: str) -> Iterator[_Cell]:
    with open_duckdb() as connection:
        rows = open_rows(file, FileOptions(), _HEADERS, connection)
        if not (column := next(filter(None, (find_column(name, rows.columns) for name in _COLUMNS)), None)):
            raise UsageError(f"{why}{file.name} has no column of users; {_CURE}")
        for batch in rows.batches([column]):
            parts = (each.to_pylist() for each in (batch.lines, batch.cells[0], batch.problems))
            for number, cell, problem in zip(*parts, strict=True):
                place = f"{file.name}, {rows.unit} {number}"
                if problem or (cell or "").startswith("'"):
                    raise UsageError(f"{place}: {problem or 'the id begins with an apostrophe; ' + _CURE}")
                yield place, cell
        for number, text in rows.skipped.items():
            if normalized(column) not in normalized(text):  # or it is the header again
                raise UsageError(f"{file.name}, line {number} is no row of the table; remove it.")
