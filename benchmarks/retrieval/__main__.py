"""Retrieval, from request to top 200: against exhaustive peers, approximate ones and the last release."""

from pathlib import Path

import faiss
import torch

from adloom.operators.index.threads import Threads
from benchmarks.harness import parser, report
from benchmarks.retrieval import approximate, exhaustive, structure
from benchmarks.retrieval.workload import DIM, K, cache_folder

SECTIONS = ("exhaustive", "approximate", "structure")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=SECTIONS, action="append", help="run these sections")
    arguments.add_argument(
        "--ads", type=int, default=4_000_000, help="for `exhaustive`; the others take a quarter as many"
    )
    arguments.add_argument("--threads", type=int, default=Threads().count, help="for all of `exhaustive`")
    arguments.add_argument(
        "--cache", type=Path, default=cache_folder(), help="keeps the models and the peers' indexes"
    )
    arguments.add_argument("--chart", type=Path, help="draw the result to this SVG or PNG file")
    options = arguments.parse_args()
    if options.ads < 1000 * K:
        arguments.error(f"--ads must be at least {1000 * K}")
    options.cache.mkdir(parents=True, exist_ok=True)
    sections = {
        "exhaustive": lambda: exhaustive.measure(options.cache, options.ads, options.threads),
        "approximate": lambda: approximate.measure(options.cache, options.ads // 4),
        "structure": lambda: structure.measure(options.ads // 4, options.cache),
    }
    figures, ratios = {"dim": DIM, "k": K}, {}
    for name in options.only or SECTIONS:
        torch.set_num_threads(options.threads)
        faiss.omp_set_num_threads(options.threads)
        for whole, part in zip((figures, ratios), sections[name](), strict=True):
            whole |= part
    report(figures, ratios, options.json)
    if options.chart:
        from benchmarks.retrieval.chart import draw

        draw(figures, options.chart)


if __name__ == "__main__":
    main()
