"""`adloom import` of an unsorted log: its speed beside the last release, and its memory as the log grows."""

import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.released import released_path

_SETTINGS = '[attributes.context]\ncountry = "string"\nage = "int"\n'
# One row for each impression, in no order and with no id, so that every row must be named and sorted.
_LOG = """
SELECT 'user-' || hash(i, 1) % 200000 AS user_id, 'ad-' || hash(i, 2) % 50000 AS ad_id,
    make_timestamp_ms(1764547200000 + (hash(i, 3) % (14 * 86400000))::BIGINT) AS timestamp,
    (1 + hash(i, 4) % 10)::INT AS position, ['DE', 'FR', 'US', 'IN'][(1 + hash(i, 5) % 4)::INT] AS country,
    (18 + hash(i, 6) % 60)::INT AS age, (hash(i, 7) % 20 = 0)::INT AS is_click
FROM range({rows}) AS numbers(i)
"""
_DUCKDB = "import duckdb, sys; duckdb.sql('SET enable_progress_bar = false'); duckdb.sql(sys.argv[1])"
# The least that any import must do: no checks, ids, label events or report.
_PEER = "COPY (SELECT DISTINCT * FROM '{log}' ORDER BY timestamp) TO 'peer.parquet' (COMPRESSION zstd)"

Cost = dict[str, float]


class _Bench:
    """A project in a scratch folder, and the processes that run in it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        (folder / "adloom.toml").write_text(_SETTINGS)
        # Both sides start from compiled bytecode, as an installed package does.
        current = os.environ | {
            "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        self._sides = {"released": current | {"PYTHONPATH": str(released_path())}, "current": current}

    def compare(self, rows: int, suffix: str, rounds: int) -> dict[str, Any]:
        """Each side's medians, from start to exit. They take turns, so that noise falls on both alike."""
        small, log = self.write_log(100, suffix), self.write_log(rows, suffix)
        costs: dict[str, list[Cost]] = {side: [] for side in self._sides}
        for side in costs:
            self.import_anew(side, small, 100)
        for _ in range(rounds):
            for side in reversed(costs):
                costs[side].append(self.import_anew(side, log, rows))
        # On top of the release's import, the same file must add nothing.
        self._import("current", log, 0)
        medians = {
            side: {key: statistics.median(c[key] for c in each) for key in each[0]}
            for side, each in costs.items()
        }
        return {
            "rows": rows,
            **medians,
            "duckdb": self._run("current", "-c", _DUCKDB, _PEER.format(log=log))[1],
        }

    def write_log(self, rows: int, suffix: str) -> str:
        harness.note(f"{rows:,} rows of {suffix}")
        log = f"log-{rows}.{suffix}"
        self._run("current", "-c", _DUCKDB, f"COPY ({_LOG.format(rows=rows)}) TO '{log}'")
        return log

    def import_anew(self, side: str, log: str, rows: int) -> Cost:
        shutil.rmtree(self._folder / "data", ignore_errors=True)
        return self._import(side, log, rows)

    def _import(self, side: str, log: str, expected: int) -> Cost:
        printed, cost = self._run(side, "-m", "adloom.cli", "import", "events", log, "--json")
        if (imported := json.loads(printed)["rows_imported"]) != expected:
            raise RuntimeError(f"{side} imported {imported:,} rows, and not {expected:,}")
        if cost["peak_mib"] <= _peak_mib(resource.getrusage(resource.RUSAGE_SELF)):
            raise RuntimeError("this process is larger than the import, whose peak it hides")
        return cost

    def _run(self, side: str, *arguments: str) -> tuple[bytes, Cost]:
        """What a process printed and what it cost. This one stays small, as a child inherits its peak."""
        start, command = time.perf_counter(), [sys.executable, *arguments]
        with subprocess.Popen(
            command, cwd=self._folder, env=self._sides[side], stdout=subprocess.PIPE
        ) as child:
            printed = child.stdout.read() if child.stdout else b""
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise RuntimeError(f"{arguments} failed")
        return printed, {
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
            "seconds": round(time.perf_counter() - start, 2),
            "peak_mib": _peak_mib(usage),
        }


def _peak_mib(usage: resource.struct_rusage) -> int:
    return round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**20)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", default=["csv", "jsonl", "parquet"], help="file suffixes")
    parser.add_argument("--growth", type=int, default=10, help="how much larger the last file is; 0 for none")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    figures, ratios = {}, {}
    with tempfile.TemporaryDirectory(prefix="adloom-importing-") as folder:
        bench = _Bench(Path(folder))
        for suffix in options.formats:
            run = figures[suffix] = bench.compare(options.rows, suffix, options.rounds)
            own = run["current"]
            run["rows_a_second"] = round(options.rows / own["seconds"])
            ratios[f"{suffix}_speed_over_released"] = run["released"]["cpu_seconds"] / own["cpu_seconds"]
            ratios[f"{suffix}_time_over_duckdb"] = own["cpu_seconds"] / run["duckdb"]["cpu_seconds"]
        if rows := options.rows * options.growth:
            suffix = options.formats[0]
            large = bench.import_anew("current", bench.write_log(rows, suffix), rows)
            figures["large"] = {"rows": rows, "current": large}
            ratios["memory_growth"] = large["peak_mib"] / figures[suffix]["current"]["peak_mib"]
    harness.report(figures, ratios, options.json)


if __name__ == "__main__":
    main()
