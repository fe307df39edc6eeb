"""A mapping file: how the columns of a file become the fields of messages."""

import codecs
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from adloom.schemas.errors import UsageError
from adloom.schemas.settings.load import describe_error, read_toml
from adloom.schemas.settings.section import Section


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not an encoding; use one such as cp1252 or shift_jis") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_check_encoding)]
Names = Annotated[tuple[str, ...], Field(min_length=1)]


class FileOptions(Section):
    """`[file]`. Each is found from the file where it is not set."""

    separator: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    encoding: Encoding | None = None
    decimal: Literal[".", ","] | None = None
    header_line: Annotated[int, Field(ge=1)] | None = None
    names: Names | None = None  # of the columns, where the file has no header
    null: tuple[str, ...] = ("NULL", "\\N")


class TimeOptions(Section):
    """`[time]`: how every time in the file is written."""

    unit: Literal["s", "ms", "us", "ns", "spreadsheet"] | None = None
    format: str | None = None
    day_first: bool | None = None
    zone: str = "UTC"

    @field_validator("zone")
    @classmethod
    def _is_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"{name!r} is not a time zone; use a name such as Europe/Berlin") from None
        return name


class FieldSource(Section):
    """Where one field comes from: a column, several joined into one text, or a constant `value`."""

    column: Names | None = None
    value: Any = None
    values: dict[str, str] = Field(default_factory=dict)
    split: Annotated[str, Field(min_length=1)] | None = None
    item: Annotated[int, Field(ge=1)] | None = None  # one item of the list, counted from 1
    scale: float = 1

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        given = {"column": given} if isinstance(given, str | list | tuple) else given
        if not isinstance(given, dict):
            raise ValueError(f"write a column's name in quotes, or a constant as {{ value = {given} }}")
        return given | {"column": [given["column"]]} if isinstance(given.get("column"), str) else given

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.column is None) == (self.value is None):
            raise ValueError("give either a column or a constant value")
        return self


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


class Mapping(Section):
    """`folder` is where the mapping was read from, and one place where side tables are looked for."""

    file: FileOptions = FileOptions()
    time: TimeOptions = TimeOptions()
    columns: dict[str, FieldSource] = Field(default_factory=dict)
    attributes: dict[str, FieldSource] = Field(default_factory=dict)
    labels: dict[str, Label] = Field(default_factory=dict)
    join: tuple[Join, ...] = ()
    folder: Path = Field(default=Path(), exclude=True)

    def named_columns(self) -> list[str]:
        """Every column that the mapping names, once."""
        fields = (*self.columns.values(), *self.attributes.values())
        names = [name for field in fields for name in field.column or ()]
        for label in self.labels.values():
            names += [name for name in (label.column, label.timestamp, label.value) if name]
        return list(dict.fromkeys(names))


MappingLike = Mapping | Path | str | None


def load_mapping(mapping: MappingLike) -> Mapping:
    """The mapping in a TOML file. None gives the one that recognises columns by their names."""
    if mapping is None or isinstance(mapping, Mapping):
        return mapping or Mapping()
    file = Path(mapping)
    try:
        return Mapping.model_validate(read_toml(file) | {"folder": file.absolute().parent})
    except ValidationError as error:
        raise UsageError(f"{file}: {describe_error(error, Mapping)[1]}") from None
