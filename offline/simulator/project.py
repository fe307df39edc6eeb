"""A whole simulated project in one call."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from adloom.offline.simulator.export import json_lines
from adloom.offline.simulator.traffic import Simulator
from adloom.schemas.attributes import Attributes
from adloom.schemas.decisions import new_key
from adloom.schemas.errors import UsageError
from adloom.schemas.settings import Settings, load_settings
from adloom.schemas.settings.auction import KEY_FILE
from adloom.schemas.settings.load import SETTINGS_FILE

FEATURES = Path(__file__).with_name("features.py")


def make_project(
    folder: str | Path,
    sim: Simulator | None = None,
    impressions: int = 60_000,
    overrides: Mapping[str, Any] | None = None,
    **traffic: Any,
) -> Settings:
    """Write a project with ads.jsonl, campaigns.jsonl and events.jsonl, and import its history.

    Imported ads are not served: send the ads and the campaigns too. `overrides` apply to the settings
    returned, as in `load_settings`, and are not written to the file. In place of `sim`, `traffic` may give
    the arguments of one, such as `flares=0.5, days=4`.
    """
    from adloom.offline.importing import import_files

    if sim and traffic:
        raise UsageError(f"make_project got a simulator and {', '.join(traffic)}; pass those to Simulator.")
    root, sim = Path(folder), sim or Simulator(**traffic)
    for name in (SETTINGS_FILE, "features.py", KEY_FILE):
        if (root / name).exists():
            raise UsageError(f"{root / name} exists already; choose an empty folder.")
    root.mkdir(parents=True, exist_ok=True)
    (root / SETTINGS_FILE).write_text(_settings_text(sim.attributes))
    (root / KEY_FILE).touch(0o600)
    (root / KEY_FILE).write_text(new_key() + "\n")
    shutil.copyfile(FEATURES, root / "features.py")
    _write(root / "ads.jsonl", [sim.ads()])
    _write(root / "campaigns.jsonl", [sim.campaigns()])
    _write(root / "events.jsonl", sim.history(impressions))

    settings = load_settings(root, overrides)
    if impressions:
        import_files(settings, "ads", [root / "ads.jsonl"], None)
        import_files(settings, "events", [root / "events.jsonl"], None)
    return settings


def _settings_text(attributes: Attributes) -> str:
    lines = ['data_dir = "data"', 'features = "features.py"']
    for section, declared in attributes.model_dump().items():
        lines += ["", f"[attributes.{section}]", *(f'{name} = "{type_}"' for name, type_ in declared.items())]
    return "\n".join(lines) + "\n"


def _write(file: Path, tables: Iterable[pa.Table], rows: int = 200_000) -> None:
    with file.open("w", encoding="utf-8") as out:
        for table in tables:
            for start in range(0, len(table), rows):
                out.write("\n".join(json_lines(table.slice(start, rows)).to_pylist()) + "\n")
