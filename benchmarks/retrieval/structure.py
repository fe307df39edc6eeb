"""What skipping gains or costs on other vectors than the simulator's, against the last release."""

import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np

from adloom.models.interface import ExpertQuery
from adloom.operators.index.cpu import choose_kernel, skipping_top_k
from adloom.operators.index.embeddings import Embedded, Embeddings
from adloom.operators.index.layout import Ads, to_bitmap
from adloom.operators.index.quantize import quantize, quantize_queries
from adloom.operators.index.threads import Threads
from adloom.operators.tasks import run_now
from benchmarks.harness import note
from benchmarks.retrieval.vectors import PUBLIC, random_vectors, trained_vectors
from benchmarks.retrieval.workload import DIM, EXPERTS, REQUESTS, K
from benchmarks.serving.sides import environments

ROUNDS = 12
FEW = 2  # of some 10,000 items, as choosy as 200 of a million


def measure(ads: int, folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    figures, ratios = {}, {}
    with TemporaryDirectory() as scratch:
        files = {"no_structure": random_vectors(Path(scratch, "random.npz"), ads, REQUESTS, DIM, EXPERTS)}
        if os.environ.get("TEST_DATA_DIR"):
            files |= {name: trained_vectors(name, folder, REQUESTS) for name in PUBLIC}
        else:
            note("TEST_DATA_DIR is not set, so KuaiRand and Beauty are left out")
        for name, file in files.items():
            note(f"timing {name} against the last release")
            seconds = _in_turns(file)
            figures |= {f"{name}_{side}_ms": 1000 * each for side, each in seconds.items()}
            ratios[name] = seconds["released"] / seconds["current"]
            if name in PUBLIC:
                figures |= {f"{name}_{figure}": value for figure, value in _bounds(file).items()}
    return figures, ratios


def _in_turns(file: Path) -> dict[str, float]:
    """Each side's mean CPU time for a request, so that the tries at skipping that fail are counted."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    script = [sys.executable, "-P", Path(__file__).with_name("side.py")]
    with ExitStack() as stack:
        sides = {
            side: stack.enter_context(subprocess.Popen([*script, side, file, str(K)], env=env, **pipes))
            for side, env in environments().items()
        }
        seconds = {side: [] for side in sides}
        for _ in range(ROUNDS + 1):
            for side, process in sides.items():
                process.stdin.write("\n")
                seconds[side].append(float(process.stdout.readline()))
    return {side: statistics.mean(each[1:]) for side, each in seconds.items()}


def _bounds(file: Path) -> dict[str, float]:
    """The share of the items that skipping reads. They are too few for a worker to cluster, so this does."""
    with np.load(file) as arrays:
        vectors, biases = arrays["vectors"], arrays["biases"]
        queries = quantize_queries(list(map(ExpertQuery, arrays["weights"], arrays["offsets"])))
    count, requests = len(vectors), len(queries.codes)
    held, slots = Embeddings(SimpleNamespace(dim=vectors.shape[1])), np.arange(count)
    held.reserve(count)
    held.write(
        slots,
        Embedded(Ads(*quantize(vectors), biases, slots), np.zeros(count, np.float32), np.zeros((count, 0))),
    )
    run_now(held.cluster(count))
    mask, everyone = to_bitmap(held.placement.slots < count)[None], np.full((requests, 1), 0xFF, np.uint8)
    case = held.ads, held.placement, queries, mask, everyone, [count] * requests
    figures = {"items": count}
    for k in (K, FEW):
        found = skipping_top_k(*case, [k] * requests, choose_kernel("auto"), Threads(1))
        figures[f"share_read_for_{k}"] = statistics.mean(each.read for each in found) / count
    return figures
