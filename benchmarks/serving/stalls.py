"""The longest that one caller waits while a worker does each kind of slow work."""

import pickle
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa

from adloom.offline.simulator import Simulator
from adloom.offline.simulator.vocabulary import ATTRIBUTES
from adloom.operators.features import ad, event, events, feature, user
from adloom.operators.features.compiler import compile_feature
from adloom.schemas.targeting import check_targeting
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases
from benchmarks.harness import note
from benchmarks.serving.sides import copy_of, environments
from benchmarks.serving.workers import request_bodies

_ADS, _NEW_ADS = 480_000, 60_000  # so the catalogue passes a power of two
_USERS, _IMPRESSIONS = 1_000_000, 2_000_000
_LARGE_ADS, _SEGMENTS = 1_000, 500  # each targets so many of its own
_ADS_AT_ONCE = 20_000
_DAY_MS = 86_400_000


def measure_stalls(project: Path, folder: Path, brokers: str, scale: float = 1) -> tuple[dict, dict]:
    """Each side's longest time from one result to the next. The sides take turns, on one `data_dir`."""
    now, ads, new_ads = now_ms(), round(scale * _ADS), round(scale * _NEW_ADS)
    sim = Simulator(users=round(scale * _USERS), ads=ads + new_ads, end=now)
    root = folder / "stalls"
    releases = Releases(Storage(copy_of(project, root, {})))

    def work() -> Iterator[tuple[str, str, Any]]:
        yield "growing_catalog", "fold", ("ads", sim.ads(ads, ads + new_ads))
        for table in sim.history(round(scale * _IMPRESSIONS)):
            yield "growing_features", "fold", ("events", table)
        large = sim.ads(sim.ad_count, sim.ad_count + _LARGE_ADS)
        for version in range(3):  # the edits leave more lists behind than are in use
            yield "large_ads", "fold", ("ads", _large(large, version))
        yield "snapshot", "snapshot", None
        yield "feature_release", "take_release", ("features", releases.publish("features", _new()).number)
        model = releases.publish("model", releases.latest("model").body)  # it is embedded anew
        yield "model_release", "take_release", ("model", model.number)
        yield "eviction", "evict", now + 3 * _DAY_MS  # three days of each window expire

    waits_ms: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        sides = {}
        for side, env in environments().items():
            command = [sys.executable, "-P", Path(__file__).with_name("stalls_side.py"), side, root, brokers]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            sides[side] = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
        note(f"loading {ads:,} ads")
        _tell(request_bodies(1_000), *sides.values())
        _tell(("load", ("campaigns", sim.campaigns())), *sides.values())
        for start in range(0, ads, _ADS_AT_ONCE):
            _tell(("load", ("ads", sim.ads(start, min(start + _ADS_AT_ONCE, ads)))), *sides.values())
        for name, command, argument in work():
            for side, process in sides.items():
                _tell((command, argument), process)
                waits_ms[side][name] += (1000 * np.diff(pickle.load(process.stdout))).tolist()
    figures: dict[str, Any] = {}
    for side, waits in waits_ms.items():
        figures[f"{side}_longest_wait_ms"] = {name: round(max(each), 1) for name, each in waits.items()}
        figures[f"{side}_median_wait_ms"] = {name: round(median(each), 1) for name, each in waits.items()}
    released, current = (max(figures[f"{side}_longest_wait_ms"].values()) for side in sides)
    return figures, {"longest_wait": released / current}


def _tell(message: Any, *processes: subprocess.Popen) -> None:
    for process in processes:
        pickle.dump(message, process.stdin)
        process.stdin.flush()


def _large(ads: pa.Table, version: int = 0) -> pa.Table:
    lists = ([f"audience-{version}-{row}-{each}" for each in range(_SEGMENTS)] for row in range(len(ads)))
    targeting = [check_targeting({"attribute": "segments", "in": each}, ATTRIBUTES) for each in lists]
    return ads.set_column(ads.schema.get_field_index("targeting"), "targeting", pa.array(targeting))


def _new() -> dict[str, Any]:
    """Features that share no state with the project's, and so are backfilled."""
    shown = events.where(event.type == "impression")
    new = {"shown": shown.by(user.id, ad.id).count(window="7d"), "seen": shown.by(user.id).last(ad.id, n=20)}
    return {
        name: compile_feature(feature(each, name=name), ATTRIBUTES).to_json() for name, each in new.items()
    }
