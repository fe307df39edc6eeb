"""What pacing, exploration and the rules of charging add to a request."""

import time
from pathlib import Path

import msgspec
import numpy as np

from adloom.offline.simulator import Simulator
from adloom.schemas.settings import Settings
from adloom.schemas.times import UNIT_MS
from benchmarks.harness import time_in_turns
from benchmarks.in_memory import tend, trained_project, whole_request
from benchmarks.marketplace.market import (
    IMPRESSIONS,
    START,
    as_init_writes,
    fold,
    opening_state,
    with_columns,
)

_REQUESTS, _ROUNDS, _BETWEEN_FOLDS, _GAP_MS = 300, 15, 10, 10
_BUDGET_MICROS = 20_000_000


def measure_overhead(folder: Path, ads: int) -> dict[str, float]:
    """Milliseconds of CPU for a whole request with the default models, alone and with its events."""
    settings = trained_project(folder, Simulator(ads=ads, end=START), IMPRESSIONS)
    sides = {name: _Side(settings, ads, name == "on") for name in ("off", "on")}
    seconds = time_in_turns({name: side.serve for name, side in sides.items()}, _ROUNDS, time.process_time)
    each = {f"request_{name}_ms": np.median(side.seconds[-_ROUNDS:]) for name, side in sides.items()}
    each |= {f"with_events_{name}_ms": spent for name, spent in seconds.items()}
    discounts = sides["on"].state.ledger.campaigns.pacer.discounts(sides["on"].now)
    figures = {name: float(spent) / _REQUESTS * 1000 for name, spent in each.items()}
    return figures | {"campaigns_discounted": len(discounts.campaigns)}


class _Side:
    """A marketplace with a request every 10 ms, whose events are folded ten times a second."""

    def __init__(self, settings: Settings, ads: int, is_on: bool) -> None:
        self._sim = sim = Simulator(ads=ads, end=START)
        self.state = opening_state(as_init_writes(settings, explores=True) if is_on else settings, sim)
        self.now, self.seconds = START + 12 * UNIT_MS["h"], []
        self.state.fold_ads(sim.ads())
        count = len(campaigns := sim.campaigns())
        if is_on:
            terms = {"pacing": "even", "daily_budget_micros": _BUDGET_MICROS, "received_at": self.now}
            campaigns = with_columns(campaigns, **{name: [value] * count for name, value in terms.items()})
        self.state.fold_campaigns(campaigns)
        for _ in range(3):  # for the index to fit the queries
            tend(self.state)
            self.serve()

    def serve(self) -> None:
        spent = 0.0
        for _ in range(_REQUESTS // _BETWEEN_FOLDS):
            bodies = list(map(msgspec.json.encode, self._sim.requests(_BETWEEN_FOLDS)))
            started = time.process_time()
            self.state.settle()
            results = [
                whole_request(self.state, body, self.now + _GAP_MS * at) for at, body in enumerate(bodies)
            ]
            spent += time.process_time() - started
            self.now += _GAP_MS * _BETWEEN_FOLDS
            events = (event for result in results for event in self._sim.react(result))
            fold(self.state, [(event["type"], event["decision_id"], self.now) for event in events])
        self.seconds.append(spent)
