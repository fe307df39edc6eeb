"""A mapping to start from, written from a file's columns."""

import json
import re
from contextlib import closing

from adloom.offline.importing.files.mapped import MappedFile
from adloom.offline.importing.files.messages import mapped_files
from adloom.offline.importing.files.sources import Paths
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import quoted
from adloom.schemas.fields import FIELDS, MessageKind
from adloom.schemas.settings.mapping import FieldSource, Label, MappingLike

_NEEDED = {"ads": ["ad_id"], "events": ["type", "user_id", "ad_id", "timestamp"]}
_OPTIONS = """
# [time]
# unit = "s"              # or "ms", "us", "ns", "spreadsheet"; by default a number's size decides
# day_first = true        # for dates such as 03/04/2026
# zone = "Europe/Berlin"  # for times that name none; UTC by default

# [expand]                # makes an event of each item, where a row lists the items shown
# column = "items"

# [[join]]                # adds a side table's columns to each row
# file = "users.csv"
# on = "user_id"
"""


def suggest_mapping(
    paths: Paths, kind: MessageKind, attributes: Attributes, mapping: MappingLike = None
) -> str:
    """TOML that says how the first file is read now, with its other columns as lines to uncomment."""
    with closing(mapped_files(paths, kind, attributes, mapping)) as files:
        return _suggestion(next(files), kind)


def _suggestion(file: MappedFile, kind: MessageKind) -> str:
    mapping = file.mapping
    lines = [f"# How adloom reads {quoted(file.file.name)} as {kind}.", "", "[columns]"]
    lines += [_entry(field, source) for field, source in mapping.columns.items()]
    for field in FIELDS[kind]:
        if field not in mapping.columns and field != "attributes":
            needed = "  # needed, and not recognised" if field in _NEEDED.get(kind, []) else ""
            lines.append(f'# {field} = "COLUMN"{needed}')
    if kind == "events":
        lines += ["", "# A row where the column is true also gives an event of that type.", "[labels]"]
        lines += [_entry(type_, label) for type_, label in mapping.labels.items()] or ['# click = "COLUMN"']

    section = "ad" if kind == "ads" else "context"
    lines += ["", f"# To take effect, each also needs its type under [attributes.{section}] in adloom.toml."]
    lines += ["[attributes]", *(_entry(name, source) for name, source in mapping.attributes.items())]
    for column, example in _unused(file).items():
        name = re.sub(r"[^a-z0-9]+", "_", column.lower()).strip("_") or "name"
        lines.append(
            f"# {name} = {_toml(column)}" + (f"  # such as {quoted(example, 40)}" if example else "")
        )

    given = mapping.model_dump(include={"file", "time", "expand", "join"}, exclude_defaults=True)
    for name, values in given.items():
        for table in values if name == "join" else [values]:
            header = "[[join]]" if name == "join" else f"[{name}]"
            lines += ["", header, *(f"{key} = {_toml(value)}" for key, value in table.items())]
    return "\n".join(lines) + "\n" + ("" if given else _OPTIONS)


def _unused(file: MappedFile) -> dict[str, str | None]:
    """Each column that the mapping leaves out, with one of its values."""
    unused = [name for name in file.unused_columns() if name not in file.table.partitions]
    folders = {name: value for name, value in file.table.partitions.items() if name in file.unused_columns()}
    if not unused or (batch := next(file.table.own.batches(unused), None)) is None:
        return dict.fromkeys(unused) | folders
    examples = (next(iter(cells.drop_null()[:1].to_pylist()), None) for cells in batch.cells)
    return dict(zip(unused, examples, strict=True)) | folders


def _entry(name: str, source: FieldSource | Label) -> str:
    values = source.model_dump(exclude_defaults=True)
    if isinstance(names := values.get("column"), tuple) and len(names) == 1:
        values["column"] = names[0]
    return f"{_key(name)} = {_toml(values['column'] if list(values) == ['column'] else values)}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
