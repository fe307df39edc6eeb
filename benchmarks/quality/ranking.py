"""The ranker on KuaiRand: beside boosted trees, and beside the last release's training."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from adloom.models.training.metrics import RankingMetrics
from adloom.models.training.objectives import RankingObjective
from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import train
from adloom.offline.training.evaluation import Report, torch_threads
from adloom.offline.training.examples import tensors
from adloom.schemas.settings import load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore
from benchmarks.quality import data
from benchmarks.quality.retrieval import recalls
from benchmarks.released import released_environment, train_with_release

PRUNED_SHARE = 0.875
_NEAR = 0.001  # of log loss: about what two seeds differ by
OWN_RANKER = Path(__file__).parents[2] / "examples" / "own_ranker" / "my_ranker.py"


class _Run(NamedTuple):
    report: dict[str, Any]
    seconds: float
    lines: list[tuple[str, float]]  # of its progress, each with the CPU seconds until then


def kuairand(root: Path, seed: int) -> dict[str, float]:
    from benchmarks.quality import peers

    if not root.exists():
        _prepare(root)
    released, current = _command(root, seed, released_environment()), _command(root, seed, dict(os.environ))
    report, settings = msgspec.convert(current.report | {"version": ""}, Report), load_settings(root)
    old, new = (ModelStore(Storage(settings)).load(run.report["version"]) for run in (released, current))
    tables = peers.tables(settings, new)
    with torch_threads(1):
        target = RankingObjective(tensors(tables[1], old.encoder), 1).validation_loss(old.ranker)
    parts = [peers.matrix(table, new) for table in tables]
    return {
        **_ranking("adloom", report.ranking),
        **_ranking("released", msgspec.convert(released.report["ranking"], RankingMetrics)),
        **_ranking("lightgbm", peers.best_trees(peers.lightgbm, parts, seed)),
        **_ranking("catboost", peers.best_trees(peers.catboost, parts, seed)),
        **_ranking("baseline", report.baseline.ranking),
        **recalls(report),
        "validation_loss": min(report.curves["ranker"].losses),
        "released_validation_loss": target,
        "cpu_s": current.seconds,
        "released_cpu_s": released.seconds,
        "train_speed": released.seconds / _seconds_to(target, current),
        "train_speed_to_near": released.seconds / _seconds_to(target + _NEAR, current),
    }


def kuairand_variants(root: Path, seed: int) -> dict[str, float]:
    from benchmarks.quality import peers

    if not root.exists():
        data.kuairand(root, data.data_folder())

    def ranker(**changes: Any) -> Report:
        overrides = {f"training.ranker.{name}": value for name, value in changes.items()}
        return train(load_settings(root, overrides | {"training.seed": seed}), only="ranker")

    # Pruning comes last in a run, so what that run reports as unpruned is the default model.
    pruned, settings = ranker(prune=PRUNED_SHARE), load_settings(root)
    model = ModelStore(Storage(settings)).load(pruned.version).ranking
    parts = [peers.matrix(table, model) for table in peers.tables(settings, model)]
    return {
        **_ranking("unpruned", pruned.unpruned),
        **_ranking("pruned", pruned.ranking),
        **_ranking("with_bias", ranker(bias=True).ranking),
        **_ranking("own_module", ranker(module=f"{OWN_RANKER}:Ranker").ranking),
        **_ranking("dcn_v2", peers.dcn_v2(parts, seed)),
    }


def _prepare(root: Path) -> None:
    """Both sides first train on a little, so that neither's time has compiling in it."""
    small = make_project(root, Simulator(users=50, ads=100), 3000)
    train_with_release(small)
    train(small)
    shutil.rmtree(root)
    data.kuairand(root, data.data_folder())


def _command(root: Path, seed: int, environment: dict[str, str]) -> _Run:
    """The whole of `adloom train`."""
    command = [sys.executable, "-m", "adloom.cli", "-C", str(root), "train", "--seed", str(seed), "--json"]
    with subprocess.Popen(
        command, env=environment, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        clock = psutil.Process(process.pid).cpu_times
        lines = [(line, sum(clock()[:2])) for line in process.stderr]
        seconds, output = sum(clock()[:2]), process.stdout.read()
    if process.returncode:
        raise RuntimeError("".join(line for line, _ in lines))
    return _Run(json.loads(output), seconds, lines)


def _seconds_to(loss: float, run: _Run) -> float:
    """The run's CPU time, less the ranker's steps after it reached that loss. Infinite if it never did."""
    curve = run.report["curves"]["ranker"]
    end = next(seconds for line, seconds in run.lines if line.startswith("Evaluating"))
    for epoch, found in zip(curve["epochs"], curve["losses"], strict=True):
        if found <= loss:
            said = f"ranker, validation loss {found:.4f} at epoch {epoch:g} "
            return run.seconds - end + next((seconds for line, seconds in run.lines if said in line), end)
    return float("inf")


def _ranking(name: str, metrics: RankingMetrics) -> dict[str, float]:
    return {
        f"{name}_{figure}": getattr(metrics, figure)
        for figure in ("auc", "normalized_entropy", "calibration")
    }
