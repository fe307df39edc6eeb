"""Move KuaiRand-Pure's log to the present by whole days, and cut off its last day.

Whole days keep each row's hour. The files are written to `input/` beside this script, with the
publisher's columns.
"""

import argparse
import time
from pathlib import Path

import duckdb

DAY_MS = 86_400_000
REQUESTS = 200
# The publisher's name for each file, and a short one for a Parquet copy.
NAMES = {
    "log": ["log_standard_4_22_to_5_08_pure.csv", "events.parquet"],
    "videos": ["video_features_basic_pure.csv", "videos.parquet"],
    "users": ["user_features_pure.csv", "users.parquet"],
}


def prepare(source: Path, target: Path) -> int:
    """Write history, last-day, requests, videos and users as Parquet. Returns the shift in days."""
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    for view, names in NAMES.items():
        found = [path for name in names for path in sorted(source.rglob(name))]
        if not found:
            raise SystemExit(f"error: {source} has no {' or '.join(names)}; give KuaiRand-Pure's folder.")
        read = database.read_csv if found[0].suffix == ".csv" else database.read_parquet
        read(str(found[0])).create_view(view)

    (last,) = database.sql("SELECT max(time_ms) FROM log").fetchall()[0]
    days = int((time.time() * 1000 - last) // DAY_MS)
    database.execute("CREATE TABLE numbered AS FROM log")
    shifted = f"SELECT * REPLACE (time_ms + {days * DAY_MS} AS time_ms) FROM numbered"
    queries = {
        "history": f"{shifted} WHERE time_ms <= {last - DAY_MS} ORDER BY time_ms, rowid",
        "last-day": f"{shifted} WHERE time_ms > {last - DAY_MS} ORDER BY time_ms, rowid",
        "requests": f"{shifted} WHERE time_ms > {last - DAY_MS} ORDER BY time_ms, rowid LIMIT {REQUESTS}",
        "videos": "FROM videos",
        "users": "FROM users",
    }
    target.mkdir(exist_ok=True)
    for name, query in queries.items():
        database.sql(query).write_parquet(str(target / f"{name}.parquet"))
    return days


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where KuaiRand-Pure's files are")
    shift = prepare(parser.parse_args().folder, Path(__file__).parent / "input")
    print(f"Wrote input/, with every time moved {shift} days later.")
