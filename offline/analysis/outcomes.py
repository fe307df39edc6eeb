"""Attribution: which impression a click or conversion belongs to, in training and `adloom sql` alike."""

import duckdb

from adloom.offline.duck import sql_text
from adloom.schemas.settings.training import TrainingSettings

# `events` and `impressions` are the names of tables. Their `n` is unique, and sorts as the events arrived.
_MACROS = """
-- What to give the macros below as an event's decision id: one that failed its check ties nothing together.
CREATE MACRO adloom_decision(id, status) AS if(status IN ('forged', 'mismatched'), NULL, id);

-- An impression with no user and no decision counts only as far as such rows come with their own labels.
-- Otherwise it could never be matched to its click.
-- A decision is its id and its ad, since other ad servers' logs often have one id for a whole page.
CREATE MACRO adloom_shown(events) AS TABLE
SELECT n, event_id, user_id, ad_id, decision_id, timestamp
FROM query_table(events)
WHERE type = 'impression' AND (
    user_id IS NOT NULL OR decision_id IS NOT NULL OR timestamp <= (
        SELECT max(timestamp) FROM query_table(events) WHERE user_id IS NULL AND ends_with(event_id, ':click')
    )
)
QUALIFY decision_id IS NULL OR row_number() OVER (PARTITION BY decision_id, ad_id ORDER BY timestamp, n) = 1;

-- Each outcome with the impression it labels, if any: by decision id, or the row whose label it was (the
-- event id ROW:TYPE), or else the latest earlier one of that user and ad.
CREATE MACRO adloom_attributed(events, outcome_types, impressions, within) AS TABLE
SELECT
    outcome.n,
    outcome.decision_id,
    CASE
        WHEN decided.n IS NOT NULL THEN if(outcome.timestamp <= decided.timestamp + within, decided.n, NULL)
        WHEN own.n IS NOT NULL THEN if(outcome.timestamp <= own.timestamp + within, own.n, NULL)
        WHEN outcome.decision_id IS NOT NULL AND latest.decision_id IS NOT NULL THEN NULL
        WHEN outcome.timestamp <= latest.timestamp + within THEN latest.n
    END AS impression
FROM (
    SELECT n, user_id, ad_id, decision_id, timestamp,
        if(ends_with(event_id, ':' || type), left(event_id, -1 - length(type)), NULL) AS row_id
    FROM query_table(events) WHERE list_contains(outcome_types, type)
) AS outcome
LEFT JOIN query_table(impressions) AS decided
    ON decided.decision_id = outcome.decision_id AND decided.ad_id = outcome.ad_id
LEFT JOIN (
    SELECT event_id, max(n) AS n, max(timestamp) AS timestamp
    FROM query_table(impressions) GROUP BY ALL
) AS own ON own.event_id = outcome.row_id
ASOF LEFT JOIN (
    SELECT user_id, ad_id, timestamp, max(n) AS n, arg_max_null(decision_id, n) AS decision_id
    FROM query_table(impressions) GROUP BY ALL
) AS latest
    ON latest.user_id = outcome.user_id AND latest.ad_id = outcome.ad_id
    AND outcome.timestamp >= latest.timestamp;
"""


def create_outcome_macros(connection: duckdb.DuckDBPyConnection, training: TrainingSettings) -> None:
    types = ", ".join(map(sql_text, training.conversion_types))
    connection.execute(f"CREATE MACRO adloom_conversion_types() AS [{types}]::VARCHAR[]")
    connection.execute(_MACROS)
