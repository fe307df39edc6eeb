"""Measures intake and workers as real processes, on a local Apache Kafka that shares their cores."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from adloom.streams.local.broker import temporary_broker
from benchmarks.harness import parser, report
from benchmarks.pipeline import restart, serving, soak, throughput
from benchmarks.pipeline.bench import BROKER_TUNING, Bench
from benchmarks.pipeline.peers import PEERS

STANDALONE = {
    "throughput": throughput.against_peers,
    "forms": throughput.forms,
    "users": throughput.users,
    "scaling": serving.scaling,
    "restart": restart.after_edits,
}
# These share one deployment with the full catalogue, which takes a while to load.
SERVING = {"latency": serving.latency, "capacity": serving.capacity}


def main() -> None:
    sections = [*STANDALONE, *SERVING, "soak"]
    arguments = parser(__doc__)
    arguments.add_argument(
        "--only", nargs="+", choices=sections, default=sections[:-1], help="default: all but soak"
    )
    arguments.add_argument(
        "--scale", type=float, default=1, help="shrinks sizes, rates and times, for a trial"
    )
    arguments.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: both")
    arguments.add_argument(
        "--rate",
        type=int,
        help="requests a second; default: twice the last release's most; soak: 100",
    )
    arguments.add_argument("--keep", type=Path, help="a folder that keeps the trained model for the next run")
    options = arguments.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="adloom-pipeline-")))
        broker = stack.enter_context(temporary_broker(fallback=False, tuning=BROKER_TUNING))
        bench = Bench(folder, broker, options.scale, options.keep or folder, options.peers)
        for name, section in STANDALONE.items():
            if name in options.only:
                with bench.section(name):
                    section(bench)
        if chosen := [name for name in SERVING if name in options.only]:
            ads = bench.sized(1_000_000)
            rate = options.rate or 2 * serving.released_capacity(bench, ads)
            with serving.start_service(bench, "serving", serving.marketplace(ads), rate) as service:
                for name in chosen:
                    with bench.section(name):
                        SERVING[name](bench, service)
        if "soak" in options.only:
            with bench.section("soak"):
                soak.soak(bench, options.rate or soak.RATE)
    report({"scale": options.scale, **bench.figures}, bench.ratios, options.json)


if __name__ == "__main__":
    main()
