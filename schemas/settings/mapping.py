"""A mapping: how a file's columns, or a topic's messages, become adloom's fields."""

import codecs
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError, quoted, suggestion
from adloom.schemas.fields import ATTRIBUTE, FIELDS, MessageKind, declared_types
from adloom.schemas.settings.section import Section
from adloom.schemas.times import parse_time


def _optional(default: Any = None) -> Any:
    """A key that a dump has only where it is set. Stored imports know their mapping by its dump."""
    return Field(default=default, exclude_if=lambda value: value == default)


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not an encoding; use one such as cp1252 or shift_jis") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_check_encoding)]
Separator = Annotated[str, Field(pattern=r'^[^"\r\n]+$')]
Unit = Literal["s", "ms", "us", "ns"]
Names = Annotated[tuple[str, ...], Field(min_length=1)]


class FileOptions(Section):
    """`[file]`: how rows and cells are written. Each is found from the file where it is not set."""

    separator: Separator | None = None
    quotes: bool | None = _optional()  # whether a cell in double quotes may hold separators and line ends
    encoding: Encoding | None = None
    decimal: Literal[".", ","] | None = None
    header_line: Annotated[int, Field(ge=1)] | None = None
    names: Names | None = None  # of the columns, where the file has no header
    null: tuple[str, ...] = ("NULL", "\\N")

    @property
    def named_null(self) -> tuple[str, ...]:
        """The values of `null` that hold in every format. The defaults are for CSV, which has no null."""
        return self.null if "null" in self.model_fields_set else ()


class TimeOptions(Section):
    """`[time]`: how every time is written."""

    unit: Literal[Unit, "m", "h", "d", "spreadsheet"] | None = None
    origin: int | None = _optional()  # the time that numbers count from
    format: str | None = None
    day_first: bool | None = None
    zone: str = "UTC"

    @field_validator("origin", mode="before")
    @classmethod
    def _as_time(cls, given: Any) -> int | None:
        try:
            return None if given is None else parse_time(str(given) if isinstance(given, date) else given)
        except AdloomError:
            raise ValueError(f"{quoted(given)} is not a time; write it like 2026-01-31T12:00:00Z") from None

    @model_validator(mode="after")
    def _counts_in_a_unit(self) -> Self:
        if self.origin is not None and (self.unit in (None, "spreadsheet") or self.format):
            raise ValueError(
                'with `origin`, set the `unit` that times count in, such as "s", and no `format`'
            )
        return self

    @field_validator("zone")
    @classmethod
    def _is_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"{name!r} is not a time zone; use a name such as Europe/Berlin") from None
        return name


class FieldSource(Section):
    """Where one field comes from, and how it is read. With no `column`, `first` or `value`, its own name."""

    column: Names | None = None  # several are joined into one text
    first: Names | None = _optional()  # the first of these that is set
    value: Any = None
    null: tuple[str, ...] = _optional(())
    split: Annotated[str, Field(min_length=1)] | None = None
    item: Annotated[int, Field(ge=1)] | None = None  # one item of the list, counted from 1
    values: dict[str, Any] = Field(default_factory=dict)
    scale: float = 1
    default: Any = _optional()

    @property
    def paths(self) -> tuple[str, ...]:
        return self.column or self.first or ()

    @property
    def is_joined(self) -> bool:
        return len(self.column or ()) > 1

    @property
    def has_origin(self) -> bool:
        """Whether it says where the value comes from."""
        return bool(self.paths) or self.value is not None

    def null_values(self, common: tuple[str, ...]) -> tuple[str, ...]:
        """The cells that count as not set, given those that do so in every column."""
        return (*self.null, *common, *([""] if self.first else []))

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.column, self.first, self.value)) > 1:
            raise ValueError("give only one of a column, `first` and a constant value")
        return self


def _long_form(given: Any) -> Any:
    given = {"column": given} if isinstance(given, str | list | tuple) else given
    if isinstance(given, FieldSource):
        return given
    if not isinstance(given, dict) or not given:
        raise ValueError(f"write a column's name in quotes, or a constant as {{ value = {given} }}")
    return given | {"column": [given["column"]]} if isinstance(given.get("column"), str) else given


SourceEntry = Annotated[
    FieldSource, BeforeValidator(_long_form, json_schema_input_type=str | list[str] | FieldSource)
]


class Label(Section):
    """A further event that a row stands for, where `column` is true or, without one, `timestamp` is set."""

    column: str | None = None
    timestamp: str | None = None
    value: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.column is None and self.timestamp is None:
            raise ValueError("give the label's column or its timestamp column")
        return self


class Join(Section):
    """A side table whose columns are added to each row that has its `key` in the column `on`."""

    file: str
    on: str
    key: str | None = None
    encoding: Encoding | None = None
    separator: Separator | None = _optional()
    names: Names | None = _optional()


class Expand(Section):
    """`[expand]`: a row gives one event for each item of a list. A list's path then means that item."""

    column: Names  # several lists are walked side by side
    split: Annotated[str, Field(min_length=1)] | None = None
    number: str | None = None  # the name of a new column, which counts the items from 1

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return given if isinstance(given, cls) else _long_form(given)

    def varies(self, path: str) -> bool:
        """Whether the path's value is an item's own, and not the whole row's."""
        return path == self.number or any(f"{path}.".startswith(f"{each}.") for each in self.column)


class Mapping(Section):
    """A mapping file, or `[intake.mapping.TOPIC]`."""

    # Short forms, by field or `attributes.NAME`. They are merged into the keys below, which alone are read.
    fields: dict[str, SourceEntry] = Field(default={}, exclude=True)
    values: dict[str, dict[str, Any]] = Field(default={}, exclude=True)
    defaults: dict[str, Any] = Field(default={}, exclude=True)
    time_unit: Unit = Field(default="ms", exclude=True)

    file: FileOptions = FileOptions()
    time: TimeOptions = TimeOptions()
    columns: dict[str, SourceEntry] = Field(default={}, validate_default=True)
    attributes: dict[str, SourceEntry] = Field(default={}, validate_default=True)
    labels: dict[str, Label] = Field(default={})
    join: tuple[Join, ...] = ()
    expand: Expand | None = _optional()
    folder: Path = Field(default=Path(), exclude=True)  # of the mapping file, where side tables may be

    def model_post_init(self, _: Any) -> None:
        # A child process is sent the keys that are set, and must not merge the short forms again.
        self.model_fields_set.difference_update({"fields", "values", "defaults", "time_unit"})
        self.model_fields_set.update({"time", "columns", "attributes"})

    @property
    def sources(self) -> dict[str, FieldSource]:
        """`columns`, then `attributes` as `attributes.NAME`."""
        return self.columns | {ATTRIBUTE + name: source for name, source in self.attributes.items()}

    def named_columns(self) -> list[str]:
        """Every path that the mapping names, once."""
        names = [path for source in self.sources.values() for path in source.paths]
        names += self.expand.column if self.expand else ()
        for label in self.labels.values():
            names += [name for name in (label.column, label.timestamp, label.value) if name]
        return list(dict.fromkeys(names))

    def paths(self, field: str) -> tuple[str, ...]:
        """Where a field is looked for."""
        return self.columns.get(field, FieldSource()).paths or (field,)

    @property
    def numbers_event_ids(self) -> bool:
        """Whether a row's events would share its id, so that each gets `#` and its item's number."""
        return self.expand is not None and not any(map(self.expand.varies, self.paths("event_id")))

    def attribute_types(self, kind: MessageKind, attributes: Attributes) -> dict[str, str]:
        """How each mapped attribute is read. An undeclared one is text, or a list where it is split."""
        declared = {name: type_.kind for name, type_ in declared_types(kind, attributes).items()}
        return {
            name: declared.get(name) or ("string[]" if source.split and not source.item else "string")
            for name, source in self.attributes.items()
        }

    def check(self, kind: MessageKind) -> None:
        """Raise ValueError if it fills what this kind of message does not have."""
        for field in self.columns:
            if field not in FIELDS[kind]:
                hint = suggestion(field, FIELDS[kind]) or "; an attribute goes under [attributes]."
                raise ValueError(f"{kind} have no field {quoted(field)}{hint}")
        if self.labels and kind != "events":
            raise ValueError(f"[labels] make events; remove them to read {kind}.")
        if self.expand and kind != "events":
            raise ValueError(f"[expand] makes events; remove it to read {kind}.")

    @field_validator("fields", "values", "defaults", mode="before")
    @classmethod
    def _dot_attributes(cls, table: Any) -> Any:
        """TOML reads an unquoted `attributes.country` as a table."""
        if isinstance(table, dict) and isinstance(nested := table.get("attributes"), dict):
            rest = {name: value for name, value in table.items() if name != "attributes"}
            return rest | {ATTRIBUTE + name: value for name, value in nested.items()}
        return table

    @model_validator(mode="before")
    @classmethod
    def _merge_unit(cls, given: Any) -> Any:
        """`time_unit` and `[time] unit` are one setting, and either gives both."""
        time = given.get("time", {}) if isinstance(given, dict) else None
        time = time.model_dump(exclude_unset=True) if isinstance(time, TimeOptions) else time
        if not isinstance(time, dict) or (unit := given.get("time_unit", time.get("unit"))) not in get_args(
            Unit
        ):
            return given
        if time.get("unit") not in (None, unit):
            raise ValueError("`unit` and `time_unit` differ; keep one")
        return given | {"time_unit": unit, "time": time | {"unit": unit}}

    @field_validator("columns", "attributes")
    @classmethod
    def _merge_sources(cls, sources: dict[str, FieldSource], info: ValidationInfo) -> dict[str, FieldSource]:
        def entries(key: str) -> list[tuple[str, Any]]:
            return [
                (target.removeprefix(ATTRIBUTE), entry)
                for target, entry in info.data.get(key, {}).items()
                if target.startswith(ATTRIBUTE) == (info.field_name == "attributes")
            ]

        if twice := [name for name, _ in entries("fields") if name in sources]:
            raise ValueError(f"{quoted(twice[0])} is also under `fields`; keep one")
        merged = sources | dict(entries("fields"))
        for key, part in (("values", "values"), ("defaults", "default")):
            for name, entry in entries(key):
                merged[name] = merged.get(name, FieldSource()).model_copy(update={part: entry})
        return merged


MappingLike = Mapping | Path | str | None
