"""One file read through its mapping: each row as a JSON message, or with the reason why it is not one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.duck import sql_text
from adloom.offline.importing.files.change_rows import ChangeRows
from adloom.offline.importing.files.joined import JoinedRows, layout_hint
from adloom.offline.importing.files.json_rows import JsonRows
from adloom.offline.importing.files.names import expected_names, find_column, missing_field, recognise
from adloom.offline.importing.files.rows import CellBatch, readable
from adloom.offline.importing.files.sources import SourceFile
from adloom.schemas.attributes import Attributes
from adloom.schemas.erasure.record import ERASED
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.errors import AdloomError, UsageError, quoted
from adloom.schemas.fields import FIELDS, MessageKind
from adloom.schemas.mapping.cells import LITERAL_CELLS, Cells, Converted, as_cell, join_mark
from adloom.schemas.mapping.changes import DELETED, ID_FIELDS, TRUE_MARKS
from adloom.schemas.mapping.mapper import ITEM_NUMBER
from adloom.schemas.mapping.numbers import Ambiguous
from adloom.schemas.money_fields import near_miss
from adloom.schemas.settings.mapping import FieldSource, Label, Mapping

LABEL_TYPE = pa.struct([("happened", pa.bool_()), ("timestamp", pa.int64()), ("value", pa.float64())])
_LABEL_PARTS = {"column": "bool", "timestamp": "time", "value": "float"}


class RefusedRow(NamedTuple):
    """A row that is not a message. `place` is such as "line 7", and `text` is the row."""

    file: str
    place: str
    reason: str
    text: str

    def __str__(self) -> str:
        return f"{self.file}, {self.place}: {self.reason}"

    def without(self, erased: ErasedUsers) -> "RefusedRow":
        """A row has no known form, so one that names an erased user goes whole."""
        is_theirs = erased.are_in(self.text.encode()) or erased.redact(self.reason) != self.reason
        row = self._replace(reason=ERASED, text="") if is_theirs else self
        return row._replace(file=erased.redact(self.file))


@dataclass(frozen=True)
class MappedBatch:
    """Rows, with their typed `fields` and `attributes`, and a LABEL_TYPE array for each label."""

    rows: CellBatch
    fields: dict[str, pa.Array]
    attributes: dict[str, pa.Array]
    labels: dict[str, pa.Array]
    others: dict[str, pa.Array]  # the text of further columns that were asked for


class _Target(NamedTuple):
    """A field, attribute or part of a label, with its type and source."""

    section: str  # "columns", "attributes" or a part of a label
    name: str
    type: str
    source: FieldSource


class MappedFile:
    """A file with its mapping, which its columns' names complete."""

    def __init__(
        self,
        file: SourceFile,
        kind: MessageKind,
        attributes: Attributes,
        mapping: Mapping,
        connection: duckdb.DuckDBPyConnection,
    ) -> None:
        self.file, self._kind = file, kind
        self._encoder = connection.cursor()  # of its own, since another thread may be reading the next batch
        self.table = JoinedRows(file, kind, mapping, expected_names(kind, mapping, attributes), connection)
        self.mapping = recognise(kind, mapping, self.table.columns, attributes, self.table.partitions)
        self.attribute_types = self.mapping.attribute_types(kind, attributes)
        self._cells = Cells(mapping, self.table.own.separator)

    @property
    def is_native(self) -> bool:
        """Whether the rows are JSON messages as they stand."""
        unchanged = all(
            source == FieldSource(column=(name,)) and name in self.table.own.columns
            for name, source in self.mapping.columns.items()
        )
        return isinstance(self.table.own, JsonRows) and unchanged and not self.mapping.attributes

    @property
    def messages_as_sent(self) -> JsonRows | None:
        """The file's reader, if intake would make the same of its rows as they stand."""
        if isinstance(own := self.table.own, ChangeRows):
            return own.envelopes if isinstance(own.envelopes, JsonRows) else None
        return own if self.is_native and isinstance(own, JsonRows) else None

    def require(self, field: str | None) -> None:
        if field and field not in self.mapping.columns and self.table.own.columns:
            columns = quoted(", ".join(self.table.columns), 300)
            raise UsageError(
                f"{self.file.name} has no column for {field} among {columns}; "
                "name one under [columns] in a mapping, which `adloom import --suggest` starts."
                + layout_hint(self.table.own.columns)
            )

    def batches(self, others: Sequence[str] = ()) -> Iterator[MappedBatch]:
        if not self.is_native:
            self.require(missing_field(self._kind, self.mapping))
            self._refuse_near_misses()
        targets = self._targets()
        paths = [name for target in targets for name in target.source.paths]
        names = list(dict.fromkeys([*paths, *others, *self._marks()]))
        if not self.table.own.columns and not isinstance(self.table.own, JsonRows):
            return
        for batch in self.table.batches(names):
            cells = dict(zip(names, batch.cells, strict=True))
            null = self.mapping.file.named_null
            texts = [_text(target, cells, len(batch.lines), null) for target in targets]
            mapped = self._mapped(batch, targets, texts, *(cells[name] for name in self._marks()))
            yield replace(mapped, others={name: cells[name] for name in others})

    def messages(self, batch: MappedBatch) -> pa.Array:
        """Each row as JSON."""
        fields, attributes = batch.fields, batch.attributes
        columns = {f"a{index}": values for index, values in enumerate(attributes.values())}
        self._encoder.register("typed", pa.table({"line": batch.rows.lines} | columns | fields))
        types = FIELDS[self._kind]
        members = {
            name: f'"{name}"::JSON' if types[name] in ("json", "items") else f'"{name}"' for name in fields
        }
        if attributes:
            # A merge drops the nulls, so an empty cell is an attribute that the row lacks.
            base = "coalesce(attributes, '{}')" if "attributes" in fields else "'{}'"
            mapped = _json_object(dict(zip(attributes, columns, strict=True)))
            members["attributes"] = f"json_merge_patch({base}, {mapped})"
        query = f"SELECT encode({_json_object(members)}::VARCHAR) FROM typed"
        return self._encoder.sql(query).to_arrow_table().column(0).combine_chunks()

    def ids(self, cells: pa.Array) -> pa.Array:
        """Cells as ids, and null where one is none."""
        ids, _ = self._cells.convert(cells, "id", FieldSource())
        return ids

    def unused_columns(self) -> list[str]:
        columns = [*self.table.own.columns, *self.table.partitions]
        names = [*self.mapping.named_columns(), *(join.on for join in self.mapping.join), *self._marks()]
        used = {find_column(name, columns) or find_column(name.split(".")[0], columns) for name in names}
        return [column for column in columns if column not in used and columns.count(column) == 1]

    def refused(self, batch: CellBatch, index: int, reason: str) -> RefusedRow:
        place = f"{self.table.own.unit} {batch.lines[index]}"
        return RefusedRow(self.file.name, place, reason, readable(batch.text(index)))

    def skipped_lines(self) -> list[str]:
        """Titles, totals and the like, once the file has been read."""
        lines = sorted(self.table.own.skipped.items())
        return [f"{self.file.name}, line {line}: {quoted(readable(text), 200)}" for line, text in lines]

    def _marks(self) -> list[str]:
        """The column, if any, that marks deleted rows or numbers a row's items."""
        if self.mapping.expand and self.mapping.numbers_event_ids:
            return [self.mapping.expand.number or ITEM_NUMBER]
        return [DELETED] if self._kind in ID_FIELDS and DELETED in self.table.columns else []

    def _refuse_near_misses(self) -> None:
        columns = self.table.own.columns
        unused = self.unused_columns() + sorted({column for column in columns if columns.count(column) > 1})
        if reason := near_miss(self._kind, unused, self.mapping.columns):
            raise UsageError(
                f"{self.file.name}: {reason} Name it under [columns] in a mapping, with `scale = 1e6` "
                f"for whole units. No field takes the columns {quoted(', '.join(unused), 300)}."
            )

    def _targets(self) -> list[_Target]:
        fields, mapping = FIELDS[self._kind], self.mapping
        # A field that the first rows lack may still come later.
        unseen = {name: FieldSource(column=(name,)) for name in fields if self.table.own.open_ended}
        targets = [
            _Target("columns", n, fields[n], source) for n, source in (unseen | mapping.columns).items()
        ]
        targets += [
            _Target("attributes", n, t, mapping.attributes[n]) for n, t in self.attribute_types.items()
        ]
        for name, label in mapping.labels.items():
            for part, type_ in _LABEL_PARTS.items():
                if column := getattr(label, part):
                    targets.append(_Target(part, name, type_, FieldSource(column=(column,))))
        return targets

    def _mapped(
        self, batch: CellBatch, targets: list[_Target], texts: list[pa.Array], mark: pa.Array | None = None
    ) -> MappedBatch:
        deleted = None
        if mark is not None and self._kind in ID_FIELDS:
            # A deleted row's other columns may be junk.
            deleted, kept = (
                pc.is_in(pc.utf8_lower(mark), pa.array(TRUE_MARKS)),
                (ID_FIELDS[self._kind], "timestamp"),
            )
            texts = [
                text if target.name in kept else pc.if_else(deleted, None, text)
                for target, text in zip(targets, texts, strict=True)
            ]
        for target, text in zip(targets, texts, strict=True):
            if target.source.paths:
                self._cells.learn(text, target.type)
        values: dict[str, dict[str, pa.Array]] = {key: {} for key in ("columns", "attributes", *_LABEL_PARTS)}
        problems = batch.problems
        for target, text in zip(targets, texts, strict=True):
            values[target.section][target.name], reasons = self._convert(batch, target, text)
            if reasons.null_count < len(reasons):
                name = " and ".join(target.source.paths or [target.name])
                problems = pc.coalesce(problems, pc.binary_join_element_wise(f"{name}: ", reasons, ".", ""))
        labels = {name: _label(name, label, values) for name, label in self.mapping.labels.items()}
        fields, attributes = values["columns"], values["attributes"]
        if deleted is not None:
            fields["status"] = pc.if_else(
                deleted, "deleted", fields.get("status", pa.scalar(None, pa.string()))
            )
        elif mark is not None and "event_id" in fields:
            numbered = pc.binary_join_element_wise(fields["event_id"], mark, "#")
            fields["event_id"] = pc.coalesce(numbered, fields["event_id"])
        if "bid_micros" in fields and not self.table.own.open_ended:
            problems = pc.coalesce(problems, _missing_bids(fields))
        return MappedBatch(replace(batch, problems=problems), fields, attributes, labels, {})

    def _convert(self, batch: CellBatch, target: _Target, text: pa.Array) -> Converted:
        source = target.source
        cells = self._cells if source.paths else LITERAL_CELLS
        is_clean = batch.problems.null_count == len(text)
        sound = text if is_clean else pc.if_else(batch.problems.is_null(), text, None)
        try:
            values, reasons = cells.convert(sound, target.type, source)
        except Ambiguous as error:
            index = max(pc.index(text, error.cell).as_py(), 0)
            raise AdloomError(str(self.refused(batch, index, f"{error}."))) from None
        if source.default is None:
            return values, reasons
        written = pa.array([as_cell(source.default)])
        default, reason = LITERAL_CELLS.convert(written, target.type, FieldSource())
        if reason[0].is_valid:
            raise UsageError(f"in the mapping, the default of {target.name}: {reason[0]}.")
        return pc.coalesce(values, default[0]), reasons


def _missing_bids(fields: dict[str, pa.Array]) -> pa.Array:
    """An empty cell must not become the default bid. An ad that is stopped needs none."""
    missing = fields["bid_micros"].is_null()
    if "status" in fields:
        missing = pc.and_(missing, pc.equal(fields["status"].fill_null("active"), "active"))
    reason = "bid_micros: the cell is empty; fill it in, or give a `default` in the mapping."
    return pc.if_else(missing, reason, pa.scalar(None, pa.string()))


def _json_object(members: dict[str, str]) -> str:
    return f"json_object({', '.join(f'{sql_text(name)}, {value}' for name, value in members.items())})"


def _text(target: _Target, cells: dict[str, pa.Array], rows: int, null: tuple[str, ...]) -> pa.Array:
    """The text that a target's source gives in each row."""
    source = target.source
    if not source.paths:
        text = str(source.value) if isinstance(source.value, bool) else as_cell(source.value)
        return pa.repeat(pa.scalar(None if source.value is None else text, pa.string()), rows)
    found = [cells[path] for path in source.paths]
    if null := source.null_values(null):
        found = [pc.if_else(pc.is_in(each, pa.array(null)), None, each) for each in found]
    if len(found) == 1 or source.first:
        return pc.coalesce(*found)
    mark = join_mark(target.type)
    joined = pc.binary_join_element_wise(*found, mark, null_handling="replace")
    return pc.if_else(pc.equal(joined, mark * (len(found) - 1)), None, joined)


def _label(name: str, label: Label, values: dict[str, dict[str, pa.Array]]) -> pa.Array:
    happened = values["column"][name] if label.column else values["timestamp"][name].is_valid()
    rest = [values[f.name].get(name, pa.nulls(len(happened), f.type)) for f in list(LABEL_TYPE)[1:]]
    return pa.StructArray.from_arrays([happened.fill_null(False), *rest], fields=list(LABEL_TYPE))
