"""What the marketplace adds to a request, and how far two workers overshoot budgets."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import msgspec
import numpy as np
import pyarrow as pa

from adloom.models.interface import Model
from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import release_model, train
from adloom.operators.answers import Stamp
from adloom.operators.market.auction import Bids, Outcome
from adloom.operators.market.ledger import Blocked
from adloom.operators.pipeline import answer
from adloom.operators.state import State
from adloom.schemas.requests import CheckedRequest, check_request
from adloom.schemas.settings import Settings
from adloom.schemas.tables import event_schema
from adloom.storage.data_dir import Storage
from adloom.storage.models import load_model
from benchmarks import harness
from benchmarks.decisions_delivery import measure_over_delivery

USERS = 20_000
# The ranker's cost does not depend on how well it is fitted.
OVERRIDES = {"auction.slots_per_advertiser": 2, "retrieval.threads": 1, "training.ranker": {"epochs": 1}}
TURN = 20  # requests; a campaign stops before each turn, so the cost of that change is counted


def overhead(
    settings: Settings, model: Model | None, ads: int, impressions: int, turns: int
) -> dict[str, Any]:
    """Time the same requests on the same state, from checked request to encoded result."""
    sim = Simulator(users=USERS, ads=ads, days=1, capped=0.5, budgeted=1)
    state = State(settings, model=model)
    for start in range(0, ads, 100_000):
        state.fold_ads(sim.ads(start, min(start + 100_000, ads)))
    campaigns = sim.campaigns()
    state.fold_campaigns(campaigns)
    state.fold_campaigns(_paused(campaigns.take(np.arange(0, len(campaigns), 10))))
    for events in sim.history(impressions, batch=20_000):
        state.fold_events(events)
    state.settle()

    seconds: dict[str, list[float]] = {"with": [], "without": []}
    capped = []
    for turn in range(turns + 1):
        requests = [
            check_request(r, "", settings.attributes, settings.retrieval.k) for r in sim.requests(TURN)
        ]
        with _no_marketplace(state):
            _wear_out(state, requests, sim.end)
            seconds["without"].append(_answer_each(state, requests, sim.end))
        # A worker's index never forgets the campaigns stopped earlier, so relearning them is not timed.
        answer(state, [check_request({"candidates": []}, "", settings.attributes, 1)], Stamp(sim.end))
        state.fold_campaigns(_paused(campaigns.slice((10 * turn + 1) % len(campaigns), 1)))
        seconds["with"].append(_answer_each(state, requests, sim.end))
        capped += [len(state.ledger.blocked(request.user_id, sim.end).ads) for request in requests]
    return {
        f"{name}_ms": statistics.median(samples[1:]) / TURN * 1000 for name, samples in seconds.items()
    } | {
        "ads": ads,
        "campaigns_stopped": len(state.ledger.blocked(None, sim.end).campaigns),
        "ads_capped_per_request": statistics.mean(capped),
    }


def _wear_out(state: State, requests: list[CheckedRequest], now: int) -> None:
    """Show each user their best ads often enough to reach any cap. It also warms both contenders' caches."""
    results = [answer(state, [request], Stamp(now))[0].result for request in requests]
    shown = {"type": "impression", "timestamp": now, "logged_at": now}
    rows = [shown | {"user_id": result.user_id, "ad_id": ad.ad_id} for result in results for ad in result.ads]
    state.ledger.fold_events(pa.Table.from_pylist(rows * 5, event_schema(state.settings.attributes)))


def _answer_each(state: State, requests: list[CheckedRequest], now: int) -> float:
    """CPU seconds. All the work is on this thread, so the figure holds on a machine that is not idle."""
    start = time.thread_time()
    for request in requests:
        (answered,) = answer(state, [request], Stamp(now))
        msgspec.json.encode(answered.result)
        msgspec.json.encode(answered.retrieval())
    return time.thread_time() - start


def _paused(campaigns: pa.Table) -> pa.Table:
    return campaigns.set_column(1, "status", pa.repeat("paused", len(campaigns)))


@contextmanager
def _no_marketplace(state: State) -> Iterator[None]:
    """A plain recommender of single requests: the best by expected value, with no ledger, prices or ids."""
    nothing = Blocked(frozenset(), [])

    def best(bids: Bids, _: object, slots: list[int], *__: object) -> list[Outcome]:
        rows = np.argsort(-1.0 * bids.rates * bids.micros)[: slots[0]].tolist()
        return [Outcome(rows, [0] * len(rows), [0] * len(rows))]

    with (
        patch("adloom.operators.pipeline.run_auctions", best),
        patch.object(state.ledger, "blocked", lambda *_: nothing),
        patch.object(state.signer, "sign_all", lambda decisions: [""] * len(decisions)),
    ):
        yield


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=["overhead", "delivery"], help="run one of the two parts")
    parser.add_argument("--ads", type=int, default=1_000_000)
    parser.add_argument("--impressions", type=int, default=1_000_000, help="held for frequency caps")
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--seconds", type=int, default=30, help="of traffic in the over-delivery run")
    parser.add_argument("--brokers", help="a Kafka to use instead of starting one")
    options = parser.parse_args()

    figures: dict[str, Any] = {}
    ratios: dict[str, Any] = {}
    if options.only != "delivery":
        with tempfile.TemporaryDirectory(prefix="adloom-decisions-") as folder:
            harness.note("training the default models")
            settings = make_project(folder, impressions=10_000, overrides=OVERRIDES)
            model = load_model(
                Storage(settings), release_model(settings, train(settings).version, force=True), "cpu"
            )
            for name, served, ads in (
                ("overhead", model, options.ads),
                ("overhead_small_catalogue", model, 2_000),
                ("overhead_baseline_model", None, options.ads),
            ):
                figures[name] = timed = overhead(settings, served, ads, options.impressions, options.turns)
                ratios[name] = timed["with_ms"] / timed["without_ms"]
                harness.note(f"{name}: {timed}")
    if options.only != "overhead":
        for name, measured in measure_over_delivery(options.brokers, options.seconds).items():
            figures[name] = measured
            ratios[f"unbilled_{name}"] = measured["unbilled_micros"] / measured["billed_micros"]
    harness.report(figures, ratios, options.json)


if __name__ == "__main__":
    main()
