"""An import's figures about its events. Those that relate events to each other cover all imports."""

import duckdb
import pyarrow as pa

from adloom.offline.importing.identity import BRIEF
from adloom.offline.importing.report import ImportReport

_EVENTS = f"""
CREATE TABLE merged AS SELECT {BRIEF} FROM added;
CREATE VIEW new AS FROM briefs ANTI JOIN doubtful USING (sequence) UNION ALL BY NAME FROM merged;
CREATE VIEW every AS FROM new UNION ALL BY NAME SELECT {BRIEF} FROM held
"""
# These two follow the rules of analysis/outcomes.py, with no window.
_LONE_CLICKS = """
WITH clicks AS (SELECT "user", ad, decision, timestamp FROM every WHERE type = 'click' AND NOT is_own_click),
shown AS NOT MATERIALIZED (FROM every WHERE type = 'impression'),
firsts AS (
    SELECT "user", ad, min(timestamp) AS first FROM shown SEMI JOIN clicks USING ("user", ad) GROUP BY ALL
)
SELECT count(*) FROM clicks
ANTI JOIN (FROM shown WHERE decision IS NOT NULL) USING (decision, ad)
LEFT JOIN firsts USING ("user", ad) WHERE first IS NULL OR first > timestamp
"""
_ANONYMOUS_IMPRESSIONS = """
SELECT count(*) FROM every WHERE type = 'impression' AND "user" IS NULL AND decision IS NULL
    AND timestamp > (SELECT coalesce(max(timestamp), 0) FROM every WHERE is_own_click)
"""
_CLASHES = """
WITH stored AS (SELECT event_id, user_id, ad_id FROM (FROM added UNION ALL BY NAME FROM held))
SELECT count(*) FROM staged JOIN (FROM named ANTI JOIN fresh USING (sequence)) AS repeat USING (sequence)
JOIN stored ON stored.event_id = repeat.event_id
WHERE NOT unnamed AND (staged.user_id, staged.ad_id) IS DISTINCT FROM (stored.user_id, stored.ad_id)
"""
_UNKNOWN_ADS = """
SELECT count(DISTINCT ad), count(ad) FROM new
LEFT JOIN (SELECT hash(ad_id) AS ad, min(timestamp) AS since FROM ads GROUP BY ad_id) USING (ad)
WHERE since IS NULL OR since > timestamp
"""


def count_events(connection: duckdb.DuckDBPyConnection, ads: pa.Table, report: ImportReport) -> None:
    """Fill in the report from the views of merging.py. `ads` has each imported ad_id and timestamp."""
    connection.register("ads", ads)
    connection.execute(_EVENTS)
    if report.rows_repeated:
        report.clashing_repeats = connection.sql(_CLASHES).fetchall()[0][0]
    by_type = connection.sql(
        "SELECT type, count(*), min(timestamp), max(timestamp) FROM new GROUP BY type ORDER BY 2 DESC, 1"
    ).fetchall()
    if not by_type:
        return
    types, counts, starts, ends = zip(*by_type, strict=True)
    report.types, report.start, report.end = dict(zip(types, counts, strict=True)), min(starts), max(ends)
    report.all_types = dict(report.types)
    for type_, count in connection.sql("SELECT type, count(*) FROM held GROUP BY type ORDER BY 1").fetchall():
        report.all_types[type_] = report.all_types.get(type_, 0) + count
    if impressions := report.all_types.get("impression"):
        report.click_rate = report.all_types.get("click", 0) / impressions
    report.clicks_without_impression = connection.sql(_LONE_CLICKS).fetchall()[0][0]
    report.anonymous_impressions = connection.sql(_ANONYMOUS_IMPRESSIONS).fetchall()[0][0]
    report.unknown_ads, report.events_with_unknown_ad = connection.sql(_UNKNOWN_ADS).fetchall()[0]
