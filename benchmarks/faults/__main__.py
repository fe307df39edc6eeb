"""Kills, freezes and starves a running pipeline, and checks that nothing is lost, doubled or unanswered."""

import math
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.faults.scenario import run_scenario
from benchmarks.harness import parser, report
from benchmarks.object_store import ENVIRONMENT


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--faults", type=int, default=50)
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument(
        "--session-timeout", type=float, default=10, help="seconds; adloom's default is 10"
    )
    arguments.add_argument("--seconds", type=float, default=math.inf, help="start no fault after this long")
    arguments.add_argument(
        "--small", action="store_true", help="one broker and a folder, in place of three and an object store"
    )
    arguments.add_argument(
        "--shards", type=int, default=1, help="of two workers each. With more, users are erased too"
    )
    arguments.add_argument("--keep", type=Path, help="an empty folder in which to leave the data and logs")
    options = arguments.parse_args()
    os.environ.update(ENVIRONMENT)
    os.environ.pop("AWS_SESSION_TOKEN", None)
    with tempfile.TemporaryDirectory(prefix="adloom-faults-") as scratch:
        outcome = run_scenario(
            options.keep or Path(scratch),
            options.faults,
            options.seed,
            options.session_timeout,
            options.seconds,
            clustered=not options.small,
            shards=options.shards,
        )

    recovery = {
        kind: {"count": len(waits), "median": round(statistics.median(waits), 1), "max": round(max(waits), 1)}
        for kind, waits in sorted(outcome.recovery_s.items())
    }
    figures = {
        "seed": options.seed,
        "shards": options.shards,
        "session_timeout_s": options.session_timeout,
        **outcome.checked,
    }
    faults = sum(map(len, outcome.recovery_s.values()))
    report(figures | {"recovery_s": recovery}, {"faults": faults, **outcome.wrong}, options.json)
    sys.exit(any(outcome.wrong.values()))


if __name__ == "__main__":
    main()
