"""A day of drifting traffic, scored by that morning's retraining and by a model that follows every hour."""

import time
from contextlib import closing
from pathlib import Path
from statistics import fmean

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from adloom.models.training.metrics import log_losses
from adloom.offline.importing import import_files
from adloom.offline.simulator import Simulator, json_lines
from adloom.offline.training import train
from adloom.offline.training.evaluation import graphs_of, torch_threads, workspace
from adloom.offline.training.following.follower import Follower
from adloom.offline.training.labels import Labels, Split
from adloom.offline.training.moments import MomentReader
from adloom.offline.training.release import release_with_features
from adloom.offline.training.rows import feature_rows
from adloom.offline.training.scoring import Evaluator
from adloom.schemas.settings import Settings, load_settings
from adloom.schemas.times import DAY_MS, UNIT_MS
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore
from benchmarks.quality.retrieval import simulated_project

IMPRESSIONS, DAYS = 280_000, 8
# Small shares, so that the retraining too has learnt nearly all that there is.
_FRESH = {"training.validation_share": 0.05, "training.test_share": 0.02}


def following(root: Path, seed: int) -> dict[str, float]:
    sim = Simulator(seed, days=DAYS, flares=0.2, drift=0.5)
    settings, morning = simulated_project(root / str(seed), sim, 0, seed), sim.end - DAY_MS
    events = sim.events(IMPRESSIONS)
    import_files(settings, "ads", [settings.path("ads.jsonl")])
    _import(settings, "past", events.filter(pc.field("timestamp") < morning))
    daily = load_settings(settings.root, {"training.seed": seed, **_FRESH})
    started = time.process_time()
    version = train(daily).version
    retraining = time.process_time() - started
    release_with_features(daily, version, force=True)

    _import(settings, "day", events.filter(pc.field("timestamp") >= morning))
    follower, store = Follower(settings), ModelStore(Storage(settings))
    live, costs, memory, updates, reports = {}, [], [], [], []
    for hour in range(morning, sim.end, UNIT_MS["h"]):
        started = time.process_time()
        while update := follower.update(hour):
            updates.append(update)
            version = update.version if update.outcome == "released" else version
            costs += [time.process_time() - started] if hour > morning else []  # the first fold all history
            reports.append(store.card(update.version).report)
            started = time.process_time()
        live[hour] = version
        memory.append(psutil.Process().memory_info().rss)
    return {
        **_log_losses(settings, live),
        "retraining_cpu_s": retraining,
        "update_cpu_s": fmean(costs),
        "updates": len(updates),
        "refused": sum(update.outcome == "refused" for update in updates),
        "memory_growth": fmean(memory[-6:]) / fmean(memory[6:12]),
        "recall200": fmean(each["retrieval"]["recall"]["200"] for each in reports),
        "trending_recall200": fmean(each["trending"]["retrieval"]["recall"]["200"] for each in reports),
    }


def _import(settings: Settings, name: str, events: pa.Table) -> None:
    path = settings.path(f"{name}.jsonl")
    path.write_text("\n".join(json_lines(events).to_pylist()) + "\n")
    import_files(settings, "events", [path])


def _log_losses(settings: Settings, live: dict[int, str]) -> dict[str, float]:
    """Of the day's rows, by the first model and by the one that was live as each hour began."""
    store, found = ModelStore(Storage(settings)), {"daily": [], "hourly": []}
    first = store.load("v1")
    graphs = graphs_of([first])
    with (
        torch_threads(1),
        workspace() as folder,
        closing(Labels(settings, folder, test_from=min(live))) as labels,
    ):
        rows, ads = feature_rows(settings, labels, graphs, folder, Split.TEST), labels.ads()
        evaluator = Evaluator(ads, MomentReader(settings, []).read(np.zeros(0, np.int64), ads))
        day = pa.concat_tables(rows.tables(Split.TEST, graphs))
        for hour, version in live.items():
            own = day.filter((pc.field("timestamp") >= hour) & (pc.field("timestamp") < hour + UNIT_MS["h"]))
            for name, model in (("daily", first), ("hourly", store.load(version))):
                found[name].append(evaluator.predictions(model, [own])[:2])
    figures = {}
    for name, hours in found.items():
        p_click, clicked = map(np.concatenate, zip(*hours, strict=True))
        figures[f"{name}_log_loss"] = float(log_losses(p_click, clicked).mean())
        figures[f"{name}_calibration"] = float(p_click.sum() / clicked.sum())
    return figures
