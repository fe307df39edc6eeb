"""Measures whole requests and real events against the last release, on a local Apache Kafka."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from adloom.streams.local.broker import temporary_broker
from benchmarks.harness import note, parser, report
from benchmarks.pipeline.bench import BROKER_TUNING
from benchmarks.serving.events import measure_events
from benchmarks.serving.in_process import measure_in_process
from benchmarks.serving.live import measure_live
from benchmarks.serving.overload import measure_overload
from benchmarks.serving.sides import trained_project
from benchmarks.serving.stalls import measure_stalls
from benchmarks.serving.workers import measure_requests, start_workers

SECTIONS = ("requests", "overload", "million", "events", "stalls", "live")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments.add_argument(
        "--scale", type=float, default=1, help="shrinks catalogues and events, for a trial"
    )
    arguments.add_argument("--turns", type=int, default=7)
    arguments.add_argument("--keep", type=Path, help="a folder that keeps the trained model for the next run")
    options = arguments.parse_args()
    chosen, figures, ratios = set(options.only), {"scale": options.scale}, {}

    def add(measured: tuple[dict[str, Any], dict[str, float]]) -> None:
        figures.update(measured[0])
        ratios.update(measured[1])
        note(str(measured))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adloom-serving-")))
        if "million" in chosen:
            project = trained_project(options.keep or folder)
            add(measure_in_process(project, round(1_000_000 * options.scale), 3 * options.turns))
        if "live" in chosen:
            add(measure_live(folder, round(100_000 * options.scale), 2 * options.turns))
        if chosen & {"requests", "overload", "events", "stalls"}:
            broker = stack.enter_context(temporary_broker(fallback=False, tuning=BROKER_TUNING))
        if chosen & {"requests", "overload"}:
            project = trained_project(options.keep or folder)
            with start_workers(project, folder, broker, round(100_000 * options.scale)) as sides:
                if "requests" in chosen:
                    add(measure_requests(sides, options.turns, seconds=3))
                if "overload" in chosen:
                    add(measure_overload(sides["current"], seconds=8))
        if "events" in chosen:
            events = measure_events(folder, broker.address, options.scale)
            add((events, {"events_cpu": events.pop("events_cpu")}))
        if "stalls" in chosen:
            add(
                measure_stalls(trained_project(options.keep or folder), folder, broker.address, options.scale)
            )
    report(figures, ratios, options.json)


if __name__ == "__main__":
    main()
