"""JSON Schemas of the messages. `python -m adloom.schemas.json_schemas FOLDER` writes them."""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from adloom.schemas.messages import EVENT_SUBJECTS, INPUTS, DeadLetter, Request, Result, Retrieval

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_OTHERS = {"requests": Request, "retrievals": Retrieval, "results": Result, "dead-letters": DeadLetter}
EVENT_HAS_A_SUBJECT = {
    "anyOf": [
        {"required": [name], "properties": {name: {"not": {"type": "null"}}}} for name in EVENT_SUBJECTS
    ]
}


def json_schemas() -> dict[str, dict[str, Any]]:
    """Each topic's schema: shape and ranges. Declared attributes and times are intake's to check."""
    types = {**{str(kind): type_ for kind, type_ in INPUTS.items()}, **_OTHERS}
    schemas = {topic: {"$schema": _DIALECT, **msgspec.json.schema(type_)} for topic, type_ in types.items()}
    schemas["events"] |= EVENT_HAS_A_SUBJECT
    return schemas


def write_json_schemas(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for topic, schema in json_schemas().items():
        (folder / f"{topic}.json").write_text(json.dumps(schema, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m adloom.schemas.json_schemas FOLDER")
    write_json_schemas(Path(sys.argv[1]))
