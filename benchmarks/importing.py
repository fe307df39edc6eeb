"""How fast `adloom import` takes in an unsorted log, and its peak memory as the log grows tenfold."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness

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


def _run(folder: str, *arguments: str) -> tuple[bytes, dict[str, float]]:
    """What a Python process printed and what it cost. This one stays small, as a child inherits its peak."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.PIPE) as child:
        printed = child.stdout.read() if child.stdout else b""
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return printed, {"seconds": round(time.perf_counter() - start, 2), "peak_mib": round(peak / 2**20)}


def measure(rows: int, suffix: str) -> dict[str, Any]:
    """Each command from start to exit, in a new project."""
    harness.note(f"{rows:,} rows of {suffix}")
    with tempfile.TemporaryDirectory(prefix="adloom-importing-") as folder:
        log = f"log.{suffix}"
        Path(folder, "adloom.toml").write_text(_SETTINGS)
        _run(folder, "-c", _DUCKDB, f"COPY ({_LOG.format(rows=rows)}) TO '{log}'")
        printed, own = _run(folder, "-m", "adloom.cli", "import", "events", log, "--json")
        if (imported := json.loads(printed)["rows_imported"]) != rows:
            raise RuntimeError(f"{imported:,} of {rows:,} rows were imported")
        _, peer = _run(folder, "-c", _DUCKDB, _PEER.format(log=log))
        return {"rows": rows, "adloom": own, "duckdb": peer}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", default=["csv", "jsonl", "parquet"], help="file suffixes")
    parser.add_argument("--growth", type=int, default=10, help="how much larger the last file is; 0 for none")
    options = parser.parse_args()

    figures = {suffix: measure(options.rows, suffix) for suffix in options.formats}
    ratios = {}
    if options.growth:
        small = figures[options.formats[0]]
        large = figures["large"] = measure(options.rows * options.growth, options.formats[0])
        ratios["memory_growth"] = large["adloom"]["peak_mib"] / small["adloom"]["peak_mib"]
        ratios["memory_growth_duckdb"] = large["duckdb"]["peak_mib"] / small["duckdb"]["peak_mib"]
    for name, run in figures.items():
        ratios[f"{name}_time_over_duckdb"] = run["adloom"]["seconds"] / run["duckdb"]["seconds"]
    harness.report(figures, ratios, options.json)


if __name__ == "__main__":
    main()
