"""Intake's and the worker's CPU for events as users send them, against the last release."""

import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from adloom.offline.simulator import Simulator, make_project
from adloom.storage.clock import now_ms
from benchmarks.deployment import Deployment
from benchmarks.pipeline.pump import pump, start_pipeline
from benchmarks.real_events import as_sent
from benchmarks.released import released_path

_IMPRESSIONS = 600_000
_WARM_UP = 10_000  # events that load the kernels
_TURNS = 2


def measure_events(folder: Path, brokers: str, scale: float = 1) -> dict[str, float]:
    """Each side's CPU for an event with a decision id, an RFC 3339 time and attributes, and `events_cpu`.

    The sides take turns, under the simulator's features, caps and budgets.
    """
    sim = Simulator(users=100_000, ads=10_000, end=now_ms(), days=1.5 / 24, budgeted=0.5)
    events = sim.events(_WARM_UP + round(scale * _IMPRESSIONS))
    environments = {"released": os.environ | {"PYTHONPATH": str(released_path())}, "current": None}
    spent: Counter[str] = Counter()
    with ExitStack() as stack:
        sides = {}
        for side, env in environments.items():
            name = f"events-{side}"
            settings = make_project(
                folder / name, sim, 0, {"kafka.brokers": brokers, "kafka.prefix": f"{name}."}
            )
            deployment = stack.enter_context(start_pipeline(settings, sim, env))
            sides[side] = deployment, as_sent(events, sim.ads(), deployment)
            pump(deployment, sides[side][1][:_WARM_UP])
        for turn in np.array_split(np.arange(_WARM_UP, len(events)), _TURNS):
            for side, (deployment, sent) in sides.items():
                _, seconds = pump(deployment, sent.slice(turn[0], len(turn)))
                spent.update({f"{side}_{role}": each for role, each in seconds.items()})
        _check([deployment for deployment, _ in sides.values()], len(events))

    timed = len(events) - _WARM_UP
    figures = {f"{name}_us_per_event": round(seconds / timed * 1e6, 2) for name, seconds in spent.items()}
    for side, (_, sent) in sides.items():
        figures[f"{side}_decision_id_length"] = round(pc.mean(pc.binary_length(sent["decision_id"])).as_py())
    released, current = (spent[f"{side}_intake"] + spent[f"{side}_worker"] for side in sides)
    return figures | {"events_cpu": round(released / current, 2)}


def _check(deployments: list[Deployment], events: int) -> None:
    """Both sides must have found every id valid, and have charged each campaign the same."""
    valid = [
        each.of("intake")[0].metric("adloom_intake_decisions_total", status="valid") for each in deployments
    ]
    first, second = (each.of("worker")[0].state()["spend"] for each in deployments)
    if valid != [events, events] or not first or first != second:
        raise AssertionError(f"Of {events} ids, {valid} were valid, or else the two sides' charges differ.")
