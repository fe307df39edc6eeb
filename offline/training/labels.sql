-- From the views `events` and `decisions` to the table `labelled`: one row for each impression whose click
-- window has closed, and one for each click that labels no impression. `n` numbers the events.

CREATE TABLE shown AS FROM adloom_shown('events');
CREATE TABLE clicks AS FROM adloom_attributed('events', ['click'], 'shown', getvariable('click_window'));
CREATE TABLE clicked AS FROM shown WHERE n IN (SELECT impression FROM clicks);
CREATE TABLE conversions AS FROM adloom_attributed('events', adloom_conversion_types(), 'clicked', getvariable('conversion_window'));

-- An open window drops the row whatever has happened in it: keeping only its positives would skew the rates.
CREATE TABLE labels AS
SELECT
    shown.n,
    true AS shown,
    clicked.n IS NOT NULL AS clicked,
    CASE WHEN clicked.n IS NOT NULL AND shown.timestamp + getvariable('conversion_window') <= getvariable('until')
        THEN converted.n IS NOT NULL
    END AS converted,
    converted.timestamp - shown.timestamp AS conversion_delay
FROM shown
LEFT JOIN clicked ON clicked.n = shown.n
LEFT JOIN (
    SELECT impression AS n, min(timestamp) AS timestamp FROM conversions JOIN events USING (n) GROUP BY impression
) AS converted ON converted.n = shown.n
WHERE shown.timestamp + getvariable('click_window') <= getvariable('until')
UNION ALL
SELECT n, false, true, NULL, NULL
FROM clicks JOIN (SELECT n, ad_id FROM events) USING (n)
QUALIFY impression IS NULL
    AND (decision_id IS NULL OR row_number() OVER (PARTITION BY decision_id, ad_id ORDER BY n) = 1);

-- A row's own time is never after it was logged, so a producer's fast clock cannot show it its own label.
CREATE TABLE labelled AS
SELECT * FROM (
    SELECT
        coalesce(decisions.timestamp, least(events.timestamp, events.logged_at)) AS timestamp,
        -- A degraded result was scored as one with no user.
        if(decisions.decision_id IS NULL, events.user_id, if(decisions.degraded, NULL, decisions.user_id)) AS user_id,
        coalesce(events.position, decisions.rank) AS position,
        if(decisions.decision_id IS NULL, events.query, decisions.request ->> '$.query') AS query,
        events.* EXCLUDE (timestamp, user_id, position, query, type, logged_at, decision_id, event_id),
        labels.* EXCLUDE (n),
        hash(events.event_id, events.timestamp, events.ad_id) AS row_id,
        decisions.positions,
        decisions.arm,
        if(decisions.decision_id IS NULL, NULL, coalesce(decisions.request ->> '$.attributes', '{}')) AS context_extra,
        CASE WHEN getvariable('candidate_attributes') > 0 THEN list_filter(
            json_extract(decisions.request, '$.candidates[*]'),
            lambda item: json_extract_string(item, '$.ad_id') = events.ad_id AND json_type(item, '$.attributes') = 'OBJECT'
        )[1] ->> '$.attributes' END AS candidate_extra
    FROM labels
    JOIN events ON events.n = labels.n
    LEFT JOIN (FROM decisions QUALIFY row_number() OVER (PARTITION BY decision_id ORDER BY timestamp) = 1) AS decisions
        ON decisions.decision_id = events.decision_id
)
WHERE timestamp >= getvariable('since') AND timestamp < getvariable('before');
