"""What is shown for a query, judged by the simulator's truth."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from adloom.offline.simulator import Simulator
from adloom.operators.state import State
from adloom.operators.variants import Arms
from benchmarks.in_memory import searches, whole_request
from benchmarks.search.peer import Tantivy

SLOTS = 4
_QUERIES = 2000


def measure_quality(state: State, sim: Simulator, peer: Tantivy, min_p_click: float) -> tuple[dict, dict]:
    requests = searches(sim, _QUERIES, SLOTS)

    def served(request: dict[str, Any]) -> list[int]:
        return [_number(ad.ad_id) for ad in whole_request(state, msgspec.json.encode(request), sim.end).ads]

    figures = {"bm25": _judged(sim, requests, lambda request: peer.best(request["query"], SLOTS))}
    for least in (0, min_p_click / 2, min_p_click * 2, min_p_click):
        state.use_arms(Arms(promoted={"min_p_click": least}))
        figures[f"min_p_click_{least:g}"] = ours = _judged(sim, requests, served)
    ratios = {name: ours[name] for name in ("off_topic", "fill_rate")}
    return figures, ratios | {"clicks_vs_bm25": ours["clicks"] / figures["bm25"]["clicks"]}


def _judged(
    sim: Simulator, requests: list[dict[str, Any]], shown: Callable[[dict[str, Any]], list[int]]
) -> dict[str, float]:
    """An empty slot gets no click."""
    filled = off_topic = clicks = 0.0
    for request in requests:
        if ads := shown(request):
            query, where = request["query"], (np.arange(1, len(ads) + 1), request["attributes"]["placement"])
            filled += len(ads)
            off_topic += (sim.relevance(query, ads) == 0).sum()
            clicks += sim.click_probability(_number(request["user_id"]), ads, sim.end, *where, query).sum()
    figures = {
        "off_topic": off_topic / filled,
        "fill_rate": filled / SLOTS / len(requests),
        "clicks": clicks / len(requests),
    }
    return {name: round(float(value), 4) for name, value in figures.items()}


def _number(name: str) -> int:
    return int(name.rpartition("-")[2])
