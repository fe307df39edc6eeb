"""The `performance` view: what each ad did and cost on each day."""

import duckdb

from adloom.schemas.settings.training import TrainingSettings
from adloom.schemas.times import parse_duration

_PERFORMANCE = """
-- A row for each impression, click, conversion and charge. One `is_decided` if adloom chose its ad.
CREATE VIEW stored.ad_facts AS
WITH own AS NOT MATERIALIZED (
    SELECT type, ad_id, user_id, value, "timestamp", received_at, advertiser_id,
        adloom_decision(decision_id, decision_status) AS decision_id,
        if(decision_time IS NULL, campaign_id, decision_campaign_id) AS campaign_id,
        coalesce(decision_time, "timestamp") AS decision_time, decision_time IS NOT NULL AS is_decided
    FROM stored.all_events WHERE ad_id IS NOT NULL AND decision_status IS DISTINCT FROM 'test'
),
seen AS (
    FROM own WHERE type IN ('impression', 'click')
    QUALIFY decision_id IS NULL
        OR row_number() OVER (PARTITION BY decision_id, ad_id, type ORDER BY received_at) = 1
),
conversions AS (FROM own WHERE list_contains(adloom_conversion_types(), type)),
-- One that names no decision belongs to its user's last click on the ad, if there is one.
converted AS (
    FROM conversions WHERE decision_id IS NOT NULL AND "timestamp" <= decision_time + {window}
    UNION ALL BY NAME
    SELECT click.* REPLACE (sale.type AS type, sale.value AS value)
    FROM (FROM conversions WHERE decision_id IS NULL) AS sale
    ASOF JOIN (FROM seen WHERE type = 'click') AS click
        ON sale.user_id = click.user_id AND sale.ad_id = click.ad_id AND sale."timestamp" >= click."timestamp"
    WHERE sale."timestamp" <= click."timestamp" + {window}
),
outcomes AS (FROM seen UNION ALL BY NAME FROM converted),
facts AS (
    SELECT ad_id, campaign_id, advertiser_id, day, decision_time, is_decided, type,
        if(type IN ('impression', 'click'), NULL, value) AS value
    FROM adloom_dated('outcomes')
    UNION ALL BY NAME
    SELECT ad_id, campaign_id, day, decision_time, true AS is_decided, charged_micros, billed_micros
    FROM charges
),
-- An ad's advertiser in each campaign, from each arrival on. Workers hear of a move a little later.
sellers AS (
    SELECT DISTINCT ad_id, coalesce(campaign_id, '') AS campaign,
        if(received_at = min(received_at) OVER placed, 0, received_at) AS received_at,
        arg_max_null(advertiser_id, ("timestamp", received_at, "offset", "row")) OVER placed AS advertiser_id
    FROM ad_log WHERE status <> 'deleted' AND NOT imported
    WINDOW placed AS (PARTITION BY ad_id, campaign_id ORDER BY received_at)
)
SELECT day, facts.ad_id, campaign_id, decision_time, is_decided,
    if(is_decided, sellers.advertiser_id, facts.advertiser_id) AS advertiser_id,
    if(type = 'impression', 1, 0) AS impressions, if(type = 'click', 1, 0) AS clicks,
    if(type NOT IN ('impression', 'click'), 1, 0) AS conversions, coalesce(value, 0) AS conversion_value,
    coalesce(charged_micros, 0) AS charged_micros, coalesce(billed_micros, 0) AS billed_micros
FROM facts ASOF LEFT JOIN sellers ON facts.ad_id = sellers.ad_id AND coalesce(campaign_id, '') = campaign
    AND decision_time >= sellers.received_at;

CREATE VIEW performance AS
SELECT day, ad_id, campaign_id, advertiser_id,
    sum(impressions)::BIGINT AS impressions, sum(clicks)::BIGINT AS clicks,
    sum(conversions)::BIGINT AS conversions, sum(conversion_value) AS conversion_value,
    sum(charged_micros) AS charged_micros, sum(billed_micros) AS billed_micros
FROM stored.ad_facts GROUP BY ALL
"""


def create_performance_view(connection: duckdb.DuckDBPyConnection, training: TrainingSettings) -> None:
    """Needs the other views."""
    connection.execute(_PERFORMANCE.format(window=parse_duration(training.conversion_window)))
