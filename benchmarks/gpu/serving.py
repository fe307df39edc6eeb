"""Whole requests, from JSON to JSON, in one thread."""

import gc
import itertools

from benchmarks.gpu.market import Marketplace
from benchmarks.gpu.scanning import fill
from benchmarks.gpu.sections import Figures, Run, short

_NEVER_WINS = -100.0


def requests(run: Run) -> Figures:
    """Past the catalogue, the index has ads that every request scans and none retrieves."""
    market = Marketplace(run.catalogue, run.device, searches=0)
    state = market.state(market.model())
    ads, bodies = state.index._live.on_device, market.bodies(256)
    filled = len(state.index._live.ads.ties)
    gc.freeze()  # as a worker does
    for count in run.sizes:
        ads.reserve(count)
        fill(ads, filled, count, _NEVER_WINS)
        filled = count
        for size in run.batches:
            batches = itertools.cycle([bodies[at : at + size] for at in range(0, len(bodies), size)])
            found = market.answer(state, next(batches))
            assert all(each.ads and each.counts.eligible >= count - 4096 - run.catalogue for each in found)
            if run.is_timed:
                seconds = run.seconds(lambda: market.answer(state, next(batches)))  # noqa: B023
                yield f"requests_per_s_{short(count)}_{size}", size / seconds
