"""The public data sets as adloom projects, loaded by the product's own import."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from adloom.offline.importing import import_files
from adloom.schemas.settings import Settings, load_settings

KUAIRAND_EXAMPLE = Path(__file__).parents[2] / "examples" / "kuairand"

# A row of KuaiRand carries its own outcomes, so no window is ever open.
KUAIRAND_TRAINING = """
[training]
delay = "5m"
click_window = "0s"
conversion_window = "0s"
"""

BEAUTY_SETTINGS = """
[attributes.ad]
tags = "string[]"

[training]
split = "user"
repeat_clicks = false

[training.retriever]
dim = 256
history = 32
negatives = 1536
temperature = 0.12
dropout = 0.2
id_dropout = 0
history_dropout = 0.2
popularity = 0.5
id_prior = 1
learning_rate = 0.002
"""

BEAUTY_FEATURES = """
from adloom.operators.features import ad, event, events, feature, user

feature(events.where(event.type == "click").by(user.id).last(ad.id, n=50), name="recent_clicks")
"""

# Beauty has an order but no times, so a user's purchases become clicks a minute apart.
_START_MS, _MINUTE_MS = 1_400_000_000_000, 60_000


def data_folder() -> Path:
    if not (folder := os.environ.get("TEST_DATA_DIR")):
        raise SystemExit("Set TEST_DATA_DIR to the folder of the public data; see docs/benchmarks.md.")
    return Path(folder)


def kuairand(root: Path, data: Path) -> Settings:
    root.mkdir(exist_ok=True)
    for name in ("adloom.toml", "features.py"):
        shutil.copy(KUAIRAND_EXAMPLE / name, root)
    with (root / "adloom.toml").open("a") as file:
        file.write(KUAIRAND_TRAINING)
    settings, mappings = load_settings(root), KUAIRAND_EXAMPLE / "mappings"
    import_files(settings, "ads", [data / "kuairand" / "videos.parquet"], mappings / "ads.toml")
    import_files(settings, "events", [data / "kuairand" / "events.parquet"], mappings / "events.toml")
    return settings


def beauty(root: Path, data: Path) -> Settings:
    root.mkdir(exist_ok=True)
    (root / "adloom.toml").write_text(BEAUTY_SETTINGS)
    (root / "features.py").write_text(BEAUTY_FEATURES)
    attributes = json.loads((data / "amazon-beauty" / "Beauty_item2attributes.json").read_text())
    ads = [{"ad_id": item, "tags": list(map(str, tags))} for item, tags in attributes.items()]
    lines = map(str.split, (data / "amazon-beauty" / "Beauty.txt").read_text().splitlines())
    events = [
        {"type": "click", "user_id": user, "ad_id": item, "timestamp": _START_MS + place * _MINUTE_MS}
        for user, *items in lines
        for place, item in enumerate(items)
    ]
    pq.write_table(pa.Table.from_pylist(ads), root / "ads.parquet")
    pq.write_table(pa.Table.from_pylist(events), root / "events.parquet")
    settings = load_settings(root)
    import_files(settings, "ads", [root / "ads.parquet"])
    import_files(settings, "events", [root / "events.parquet"])
    return settings
