"""The report's figures, from the same views that `adloom sql` has."""

from contextlib import suppress

import duckdb
from msgspec import Struct

from adloom.offline.analysis.periods import parse_since, parse_until
from adloom.offline.analysis.report.charts import time_step
from adloom.offline.analysis.report.drift import FeatureHealth, feature_health
from adloom.offline.analysis.report.money import Money, Row, read_money
from adloom.schemas.errors import AdloomError, quoted
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_duration
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore

_MOST_BUCKETS = 90

_PERIOD = """
CREATE TEMP TABLE seen AS
SELECT timestamp, position, campaign_id, advertiser_id, model_version, p_click, clicked, converted
FROM impressions WHERE timestamp >= {start} AND timestamp < {end};

CREATE TEMP TABLE answered AS
SELECT timestamp, status, counts, len(ads) AS returned, latency_ms,
    len(list_filter(ads, lambda ad: ad.explored)) AS explored,
    nullif(trim(regexp_replace(lower(request ->> '$.query'), '\\s+', ' ', 'g')), '') AS query
FROM results
WHERE timestamp >= {start} AND timestamp < {end} AND (request ->> '$.test') IS DISTINCT FROM 'true';

CREATE TEMP TABLE counted AS
SELECT timestamp // {step} * {step} AS bucket, type, count(*) AS events
FROM events WHERE timestamp >= {start} AND timestamp < {end} AND decision_status IS DISTINCT FROM 'test'
GROUP BY ALL;
"""
_TOTALS = """
FROM (
    SELECT count(*) AS requests, count(*) FILTER (status <> 'ok') AS failed,
        avg((returned > 0)::INT) FILTER (status = 'ok') AS fill_rate,
        quantile_cont(latency_ms, 0.99) AS p99_ms, coalesce(sum(explored), 0)::BIGINT AS explored
    FROM answered
), (
    SELECT count(*) AS impressions, avg(clicked::INT) AS click_rate, count(*) FILTER (converted) AS converted,
        avg((timestamp > {end} - {click_window})::INT) FILTER (p_click IS NOT NULL) AS open_share
    FROM seen
), (SELECT count(*) AS dead_letters FROM dead_letters WHERE logged_at >= {start} AND logged_at < {until}), (
    SELECT coalesce(sum(events) FILTER (type = 'impression'), 0)::BIGINT AS impression_events,
        coalesce(sum(events) FILTER (type = 'click'), 0)::BIGINT AS click_events
    FROM counted
), (SELECT count(*) FILTER (clicked) AS clicked FROM seen)
"""
_TRAFFIC = """
SELECT bucket, coalesce(requests, 0) AS requests, coalesce(impressions, 0) AS impressions,
    coalesce(clicks, 0) AS clicks, p50_ms, p99_ms
FROM range({start} // {step} * {step}, {end}, {step}) AS buckets(bucket)
LEFT JOIN (
    SELECT timestamp // {step} * {step} AS bucket, count(*) AS requests,
        median(latency_ms) AS p50_ms, quantile_cont(latency_ms, 0.99) AS p99_ms
    FROM answered GROUP BY ALL
) USING (bucket)
LEFT JOIN (
    SELECT bucket, sum(events) FILTER (type = 'impression')::BIGINT AS impressions,
        sum(events) FILTER (type = 'click')::BIGINT AS clicks
    FROM counted GROUP BY ALL
) USING (bucket)
ORDER BY bucket
"""
_FUNNEL = """
FROM (
    SELECT coalesce(sum(counts.eligible), 0)::BIGINT AS eligible,
        coalesce(sum(counts.retrieved), 0)::BIGINT AS retrieved,
        coalesce(sum(returned), 0)::BIGINT AS returned
    FROM answered
), (
    SELECT count(*) AS shown, count(*) FILTER (clicked) AS clicked, count(*) FILTER (converted) AS converted
    FROM seen WHERE p_click IS NOT NULL
)
"""
_RATES = """
SELECT {key} AS key, count(*) AS impressions, avg(clicked::INT) AS click_rate
FROM seen WHERE {key} IS NOT NULL GROUP BY ALL ORDER BY {order}, key LIMIT 10
"""
# Up to ten bins for each of the three newest models. Equal predictions share a bin.
_CALIBRATION = """
SELECT model_version, avg(p_click) AS predicted, avg(clicked::INT) AS observed, count(*) AS impressions
FROM (
    SELECT *, least(floor(10 * percent_rank() OVER (PARTITION BY model_version ORDER BY p_click)), 9) AS bin
    FROM seen WHERE p_click IS NOT NULL AND model_version IN (
        SELECT model_version FROM seen WHERE p_click IS NOT NULL
        GROUP BY ALL ORDER BY max(timestamp) DESC, model_version LIMIT 3
    )
)
GROUP BY model_version, bin ORDER BY model_version, bin
"""
_EMPTY_QUERIES = """
SELECT query, count(*) AS requests, count(*) FILTER (returned = 0) AS empty,
    count(*) FILTER (counts.eligible = 0) AS unmatched
FROM answered WHERE status = 'ok' AND query IS NOT NULL
GROUP BY query HAVING empty > 0 ORDER BY empty DESC, query LIMIT 20
"""
_RELEASES = """
SELECT kind, number, timestamp, action, names FROM releases
WHERE timestamp >= {start} AND timestamp < {until} ORDER BY timestamp, kind
"""


class Figures(Struct):
    """A report's figures from `start` up to `end`. `traffic` has a row for each `step`."""

    start: int
    end: int
    step: int
    totals: Row
    traffic: list[Row]
    funnel: Row
    by_position: list[Row]
    by_campaign: list[Row]
    by_advertiser: list[Row]
    calibration: list[Row]
    features: list[FeatureHealth]
    releases: list[Row]
    empty_queries: list[Row]
    money: Money
    curves: list[Row]


class AdvertiserFigures(Struct):
    """One advertiser's figures, with nobody else's."""

    advertiser_id: str
    start: int
    end: int
    step: int
    money: Money


def read_figures(
    connection: duckdb.DuckDBPyConnection, settings: Settings, since: str | None, until: str | None
) -> Figures:
    limit = parse_until(until)
    start, end = _period(connection, since, limit)
    step = time_step(end - start, _MOST_BUCKETS)
    window = parse_duration(settings.training.click_window)
    numbers = {"start": start, "end": end, "until": limit, "step": step, "click_window": window}

    def rows(query: str, **words: str) -> list[Row]:
        found: list[Row] = connection.sql(query.format(**numbers, **words)).to_arrow_table().to_pylist()
        return found

    connection.execute(_PERIOD.format(**numbers))
    return Figures(
        start,
        end,
        step,
        totals=rows(_TOTALS)[0],
        traffic=rows(_TRAFFIC),
        funnel=rows(_FUNNEL)[0],
        by_position=rows(_RATES, key="position", order="key"),
        by_campaign=rows(_RATES, key="campaign_id", order="impressions DESC"),
        by_advertiser=rows(_RATES, key="advertiser_id", order="impressions DESC"),
        calibration=rows(_CALIBRATION),
        features=feature_health(connection, start, end),
        releases=rows(_RELEASES),
        empty_queries=rows(_EMPTY_QUERIES),
        money=read_money(connection, start, end, step),
        curves=_curves(ModelStore(Storage(settings))),
    )


def _curves(store: ModelStore) -> list[Row]:
    """The validation curves of the newest model that has any."""
    for version in reversed(store.versions()):
        with suppress(AdloomError):  # `models list` tells of a damaged one
            if curves := store.card(version).report.get("curves"):
                return [{"version": version, "model": name, **curve} for name, curve in curves.items()]
    return []


def read_advertiser_figures(
    connection: duckdb.DuckDBPyConnection, advertiser: str, since: str | None, until: str | None
) -> AdvertiserFigures:
    if not connection.execute("FROM ad_log WHERE advertiser_id = ? LIMIT 1", [advertiser]).fetchall():
        raise AdloomError(
            f"no ad has had the advertiser_id {quoted(advertiser)}; check it in the view `ads`."
        )
    start, end = _period(connection, since, parse_until(until))
    step = time_step(end - start, _MOST_BUCKETS)
    return AdvertiserFigures(
        advertiser, start, end, step, read_money(connection, start, end, step, advertiser)
    )


def _period(connection: duckdb.DuckDBPyConnection, since: str | None, until: int) -> tuple[int, int]:
    start, span = parse_since(since)
    first, last = connection.sql(
        "SELECT min(timestamp), max(timestamp) "
        "FROM (SELECT timestamp FROM events UNION ALL SELECT timestamp FROM results) "
        f"WHERE timestamp < {until}"
    ).fetchall()[0]
    if first is None or (first := max(first, start, last + 1 - span)) > last:
        raise AdloomError(
            "the archive has no events or results in that period; widen it, import, or start `adloom run`."
        )
    return first, last + 1
