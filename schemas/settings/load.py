"""Reading settings: flags beat ADLOOM_* variables, which beat adloom.toml."""

import json
import logging
import os
import tomllib
from collections import abc
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError

from adloom.schemas.errors import UsageError, suggestion
from adloom.schemas.settings.mapping import Mapping, MappingLike
from adloom.schemas.settings.project import Settings
from adloom.schemas.text import decode_text

SETTINGS_FILE = "adloom.toml"
_PREFIX = "ADLOOM_"
# Read by the local broker and the test fixtures, not by a project.
_OTHER_VARIABLES = ("ADLOOM_TEST_", "ADLOOM_CACHE_DIR")

log = logging.getLogger(__name__)

SettingPath = tuple[str, ...]


def load_settings(folder: str | Path = ".", overrides: abc.Mapping[str, Any] | None = None) -> Settings:
    """The settings of the project in `folder`. `overrides` has dotted names, such as "kafka.brokers"."""
    root = Path(folder).absolute()
    if not root.is_dir():
        raise UsageError(f"{folder} is not a folder; make a project with `adloom init {folder}`.")
    file = root / SETTINGS_FILE
    values = read_toml(file) if file.exists() else {}
    if "root" in values:
        raise UsageError(f"{file}: unknown setting 'root'; choose the project's folder with -C.")

    sources: dict[SettingPath, str] = {}
    for variable, place, value in _from_environment():
        _put(values, place, value)
        sources[place] = variable
    for name, value in (overrides or {}).items():
        if value is not None:
            place = tuple(name.split(".", 2))  # librdkafka's own names have dots in them
            _put(values, place, value)
            sources[place] = "the call"
    try:
        return Settings.model_validate(values | {"root": root}, context={"root": root})
    except ValidationError as error:
        place, problem = describe_error(error, Settings)
        # Settings that disagree are the fault of their section, and may come from several places.
        named = [source for at, source in sources.items() if at[:1] == place and at[-1] in problem]
        where = sources.get(place[:2]) or " or ".join(dict.fromkeys(named)) or file
        raise UsageError(f"{where}: {problem}") from None


def load_mapping(mapping: MappingLike) -> Mapping:
    """The mapping in a TOML file. None gives the one that recognises columns by their names."""
    if mapping is None or isinstance(mapping, Mapping):
        return mapping or Mapping()
    file = Path(mapping)
    try:
        return Mapping.model_validate(read_toml(file) | {"folder": file.absolute().parent})
    except ValidationError as error:
        raise UsageError(f"{file}: {describe_error(error, Mapping)[1]}") from None


def read_toml(file: Path) -> dict[str, Any]:
    """A TOML file, in any encoding and line ending that an editor saves."""
    try:
        text = decode_text(file.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        lookalike = next((c for c in "\u201c\u201d\u2018\u2019\u00a0" if c in text), None)
        hint = f"; replace each {lookalike!r} with a plain quote or space" if lookalike else ""
        raise UsageError(f"{file} is not valid TOML: {error}{hint}.") from None


def describe_error(error: ValidationError, model: type[BaseModel]) -> tuple[SettingPath, str]:
    """The place of the first fault, and a sentence about it."""
    fault = error.errors()[0]
    place = tuple(str(part) for part in fault["loc"])
    name = ".".join(place)
    if fault["type"] == "extra_forbidden":
        known = [".".join(other) for other, _ in _settings(model, sections=True)]
        elsewhere = [other for other in known if other.endswith(f".{place[-1]}") or other == place[-1]]
        hint = f"; did you mean {elsewhere[0]!r}?" if elsewhere else suggestion(name, known)
        return place, f"unknown setting {name!r}{hint or '; remove it.'}"
    message = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return place, f"{name}: {message[:1].lower()}{message[1:]}." if name else f"{message}."


def _settings(
    model: type[BaseModel], sections: bool = False, within: SettingPath = ()
) -> Iterator[tuple[SettingPath, Any]]:
    for name, field in model.model_fields.items():
        place, annotation = (*within, field.alias or name), field.annotation
        is_section = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        if place != ("root",) and (sections or not is_section):
            yield place, annotation
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield from _settings(annotation, sections, place)


def _from_environment() -> Iterator[tuple[str, SettingPath, Any]]:
    known = {_PREFIX + "_".join(place).upper(): (place, type_) for place, type_ in _settings(Settings)}
    for variable, text in sorted(os.environ.items()):
        if not variable.startswith(_PREFIX) or variable.startswith(_OTHER_VARIABLES):
            continue
        if (found := known.get(variable.replace("__", "_"))) is None:
            log.warning("%s is not a setting and is ignored%s", variable, suggestion(variable, known))
            continue
        place, type_ = found
        yield variable, place, _parse(variable, text, type_)


def _parse(variable: str, text: str, type_: Any) -> Any:
    container = get_origin(type_)
    if container not in (tuple, list, dict):
        return text
    if container is not dict and not text.lstrip().startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    try:
        return json.loads(text)
    except ValueError:
        raise UsageError(f"{variable} is not valid JSON; write a JSON list or object.") from None


def _put(values: dict[str, Any], place: SettingPath, value: Any) -> None:
    for name in place[:-1]:
        values = values.setdefault(name, {})
        if not isinstance(values, dict):
            raise UsageError(f"{SETTINGS_FILE}: {name} must be a section; write [{name}].")
    held = values.get(place[-1])
    values[place[-1]] = held | value if isinstance(held, dict) and isinstance(value, dict) else value
