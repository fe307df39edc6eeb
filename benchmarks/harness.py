"""What every benchmark shares: timing in turns, and one JSON document of the run."""

import argparse
import json
import os
import platform
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--json", action="store_true", help="print one JSON document")
    return arguments


def note(text: str) -> None:
    """Say what is running, on stderr."""
    print(text, file=sys.stderr, flush=True)


def time_in_turns(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
    shuffle: bool = False,
) -> dict[str, float]:
    """Each contender's median seconds. They take turns after one warm-up, so noise falls on all alike.

    `shuffle` is for contenders that share code or data, where one would warm the caches for the next.
    """
    order = random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)) if shuffle else contenders:
            start = clock()
            contenders[name]()
            samples[name].append(clock() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def report(figures: Mapping[str, Any], ratios: Mapping[str, Any], as_json: bool) -> None:
    document = {"machine": machine(), "figures": figures, "ratios": ratios}
    if as_json:
        print(json.dumps(document, allow_nan=False))
        return
    for title, section in document.items():
        if section:
            print(title)
        for name, value in section.items():
            print(f"  {name}: {value:,.4g}" if isinstance(value, float) else f"  {name}: {value}")
