"""The `charges` and `spend` views: what was charged, and how much of that can be billed."""

from collections import Counter
from datetime import date
from typing import Any

import duckdb

from adloom.operators.market.days import QUARTER_MS, local_date
from adloom.operators.market.repeats import TIE_CHARACTERS
from adloom.operators.market.sales import NANOS


def _in_force(term: str, is_named: str) -> str:
    """A term as the newest message so far has it. One that stops the campaign changes only those it names."""
    newest = f"""arg_max_null({term}, ("timestamp", received_at, "offset", "row"))"""
    arrived = "PARTITION BY campaign_id ORDER BY received_at"
    return f"{newest} FILTER (status = 'active' OR {term} {is_named}) OVER ({arrived})"


_TERMS = f"""
-- A campaign's terms from each arrival in Kafka on.
CREATE VIEW stored.terms AS
SELECT DISTINCT campaign_id, received_at,
    {_in_force("daily_budget_micros", "IS NOT NULL")} AS daily,
    {_in_force("lifetime_budget_micros", "IS NOT NULL")} AS lifetime,
    {_in_force("timezone", "<> 'UTC'")} AS timezone,
    {_in_force("pacing", "<> 'asap'")} AS pacing,
    {_in_force("status", "IS NOT NULL")} AS status
FROM campaign_log;

-- Rows with a campaign_id, received_at and decision_time, each with the terms then and its local day.
CREATE MACRO adloom_dated(source) AS TABLE
WITH termed AS (
    SELECT own.*, daily, lifetime, coalesce(terms.timezone, 'UTC') AS timezone,
        decision_time // {QUARTER_MS} AS quarter
    FROM query_table(source) AS own ASOF LEFT JOIN stored.terms AS terms
        ON own.campaign_id = terms.campaign_id AND own.received_at >= terms.received_at
),
days AS (
    SELECT *, adloom_local_date(quarter, timezone) AS day FROM (SELECT DISTINCT quarter, timezone FROM termed)
)
FROM termed JOIN days USING (quarter, timezone);
"""

_CHARGES = f"""
CREATE VIEW charges AS
WITH paying AS (
    SELECT decision_id, decision_ad_id AS ad_id, decision_campaign_id AS campaign_id,
        decision_user_id AS user_id, type, price_micros, received_at, decision_time,
        if(decision_user_id IS NULL, 0, repeat_window_ms) AS window_ms,
        greatest(least("timestamp", received_at), decision_time) AS clicked_at
    FROM events
    WHERE decision_status = 'valid' AND type = if(bid_type = 'cpc', 'click', 'impression')
),
marked AS (
    SELECT *, false AS is_repeat FROM paying WHERE coalesce(window_ms, 0) = 0
    UNION ALL
    SELECT *, coalesce(clicked_at < max(clicked_at + window_ms) OVER (
        PARTITION BY user_id, ad_id
        ORDER BY clicked_at, decision_time, decision_id[{TIE_CHARACTERS.start + 1}:{TIE_CHARACTERS.stop}]
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ), false)
    FROM paying WHERE window_ms > 0
),
voids AS (
    SELECT decision_id, min(received_at) AS voided_at
    FROM events WHERE decision_status = 'valid' AND type = 'void' GROUP BY 1
),
sales AS (
    SELECT *, (received_at, decision_time, decision_id) AS place,
        CASE WHEN is_repeat THEN 'repeated' WHEN voided_at IS NOT NULL THEN 'voided' ELSE 'charged' END
            AS status,
        price_micros::HUGEINT * if(status <> 'charged', 0, if(type = 'click', {NANOS}, 1)) AS nanos
    FROM marked LEFT JOIN voids USING (decision_id)
    QUALIFY row_number() OVER (PARTITION BY decision_id ORDER BY is_repeat, received_at) = 1
),
-- Fractions of a micro carry over, so rounding loses less than one in the campaign's life.
totalled AS (
    SELECT *, sum(nanos) OVER so_far // {NANOS} AS total,
        total - (sum(nanos) OVER so_far - nanos) // {NANOS} AS charged_micros,
        -- Consecutive charges with one day and the same budgets are billed as one stretch.
        (day, daily, lifetime) IS DISTINCT FROM lag((day, daily, lifetime)) OVER so_far AS is_start
    FROM adloom_dated('sales')
    WINDOW so_far AS (PARTITION BY campaign_id ORDER BY place ROWS UNBOUNDED PRECEDING)
),
stretched AS (
    SELECT *, (count_if(is_start) OVER so_far)::BIGINT AS stretch
    FROM totalled WINDOW so_far AS (PARTITION BY campaign_id ORDER BY place ROWS UNBOUNDED PRECEDING)
),
bills AS (
    SELECT campaign_id, unnest(list(stretch ORDER BY stretch)) AS stretch,
        unnest(list(before ORDER BY stretch)) + unnest(adloom_bill(list(
            {{'day': day, 'daily': daily, 'lifetime': lifetime, 'micros': micros::VARCHAR}} ORDER BY stretch
        ))) AS billed_to
    FROM (
        SELECT campaign_id, stretch, day, daily, lifetime, sum(charged_micros) AS micros,
            min(total - charged_micros) AS before
        FROM stretched GROUP BY ALL
    )
    GROUP BY campaign_id
)
SELECT decision_id, own.campaign_id, ad_id, user_id, day, type, price_micros, status, charged_micros,
    greatest(charged_micros - greatest(total - billed_to, 0), 0) AS billed_micros,
    decision_time, received_at, voided_at
FROM stretched AS own JOIN bills
    ON own.campaign_id IS NOT DISTINCT FROM bills.campaign_id AND own.stretch = bills.stretch;

CREATE VIEW spend AS
SELECT campaign_id, day,
    count(*) FILTER (status = 'charged' AND type = 'click') AS clicks,
    count(*) FILTER (status = 'charged' AND type = 'impression') AS impressions,
    sum(charged_micros) AS charged_micros, sum(billed_micros) AS billed_micros
FROM charges GROUP BY campaign_id, day
"""

_STRETCHES = "STRUCT(day DATE, daily BIGINT, lifetime BIGINT, micros VARCHAR)[]"


def create_spend_views(connection: duckdb.DuckDBPyConnection) -> None:
    """Needs the schema `stored`, `events`, and `campaign_log` with the archive's offset and row."""
    type_ = connection.sqltype
    connection.create_function(
        "adloom_local_date", local_date, [type_("BIGINT"), type_("VARCHAR")], type_("DATE")
    )
    connection.create_function("adloom_bill", _bill, [type_(_STRETCHES)], type_("HUGEINT[]"))
    connection.execute(_TERMS + _CHARGES)


def _bill(stretches: list[dict[str, Any]]) -> list[int]:
    """One campaign's bills. Each depends on those before it, which no window function can express."""
    days: Counter[date] = Counter()
    bills, lifetime = [], 0
    for stretch in stretches:
        bill = int(stretch["micros"])
        for budget, used in ((stretch["daily"], days[stretch["day"]]), (stretch["lifetime"], lifetime)):
            if budget is not None:
                bill = min(bill, max(budget - used, 0))
        days[stretch["day"]] += bill
        lifetime += bill
        bills.append(bill)
    return bills
