"""`adloom init`."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from adloom.cli import common
from adloom.cli.common import Json, emit
from adloom.schemas.errors import AdloomError

app = typer.Typer()

_TEMPLATES = (
    "adloom.toml",
    "features.py",
    "ads.jsonl",
    "campaigns.jsonl",
    "events.jsonl",
    "requests.jsonl",
    "recording.jsonl",
)
_NEXT_STEPS = """\
Made a project in {folder}. There, run:
  adloom broker                        # a local Kafka, in one terminal
  adloom run                           # the pipeline, in another
  adloom produce campaigns campaigns.jsonl
  adloom produce ads ads.jsonl
  adloom produce events events.jsonl
  adloom produce requests requests.jsonl
  adloom consume results --from-beginning --max 2
With no broker: adloom replay recording.jsonl"""


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the project.")] = Path(),
    as_json: Json = False,
) -> None:
    """Write a new project: settings, features, a signing key and small sample files."""
    from adloom.schemas.decisions import new_key
    from adloom.schemas.settings.auction import KEY_FILE

    folder = common.options.folder / folder
    contents = {name: (files("adloom.cli") / "template" / name).read_text() for name in _TEMPLATES}
    contents[KEY_FILE] = new_key() + "\n"
    if taken := [name for name in contents if (folder / name).exists()]:
        raise AdloomError(f"{folder / taken[0]} exists already; choose a folder that holds no project.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in contents.items():
        mode = 0o600 if name == KEY_FILE else 0o666
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            file.write(text)
    with (folder / ".gitignore").open("a") as ignored:
        ignored.write(f"\n# adloom\n/data/\n/.kafka/\n/{KEY_FILE}\n")
    if as_json:
        emit({"folder": str(folder), "files": list(contents)})
    else:
        print(_NEXT_STEPS.format(folder=folder))
