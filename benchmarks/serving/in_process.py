"""One request at a time with no Kafka and no HTTP, from its JSON to the JSON of its result and its record."""

import pickle
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from adloom.offline.simulator import Simulator
from adloom.storage.clock import now_ms
from benchmarks.harness import note
from benchmarks.pipeline.bench import resident_mib
from benchmarks.serving.sides import IMPRESSIONS, environments
from benchmarks.serving.workers import request_bodies

_TURN = 100  # requests
_ADS_AT_ONCE = 20_000


def measure_in_process(project: Path, ads: int, turns: int) -> tuple[dict, dict]:
    note(f"loading {ads:,} ads")
    now = now_ms()
    sim = Simulator(ads=ads, end=now)
    with ExitStack() as stack:
        sides = {}
        for side, env in environments().items():
            command = [sys.executable, "-P", Path(__file__).with_name("in_process_side.py"), side, project]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            sides[side] = stack.enter_context(subprocess.Popen(command, env=env, **pipes))

        def tell(process: subprocess.Popen, *message: Any) -> None:
            pickle.dump(message, process.stdin)
            process.stdin.flush()

        def fold(kind: str, table: Any) -> None:
            for process in sides.values():
                tell(process, kind, table)

        fold("campaigns", sim.campaigns())
        for start in range(0, ads, _ADS_AT_ONCE):
            fold("ads", sim.ads(start, min(start + _ADS_AT_ONCE, ads)))
        fold("events", Simulator(end=now).events(IMPRESSIONS))

        bodies, cpu, stages = request_bodies((turns + 1) * _TURN), defaultdict(list), defaultdict(list)
        for turn in range(turns + 1):  # the first warms up
            shown = []
            for side, process in sides.items():
                tell(process, "requests", (now, bodies[turn * _TURN : (turn + 1) * _TURN]))
                seconds, by_stage, ads_shown = pickle.load(process.stdout)
                cpu[side].append(seconds / _TURN * 1000)
                stages[side].append(by_stage)
                shown.append(ads_shown)
            if shown[0] != shown[1]:
                raise AssertionError("The two sides' ads or prices differ.")
        memory = {side: round(resident_mib(process.pid)) for side, process in sides.items()}

    figures: dict[str, Any] = {}
    for side in sides:
        by_stage = {name: statistics.median(each[name] for each in stages[side]) for name in stages[side][0]}
        figures |= {
            f"{side}_1m_cpu_ms": statistics.median(cpu[side][1:]),
            f"{side}_1m_stage_ms": {name: round(s / _TURN * 1000, 3) for name, s in by_stage.items()},
            f"{side}_1m_mib": memory[side],
        }
    return figures, {
        "request_cpu_1m": figures["released_1m_cpu_ms"] / figures["current_1m_cpu_ms"],
        "memory_1m": memory["current"] / memory["released"],
    }
