"""Which impression a click or conversion belongs to. Training and `adloom sql` share this one rule."""

import duckdb

# `events` and `impressions` are the names of tables. Their `n` is unique, and sorts as the events arrived.
_MACROS = """
-- An impression with no user and no decision could never be matched to its click.
CREATE MACRO adloom_shown(events) AS TABLE
SELECT n, user_id, ad_id, decision_id, timestamp
FROM query_table(events)
WHERE type = 'impression' AND (user_id IS NOT NULL OR decision_id IS NOT NULL)
QUALIFY decision_id IS NULL OR row_number() OVER (PARTITION BY decision_id ORDER BY timestamp, n) = 1;

-- Each outcome with the impression it labels, if any: by decision id, or else the latest earlier one of
-- that user and ad.
CREATE MACRO adloom_attributed(events, outcome_type, impressions, within) AS TABLE
SELECT
    outcome.n,
    outcome.decision_id,
    CASE
        WHEN decided.n IS NOT NULL THEN if(outcome.timestamp <= decided.timestamp + within, decided.n, NULL)
        WHEN outcome.decision_id IS NOT NULL AND latest.decision_id IS NOT NULL THEN NULL
        WHEN outcome.timestamp <= latest.timestamp + within THEN latest.n
    END AS impression
FROM (
    SELECT n, user_id, ad_id, decision_id, timestamp FROM query_table(events) WHERE type = outcome_type
) AS outcome
LEFT JOIN query_table(impressions) AS decided ON decided.decision_id = outcome.decision_id
ASOF LEFT JOIN (
    SELECT user_id, ad_id, timestamp, max(n) AS n, arg_max_null(decision_id, n) AS decision_id
    FROM query_table(impressions) GROUP BY ALL
) AS latest
    ON latest.user_id = outcome.user_id AND latest.ad_id = outcome.ad_id
    AND outcome.timestamp >= latest.timestamp;
"""


def create_outcome_macros(connection: duckdb.DuckDBPyConnection) -> None:
    connection.execute(_MACROS)
