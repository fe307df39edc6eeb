"""A file of any format as one table of text cells, with its side tables joined on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import duckdb
import pyarrow as pa

from adloom.offline.duck import sql_text
from adloom.offline.importing.files.change_rows import ChangeRows
from adloom.offline.importing.files.delimited import DelimitedRows
from adloom.offline.importing.files.expansion import expand_batch
from adloom.offline.importing.files.json_rows import JsonRows, looks_like_json
from adloom.offline.importing.files.names import find_column, normalized
from adloom.offline.importing.files.parquet_rows import MAGIC, ParquetRows
from adloom.offline.importing.files.rows import CellBatch, RowReader
from adloom.offline.importing.files.sources import SourceFile, matching_files
from adloom.schemas.errors import AdloomError, UsageError, quoted, suggestion
from adloom.schemas.fields import MessageKind
from adloom.schemas.mapping.changes import ID_FIELDS, is_envelope, reaches_inside
from adloom.schemas.mapping.mapper import ITEM_NUMBER
from adloom.schemas.mapping.paths import pointer, routes
from adloom.schemas.settings.mapping import FileOptions, Join, Mapping
from adloom.schemas.text import marked_encoding

# 12.0 is the id 12, after a trip through a float.
_KEY = r"regexp_replace({}, '^(\d+)\.0$', '\1')"
_EXPANDED_ROWS = 1024  # at a time, since each may become a thousand


def open_rows(
    file: SourceFile, options: FileOptions, expected: set[str], connection: duckdb.DuckDBPyConnection
) -> RowReader:
    """The reader that the file's content calls for."""
    head = file.head()
    if head.startswith(MAGIC):
        return ParquetRows(file, connection)
    start = head.decode(options.encoding or marked_encoding(head) or "utf-8", errors="replace")
    # By name as well, since the first line may be a bad one.
    named_json = {".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in file.path.suffixes[-2:]}
    if looks_like_json(start) or (named_json and ("{" in start or not start.strip())):
        return JsonRows(file, options, connection)
    return DelimitedRows(file, options, expected)


@dataclass(frozen=True)
class _SideTable:
    """A joined file and its reader."""

    join: Join
    file: SourceFile
    rows: RowReader


class JoinedRows:
    """A file's rows with its folders' columns and its side tables. Of equal names, the first holds."""

    def __init__(
        self,
        file: SourceFile,
        kind: MessageKind,
        mapping: Mapping,
        expected: set[str],
        connection: duckdb.DuckDBPyConnection,
    ) -> None:
        self._file, self._connection, self._expand = file, connection, mapping.expand
        self.own = open_rows(file, mapping.file, expected, connection)
        if kind in ID_FIELDS and is_envelope(self.own.columns):
            self.own = ChangeRows(self.own, not reaches_inside(mapping.paths(ID_FIELDS[kind])))
        self.partitions = {n: v for n, v in file.partitions.items() if not find_column(n, self.own.columns)}
        self._sides = []
        for join in mapping.join:
            side = _find_side(join, file, mapping)
            options = FileOptions(
                null=mapping.file.null, encoding=join.encoding, separator=join.separator, names=join.names
            )
            rows = open_rows(side, options, expected | {normalized(join.key or join.on)}, connection)
            self._sides.append(_SideTable(join, side, rows))
        self.side_files = [side.file for side in self._sides]
        self._items = [mapping.expand.number or ITEM_NUMBER, *mapping.expand.column] if mapping.expand else []
        self.columns = [*self.own.columns, *self.partitions, *self._items[:1]]
        self.columns += [name for side in self._sides for name in side.rows.columns]

    def batches(self, wanted: Sequence[str]) -> Iterator[CellBatch]:
        places = [self._place(name) for name in wanted]
        keys = [self._place(side.join.on) for side in self._sides]
        columns = list(dict.fromkeys(column for column, _ in places + keys))
        added, joined = [], {*self.own.columns, *self.partitions, *self._items}
        for number, side in enumerate(self._sides):
            added.append([name for name in columns if name in side.rows.columns and name not in joined])
            joined.update(side.rows.columns)
            self._load(number, side, added[-1])
        own = [name for name in columns if not any(name in names for names in added)]
        for batch, cells in self._own_batches(own):
            for number, (names, (key, path)) in enumerate(zip(added, keys, strict=True)):
                if names:
                    if key not in cells:
                        raise UsageError(
                            f"{self._file.name} has no column {key!r}; check `on` under [[join]]."
                        )
                    cells.update(
                        zip(names, self._look_up(number, self._inside(cells[key], path)), strict=True)
                    )
            yield replace(batch, cells=[self._inside(cells[column], path) for column, path in places])

    def _own_batches(self, columns: list[str]) -> Iterator[tuple[CellBatch, dict[str, pa.Array]]]:
        """The rows before any side table is joined, with their cells by column."""
        lists = [self._locate(path) for path in self._items[1:]]
        names = [name for name in columns if name not in self._items] + [column for column, _ in lists]
        read = [name for name in dict.fromkeys(names) if name not in self.partitions]
        for whole in self.own.batches(read):
            for batch in whole.pieces(_EXPANDED_ROWS) if self._expand else [whole]:
                cells = dict(zip(read, batch.cells, strict=True))
                if self._expand:
                    found = [self._inside(cells[column], path) for column, path in lists]
                    batch = expand_batch(batch, found, self._expand)
                    cells = dict(zip(read + self._items, batch.cells, strict=True))
                for name in self.partitions.keys() & columns:
                    cells[name] = pa.repeat(pa.scalar(self.partitions[name], pa.string()), len(batch.lines))
                yield batch, cells

    def _place(self, name: str) -> tuple[str, str]:
        """`_locate`, where a path into an expanded list starts at its item."""
        item = next((item for item in self._items if f"{name}.".startswith(f"{item}.")), None)
        return (item, name[len(item) + 1 :]) if item else self._locate(name)

    def _locate(self, name: str) -> tuple[str, str]:
        """A path's column, and the rest of the path."""
        outer, _, inner = name.partition(".")
        is_nested = all(inner.split(".")) and name not in self.columns
        if is_nested and (column := find_column(outer, self.columns)):
            return column, inner
        if self.own.open_ended and not find_column(name, self.columns):
            return outer, inner
        return _required(name, self.columns, self._file), ""

    def _inside(self, cells: pa.Array, path: str) -> pa.Array:
        if not path:
            return cells
        self._connection.register("cells", pa.table({"cell": cells}))
        found = ", ".join(f"cell ->> {sql_text(pointer(route))}" for route in routes(path))
        query = f"SELECT CASE WHEN json_valid(cell) THEN coalesce({found}) END FROM cells"
        return self._connection.sql(query).to_arrow_table().column(0).combine_chunks()

    def _load(self, number: int, side: _SideTable, columns: list[str]) -> None:
        key = _required(side.join.key or side.join.on, side.rows.columns, side.file)
        names, run = ["key", *(f"c{index}" for index in range(len(columns)))], self._connection.execute
        run(f"CREATE OR REPLACE TABLE side_rows ({', '.join(f'{name} VARCHAR' for name in names)})")
        for batch in side.rows.batches([key, *columns]):
            if batch.problems.null_count < len(batch.problems):
                line = batch.lines.filter(batch.problems.is_valid())[0]
                raise AdloomError(
                    f"{side.file.name}, {side.rows.unit} {line}: {batch.problems.drop_null()[0]}"
                )
            self._connection.register("cells", pa.table(batch.cells, names))
            run(f"INSERT INTO side_rows SELECT * REPLACE ({_KEY.format('key')} AS key) FROM cells")
        run(f"CREATE OR REPLACE TABLE side{number} AS SELECT DISTINCT * FROM side_rows WHERE key <> ''")
        run("DROP TABLE side_rows")
        if twice := run(f"SELECT key FROM side{number} GROUP BY key HAVING count(*) > 1 LIMIT 1").fetchone():
            raise AdloomError(f"{side.file.name} has different rows for {key} {quoted(twice[0])}; keep one.")

    def _look_up(self, number: int, keys: pa.Array) -> list[pa.Array]:
        distinct = keys.dictionary_encode(null_encoding="encode")
        places = pa.array(range(len(distinct.dictionary)), pa.int32())
        self._connection.register("keys", pa.table({"key": distinct.dictionary, "place": places}))
        found = self._connection.sql(
            f"SELECT side.* EXCLUDE (key) FROM keys LEFT JOIN side{number} side "
            f"ON side.key = {_KEY.format('keys.key')} ORDER BY place"
        ).to_arrow_table()
        return [column.combine_chunks().take(distinct.indices) for column in found.columns]


def _required(name: str, columns: Sequence[str], file: SourceFile) -> str:
    if column := find_column(name, columns):
        return column
    hint = suggestion(name, columns) or f"; its columns are {quoted(', '.join(columns), 300)}."
    raise UsageError(f"{file.name} has no column {name!r}{hint}{layout_hint(columns)}")


def layout_hint(columns: Sequence[str]) -> str:
    """For a file in which no separator was found."""
    return " If a row has several cells, set `separator`, and `names` for no header." * (len(columns) == 1)


def _find_side(join: Join, file: SourceFile, mapping: Mapping) -> SourceFile:
    for folder in (file.path.parent, mapping.folder):
        found = [path for path in matching_files(join.file, folder) if not path.samefile(file.path)]
        if len(found) > 1:
            raise UsageError(f"the side table {join.file} matches {found[0]} and {found[1]}; name one file.")
        if found:
            return SourceFile(found[0], str(found[0]))
    raise UsageError(f"the side table {join.file} is not beside {file.name} or the mapping; check [[join]].")
