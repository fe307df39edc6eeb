"""The figures about money, for the whole marketplace or for one advertiser."""

from collections import defaultdict
from datetime import date
from typing import Any

import duckdb
import numpy as np
from msgspec import Struct

from adloom.operators.market.days import QUARTER_MS, local_date, local_day
from adloom.operators.market.traffic import NOT_TRAFFIC, WEEK, Traffic
from adloom.schemas.times import DAY_MS

Row = dict[str, Any]

MOST_ADS = 200

_FACTS = """
CREATE TEMP TABLE facts AS
SELECT *, $advertiser IS NULL OR advertiser_id = $advertiser AS is_own
FROM stored.ad_facts WHERE decision_time >= least($start, $end - 2 * $day) AND decision_time < $end
"""
_SUMS = """
SELECT {keys} sum(impressions)::BIGINT AS impressions, sum(clicks)::BIGINT AS clicks,
    sum(conversions)::BIGINT AS conversions, sum(conversion_value) AS conversion_value,
    sum(charged_micros) AS charged_micros, sum(billed_micros) AS billed_micros
FROM facts WHERE is_own AND is_decided AND decision_time >= {start} GROUP BY ALL {order}
"""
# A campaign that another advertiser has ever had an ad in would show that one's spend.
_BUDGETS = """
WITH terms AS (
    SELECT *, (daily, timezone, pacing, status) IS DISTINCT FROM lag((daily, timezone, pacing, status))
        OVER (PARTITION BY campaign_id ORDER BY received_at) AS is_change
    FROM stored.terms WHERE received_at < $end
)
SELECT campaign_id, daily, coalesce(timezone, 'UTC'), coalesce(pacing, 'asap'), received_at
FROM (FROM terms WHERE is_change QUALIFY received_at = max(received_at) OVER (PARTITION BY campaign_id))
WHERE daily > 0 AND status = 'active' AND ($advertiser IS NULL OR campaign_id IN (
    SELECT campaign_id FROM ad_log WHERE status <> 'deleted' GROUP BY 1
    HAVING bool_and(advertiser_id IS NOT DISTINCT FROM $advertiser)
))
ORDER BY daily DESC, campaign_id
"""
_SPENT = f"""
SELECT campaign_id, decision_time // {QUARTER_MS}, sum(charged_micros)::DOUBLE
FROM facts WHERE charged_micros > 0 AND is_own GROUP BY ALL
"""
_TRAFFIC = f"""
SELECT timestamp // {QUARTER_MS} AS quarter, count(*) FROM events
WHERE decision_status IS DISTINCT FROM 'test' AND type NOT IN {NOT_TRAFFIC}
    AND timestamp >= $first AND timestamp < $end GROUP BY 1
"""


class Budget(Struct):
    """A campaign's last day. The lists have micros so far at each quarter of an hour from its `start`."""

    campaign_id: str
    daily_budget_micros: int
    pacing: str
    timezone: str
    day: date
    start: int
    planned: list[int]
    charged: list[int]  # up to the period's end


class Money(Struct):
    """Sums over the period's decisions. `revenue` has a row for each step that has any."""

    totals: Row
    revenue: list[Row]
    by_day: list[Row]
    by_campaign: list[Row]
    by_ad: list[Row]
    budgets: list[Budget]


def read_money(
    connection: duckdb.DuckDBPyConnection, start: int, end: int, step: int, advertiser: str | None = None
) -> Money:
    """Only what adloom decided counts, since imported and other events have no price."""
    connection.execute(_FACTS, {"advertiser": advertiser, "start": start, "end": end, "day": DAY_MS})

    def sums(keys: str = "", order: str = "") -> list[Row]:
        found = connection.sql(_SUMS.format(keys=keys, order=order, start=start))
        return [dict(zip(found.columns, row, strict=True)) for row in found.fetchall()]

    dearest = "ORDER BY billed_micros DESC, impressions DESC, 1"
    return Money(
        totals={name: value or 0 for name, value in sums()[0].items()},
        revenue=sums(f"decision_time // {step} * {step} AS bucket,", "ORDER BY 1"),
        by_day=sums("day,", "ORDER BY 1"),
        by_campaign=sums("campaign_id,", dearest),
        by_ad=sums("ad_id,", f"{dearest} LIMIT {MOST_ADS}"),
        budgets=_budgets(connection, end, advertiser),
    )


def _budgets(connection: duckdb.DuckDBPyConnection, end: int, advertiser: str | None) -> list[Budget]:
    """Each active daily budget against an even spend over the traffic, from its last change on."""
    campaigns = connection.execute(_BUDGETS, {"end": end, "advertiser": advertiser}).fetchall()
    if not campaigns:
        return []
    traffic, spent, last = Traffic(), defaultdict[str, dict[int, float]](dict), (end - 1) // QUARTER_MS
    first = (last - WEEK) * QUARTER_MS - 2 * DAY_MS
    traffic.counts = dict(connection.execute(_TRAFFIC, {"first": first, "end": end}).fetchall())
    for name, quarter, micros in connection.sql(_SPENT).fetchall():
        spent[name][quarter] = micros
    budgets = []
    for name, budget, zone, pacing, since in campaigns:
        day = local_day(last, zone)
        charged = np.cumsum([0, *(spent[name].get(quarter, 0) for quarter in range(day.start, last + 1))])
        shares, edit = traffic.plan(day, zone), max(since // QUARTER_MS - day.start, 0)
        planned = charged[edit] + max(budget - charged[edit], 0) * (shares - shares[edit]) / (
            1 - shares[edit]
        )
        planned[:edit] = charged[:edit]
        curves = ([round(micros) for micros in curve.tolist()] for curve in (planned, charged))
        budgets.append(
            Budget(name, budget, pacing, zone, local_date(last, zone), day.start * QUARTER_MS, *curves)
        )
    return budgets
