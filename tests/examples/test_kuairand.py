import json
import re
import shutil
import time

import duckdb

from adloom.offline.analysis.sql import connect
from adloom.offline.importing import import_files
from adloom.schemas.settings import load_settings
from adloom.schemas.times import DAY_MS
from tests.examples.pages import ROOT, output_of, run_page

EXAMPLE = ROOT / "examples/kuairand"
PUBLISHED = {
    "events": "log_standard_4_22_to_5_08_pure.csv",
    "videos": "video_features_basic_pure.csv",
    "users": "user_features_pure.csv",
}


def test_the_mappings_give_the_logs_known_counts(test_data, tmp_path):
    settings, data = load_settings(EXAMPLE, {"data_dir": str(tmp_path)}), test_data / "kuairand"
    import_files(settings, "ads", data / "videos.parquet", EXAMPLE / "mappings/ads.toml")
    report = import_files(settings, "events", data / "events.parquet", EXAMPLE / "mappings/events.toml")
    assert (report.rows_read, report.rows_refused, report.unknown_ads) == (228_329, 0, 0)
    counts = connect(settings).sql("SELECT count(activity), count(*) FILTER (clicked) FROM impressions")
    assert counts.fetchall() == [(222_444, 100_007)]


def test_the_readme_on_a_slice_in_the_publishers_csv_files(test_data, real_kafka, kafka_settings, tmp_path):
    project = shutil.copytree(EXAMPLE, tmp_path / "project", ignore=shutil.ignore_patterns("data", "input"))
    (tmp_path / "download").mkdir()
    for name, published in PUBLISHED.items():
        rows = duckdb.read_parquet(str(test_data / f"kuairand/{name}.parquet"))
        rows = rows if name == "videos" else rows.filter("user_id % 20 = 0")
        rows.write_csv(str(tmp_path / "download" / published))
    readme = (project / "README.md").read_text()
    printed = run_page(readme, project, kafka_settings, KUAIRAND=str(tmp_path / "download"))

    trained = re.search(r"Model (\S+) is live", output_of(printed, "train"))[1]
    results = [json.loads(line) for line in output_of(printed, "consume").splitlines()[1:]]
    assert len(results) == 200
    assert {(r["status"], r["model_version"], r["counts"]["eligible"], len(r["ads"])) for r in results} == {
        ("ok", trained, 7583, 5)
    }
    assert len({result["ads"][0]["ad_id"] for result in results}) > 1

    # Imported or live, each distinct row is in the archive once, and the log ends within the last day.
    log = duckdb.read_csv(str(tmp_path / "download" / PUBLISHED["events"]))
    distinct = len(log.select("user_id, video_id, time_ms").distinct().fetchall())
    ((shown, live, last),) = (
        connect(project)
        .sql("SELECT count(*), count(*) FILTER (NOT imported), max(timestamp) FROM impressions")
        .fetchall()
    )
    assert (shown, live > 200) == (distinct, True)
    assert 0 < time.time() * 1000 - last < DAY_MS + 600_000
    assert (last - log.max("time_ms").fetchall()[0][0]) % DAY_MS == 0
