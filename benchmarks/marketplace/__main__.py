"""Pacing and exploration over simulated days, the pacer on real prices, and what they cost a request."""

import gc
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np

from benchmarks.harness import note, parser, report
from benchmarks.in_memory import trained_project
from benchmarks.marketplace.days import Run, compare, hourly_shares, simulator
from benchmarks.marketplace.market import IMPRESSIONS
from benchmarks.marketplace.overhead import measure_overhead
from benchmarks.marketplace.real_prices import value_won
from benchmarks.quality.data import data_folder

_OF_DAYS = "budget_used pacing_error paced_clicks over_delivery new_ads_shown exploration_cost"


def _days(options: Namespace, folder: Path) -> tuple[dict, dict]:
    seeds = []
    for seed in range(options.seeds):
        settings = trained_project(folder / f"seed-{seed}", simulator(seed), IMPRESSIONS)
        shares = hourly_shares(data_folder() / "avito" / "traffic_share.csv", seed)
        ways = ("asap", False), ("even", False), ("even", True)
        seeds.append(
            compare(
                *(
                    Run(settings, seed, options.days, *way).play(
                        shares, options.requests, options.largest_budget
                    )
                    for way in ways
                )
            )
        )
        note(f"seed {seed}: { {name: round(float(value), 4) for name, value in seeds[-1].items()} }")
    figures = {name: [round(float(seed[name]), 4) for seed in seeds] for name in seeds[0]}
    return figures, {name: float(np.mean(figures[name])) for name in _OF_DAYS.split()}


def _prices(options: Namespace, _: Path) -> tuple[dict, dict]:
    file = options.auctions or data_folder() / "ipinyou" / "test_2997.parquet"
    won = value_won(file, options.auction_budget, options.click_value)
    return {"real_prices": won}, {"ipinyou_value": won["value"]}


def _overhead(options: Namespace, folder: Path) -> tuple[dict, dict]:
    gc.freeze()  # as a worker does
    figures = measure_overhead(folder / "overhead", options.ads)
    return figures, {"overhead": figures["request_on_ms"] / figures["request_off_ms"]}


_SECTIONS = {"days": _days, "prices": _prices, "overhead": _overhead}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=list(_SECTIONS))
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--days", type=int, default=3)
    arguments.add_argument("--requests", type=int, default=20_000, help="on an average day")
    arguments.add_argument("--largest-budget", type=float, default=200, help="a day, in whole units")
    arguments.add_argument("--auctions", type=Path, help="a log with click, market_price and pctr")
    arguments.add_argument("--auction-budget", type=float, default=1.969, help="for each of its auctions")
    arguments.add_argument("--click-value", type=float, default=19_689_072 / 1386, help="in its prices' unit")
    arguments.add_argument("--ads", type=int, default=100_000, help="for the overhead")
    arguments.add_argument("--keep", type=Path, help="a folder in which to keep the trained projects")
    options = arguments.parse_args()
    figures, ratios = {}, {}
    with tempfile.TemporaryDirectory(prefix="adloom-marketplace-") as scratch:
        for name in options.only or _SECTIONS:
            own_figures, own_ratios = _SECTIONS[name](options, options.keep or Path(scratch))
            figures, ratios = figures | own_figures, ratios | own_ratios
    report(figures, ratios, options.json)


if __name__ == "__main__":
    main()
