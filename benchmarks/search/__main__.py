"""Sponsored search over titled ads: its speed beside tantivy, and its results beside BM25's."""

import gc
import tempfile
from pathlib import Path

from benchmarks.harness import note, parser, report
from benchmarks.in_memory import loaded_state, simulator, trained_project
from benchmarks.search.peer import Tantivy
from benchmarks.search.quality import measure_quality
from benchmarks.search.speed import measure_speed


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--ads", type=int, default=1_000_000)
    arguments.add_argument(
        "--impressions", type=int, default=400_000, help="of the history that is trained on"
    )
    arguments.add_argument("--min-p-click", type=float, default=0.05)
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--only", choices=["speed", "quality"])
    arguments.add_argument(
        "--keep", type=Path, help="a folder in which to keep the trained project for another run"
    )
    options = arguments.parse_args()
    sim = simulator(options.ads, options.seed)
    with tempfile.TemporaryDirectory(prefix="adloom-search-") as scratch:
        settings = trained_project(options.keep or Path(scratch), sim, options.impressions)
        state = loaded_state(settings, sim, options.impressions)
    note("indexing the titles with tantivy")
    peer = Tantivy(state.catalog.take(state.catalog.slots(), ["ad__title"])["ad__title"].to_pylist())
    gc.freeze()  # as a worker does
    sections = {
        "speed": lambda: measure_speed(state, simulator(options.ads, options.seed), peer),
        "quality": lambda: measure_quality(
            state, simulator(options.ads, options.seed), peer, options.min_p_click
        ),
    }
    figures, ratios = {}, {}
    for name in [options.only] if options.only else sections:
        note(f"measuring {name}")
        own_figures, own_ratios = sections[name]()
        figures, ratios = figures | own_figures, ratios | own_ratios
    report(figures, ratios, options.json)


if __name__ == "__main__":
    main()
