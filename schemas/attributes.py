"""The attributes that a project declares for its ads and its requests, and their types."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, cast

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, field_validator

from adloom.schemas.errors import AdloomError, quoted

AttributeKind = Literal["string", "int", "float", "bool", "string[]", "vector"]

AD_PREFIX = "ad__"
CONTEXT_PREFIX = "context__"
CANDIDATE_PREFIX = "candidate__"
FEATURE_PREFIX = "feature__"
MAX_LIST_LENGTH = 1000
MAX_VECTOR_SIZE = 4096

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_ARROW = {
    "string": pa.string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "string[]": pa.list_(pa.string()),
    # Not a fixed-size list: Parquet readers disagree about null ones.
    "vector": pa.list_(pa.float32()),
}
FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class AttributeType:
    """The declared type of an attribute."""

    kind: AttributeKind
    size: int = 0  # the N of float[N]
    is_text: bool = False  # a string that search, features and models read as words

    def __str__(self) -> str:
        return f"float[{self.size}]" if self.kind == "vector" else "text" if self.is_text else self.kind

    @property
    def arrow(self) -> pa.DataType:
        return _ARROW[self.kind]

    def check(self, value: Any) -> Any:
        """A JSON value as this type. Raises ValueError when it is something else."""
        if value is None:
            return None
        match self.kind:
            case "string":
                return _text(value)
            case "int" if _is_number(value) and -(2**63) <= value < 2**63 and value == int(value):
                return int(value)
            case "float" if _is_number(value):
                return float(value) if abs(value) < 1e308 else None
            case "bool" if isinstance(value, bool):
                return value
            case "string[]" if isinstance(value, list) and len(value) <= MAX_LIST_LENGTH:
                return [_text(item) for item in value]
            case "vector" if isinstance(value, list) and len(value) == self.size:
                if all(_is_number(x) and abs(x) < FLOAT32_MAX and math.isfinite(x) for x in value):
                    return [float(x) for x in value]
        raise ValueError(value)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _text(value: object) -> str:
    # As with ids, an integer means its decimal text.
    if isinstance(value, (str, int)) and not isinstance(value, bool):
        return str(value)
    raise ValueError(value)


@cache
def parse_type(text: str) -> AttributeType:
    if text == "text":
        return AttributeType("string", is_text=True)
    if text in _ARROW and text != "vector":
        return AttributeType(cast(AttributeKind, text))
    match = re.fullmatch(r"float\[(\d+)\]", text)
    if match and 1 <= int(match[1]) <= MAX_VECTOR_SIZE:
        return AttributeType("vector", int(match[1]))
    raise ValueError(
        f"{text!r} is not a type; use string, text, int, float, bool, string[] or float[N] "
        f"with N up to {MAX_VECTOR_SIZE}"
    )


def check_attributes(
    values: Mapping[str, Any], declared: Mapping[str, AttributeType]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a message's attributes into the declared ones, checked, and the undeclared ones."""
    checked, undeclared = {}, {}
    for name, value in values.items():
        if name not in declared:
            undeclared[name] = value
            continue
        try:
            checked[name] = declared[name].check(value)
        except ValueError:
            limit = f" of at most {MAX_LIST_LENGTH}" if declared[name].kind == "string[]" else ""
            raise AdloomError(
                f"attribute {name!r} is declared {declared[name]}{limit} but is {quoted(value)}; "
                "send that type or change the declaration."
            ) from None
    return checked, undeclared


class Attributes(BaseModel):
    """`[attributes.ad]`, `.context` and `.candidate`: each name with the text of its type."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    ad: dict[str, str] = {}
    context: dict[str, str] = {}
    candidate: dict[str, str] = Field(default={}, exclude_if=lambda declared: not declared)

    @field_validator("ad", "context", "candidate")
    @classmethod
    def _check(cls, declared: dict[str, str]) -> dict[str, str]:
        for name in declared:
            if not _NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a valid name; use a letter, then letters, digits and _")
        if len({name.lower() for name in declared}) < len(declared):
            raise ValueError("two names differ only in letter case, which SQL cannot tell apart")
        # Sorted, so that the order of lines in the file changes no schema.
        return {name: str(parse_type(declared[name].strip().lower())) for name in sorted(declared)}

    def __hash__(self) -> int:
        return hash(tuple(tuple(declared.items()) for declared in (self.ad, self.context, self.candidate)))

    @property
    def ad_types(self) -> dict[str, AttributeType]:
        return {name: parse_type(text) for name, text in self.ad.items()}

    @property
    def context_types(self) -> dict[str, AttributeType]:
        return {name: parse_type(text) for name, text in self.context.items()}

    @property
    def candidate_types(self) -> dict[str, AttributeType]:
        return {name: parse_type(text) for name, text in self.candidate.items()}

    @property
    def ad_texts(self) -> list[str]:
        """The columns that a query is matched against."""
        return [AD_PREFIX + name for name, type_ in self.ad_types.items() if type_.is_text]

    def ad_fields(self) -> list[pa.Field]:
        return _fields(AD_PREFIX, self.ad_types)

    def context_fields(self) -> list[pa.Field]:
        return _fields(CONTEXT_PREFIX, self.context_types)

    def candidate_fields(self) -> list[pa.Field]:
        return _fields(CANDIDATE_PREFIX, self.candidate_types)


def _fields(prefix: str, types: Mapping[str, AttributeType]) -> list[pa.Field]:
    return [
        pa.field(prefix + name, type_.arrow, metadata={"type": str(type_)}) for name, type_ in types.items()
    ]
