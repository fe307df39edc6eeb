"""The `spend` view: what each campaign was charged each day, and how much of that can be billed."""

from collections import Counter
from datetime import date
from typing import Any

import duckdb

from adloom.operators.market.campaigns import NANOS, QUARTER_MS, local_date


def _in_force(term: str, is_named: str) -> str:
    """A term as the newest message so far has it. One that stops the campaign changes only those it names."""
    newest = f"""arg_max_null({term}, ("timestamp", received_at, "offset", "row"))"""
    arrived = "PARTITION BY campaign_id ORDER BY received_at"
    return f"{newest} FILTER (status = 'active' OR {term} {is_named}) OVER ({arrived})"


_SPEND = f"""
CREATE OR REPLACE VIEW spend AS
WITH charges AS (
    SELECT decision_campaign_id AS campaign_id, type, received_at,
        decision_time // {QUARTER_MS} AS quarter,
        price_micros::HUGEINT * if(bid_type = 'cpc', {NANOS}, 1) AS nanos,
        (received_at, decision_time, decision_id) AS place
    FROM events
    WHERE decision_status = 'valid' AND type = if(bid_type = 'cpc', 'click', 'impression')
    QUALIFY row_number() OVER (PARTITION BY decision_id ORDER BY place) = 1
),
-- A campaign's terms from each arrival in Kafka on.
terms AS (
    SELECT DISTINCT campaign_id, received_at,
        {_in_force("daily_budget_micros", "IS NOT NULL")} AS daily,
        {_in_force("lifetime_budget_micros", "IS NOT NULL")} AS lifetime,
        {_in_force("timezone", "<> 'UTC'")} AS timezone
    FROM campaign_log
),
termed AS (
    SELECT charges.*, daily, lifetime, coalesce(terms.timezone, 'UTC') AS timezone
    FROM charges ASOF LEFT JOIN terms
        ON charges.campaign_id = terms.campaign_id AND charges.received_at >= terms.received_at
),
days AS (
    SELECT *, adloom_local_date(quarter, timezone) AS day FROM (SELECT DISTINCT quarter, timezone FROM termed)
),
-- Consecutive charges with one day and the same budgets are billed as one.
runs AS (
    SELECT *, row_number() OVER (PARTITION BY campaign_id ORDER BY place)
        - row_number() OVER (PARTITION BY campaign_id, day, daily, lifetime ORDER BY place) AS run
    FROM termed JOIN days USING (quarter, timezone)
),
stretches AS (
    SELECT campaign_id, day, daily, lifetime, min(place) AS first, sum(nanos) AS nanos,
        count_if(type = 'click')::BIGINT AS clicks, count_if(type = 'impression')::BIGINT AS impressions
    FROM runs GROUP BY campaign_id, day, daily, lifetime, run
)
SELECT campaign_id, unnest(
    adloom_bill(list({{
        'day': day, 'daily': daily, 'lifetime': lifetime, 'nanos': nanos::VARCHAR,
        'clicks': clicks, 'impressions': impressions
    }} ORDER BY first)),
    recursive := true
)
FROM stretches GROUP BY campaign_id
"""

_STRETCHES = (
    "STRUCT(day DATE, daily BIGINT, lifetime BIGINT, nanos VARCHAR, clicks BIGINT, impressions BIGINT)[]"
)
_DAYS = "STRUCT(day DATE, clicks BIGINT, impressions BIGINT, charged_micros HUGEINT, billed_micros HUGEINT)[]"


def create_spend_view(connection: duckdb.DuckDBPyConnection) -> None:
    """Needs `events`, and `campaign_log` with the archive's offset and row."""
    type_ = connection.sqltype
    connection.create_function(
        "adloom_local_date", local_date, [type_("BIGINT"), type_("VARCHAR")], type_("DATE")
    )
    connection.create_function("adloom_bill", _bill, [type_(_STRETCHES)], type_(_DAYS))
    connection.execute(_SPEND)


def _bill(stretches: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One campaign's days. Each bill depends on those before it, which no window function can express."""
    days: dict[date, Counter[str]] = {}
    nanos = billed = 0
    for stretch in stretches:
        day = days.setdefault(stretch["day"], Counter())
        # Fractions of a micro carry over, so rounding loses less than one in the campaign's life.
        charge, nanos = divmod(nanos + int(stretch["nanos"]), NANOS)
        bill = charge
        for budget, used in ((stretch["daily"], day["billed_micros"]), (stretch["lifetime"], billed)):
            if budget is not None:
                bill = min(bill, max(budget - used, 0))
        billed += bill
        day.update(
            clicks=stretch["clicks"],
            impressions=stretch["impressions"],
            charged_micros=charge,
            billed_micros=bill,
        )
    return [{"day": day, **totals} for day, totals in sorted(days.items())]
