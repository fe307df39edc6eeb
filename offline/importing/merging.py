"""The second pass of an import, in DuckDB so that it spills to disk: drop repeats, sort, and count.

It works on three views. `staged` has the checked rows of the files, `held` what earlier imports hold and
will go on holding, and `carried` the part of `held` that moves here because its segment is superseded.
"""

from collections.abc import Iterator

import duckdb
import pyarrow as pa

from adloom.offline.duck import sql_name, sql_text
from adloom.offline.importing.report import ImportReport
from adloom.storage.imports import BATCH_ROWS, SegmentKind

HELD_EVENT_COLUMNS = ["event_id", "type", "user_id", "ad_id", "timestamp", "source"]

# A row with no id is named by what it says and by its number among the rows of its file that say the same.
# So twins in one file both count, while files that overlap do not. Labels are left out, as a later export
# may have more of them. Stored ids depend on this text.
_NAMED = """
CREATE VIEW named AS
SELECT sequence, source, event_id FROM staged WHERE event_id IS NOT NULL
UNION ALL
SELECT sequence, source,
    content || '-' || row_number() OVER (PARTITION BY source, content ORDER BY labelled DESC, sequence)
FROM (
    SELECT sequence, source, len(labels) AS labelled, md5(concat_ws(chr(31), {said}))[:24] AS content
    FROM staged WHERE event_id IS NULL
)
"""
_FRESH_EVENTS = """
SELECT min(sequence) AS sequence, event_id FROM named ANTI JOIN held USING (event_id) GROUP BY event_id
"""
# Within a file, the first of repeated rows gives the labels. Another file may add to them.
_REPEATED_EVENTS = """
FROM (SELECT min(sequence) AS sequence, event_id FROM named GROUP BY source, event_id)
ANTI JOIN fresh USING (sequence)
"""
_LABELLED = """
CREATE TABLE labelled AS
SELECT * EXCLUDE (sequence) FROM (
    SELECT * EXCLUDE (label, label_time) REPLACE (
        event_id || ':' || label.type AS event_id, label.type AS type, label.value AS value,
        label_time AS timestamp, label_time AS received_at, label_time AS logged_at
    )
    FROM (
        SELECT *, coalesce(label.timestamp, timestamp) AS label_time FROM (
            SELECT staged.* EXCLUDE (labels) REPLACE (firsts.event_id AS event_id), unnest(labels) AS label
            FROM staged JOIN ({firsts}) AS firsts USING (sequence) WHERE len(labels) > 0
        )
    )
) ANTI JOIN held USING (event_id)
QUALIFY row_number() OVER (PARTITION BY event_id ORDER BY sequence) = 1
"""
_EVENTS = """
SELECT staged.* EXCLUDE (labels, sequence) REPLACE (fresh.event_id AS event_id)
FROM staged JOIN fresh USING (sequence)
UNION ALL BY NAME FROM labelled
"""
_ADS = "SELECT * EXCLUDE (labels, sequence) FROM staged SEMI JOIN fresh USING (sequence)"
_LONE_CLICKS = """
WITH clicks AS (SELECT coalesce(user_id, '') AS user_id, ad_id, timestamp FROM brief WHERE type = 'click'),
shown AS (
    SELECT coalesce(user_id, '') AS user_id, ad_id, timestamp
    FROM (FROM brief UNION ALL BY NAME FROM held) WHERE type = 'impression'
),
firsts AS (
    SELECT user_id, ad_id, min(timestamp) AS first
    FROM shown SEMI JOIN clicks USING (user_id, ad_id) GROUP BY ALL
)
SELECT count(*) FROM clicks LEFT JOIN firsts USING (user_id, ad_id) WHERE first IS NULL OR first > timestamp
"""


def hold_latest_ads(connection: duckdb.DuckDBPyConnection, superseded: list[int]) -> None:
    """Make `held` and `carried` from `versions`, without the rows that a later segment has overruled."""
    connection.execute(
        "CREATE VIEW held AS FROM versions "
        "QUALIFY segment = max(segment) OVER (PARTITION BY ad_id, timestamp)"
    )
    connection.execute(
        f"CREATE VIEW carried AS FROM held WHERE list_contains({superseded}::BIGINT[], segment)"
    )


def drop_repeats(connection: duckdb.DuckDBPyConnection, kind: SegmentKind, schema: pa.Schema) -> int:
    """Make the view `added`, of what the staged rows add. Returns how many of those rows are new."""
    if kind == "ads":
        connection.execute(f"CREATE TABLE fresh AS {_fresh_ads(schema)}; CREATE VIEW added AS {_ADS}")
        return _count(connection, "fresh")
    # Each value has its name, so that a column with no values changes no id.
    names = sorted(set(schema.names) - {"event_id", "received_at", "logged_at", "source"})
    said = ", ".join(f"{sql_text(name + '=')} || {sql_name(name)}::VARCHAR" for name in names)
    connection.execute(f"{_NAMED.format(said=said)}; CREATE TABLE fresh AS {_FRESH_EVENTS}")
    fresh, firsts = _count(connection, "fresh"), "FROM fresh"
    if fresh < _count(connection, "staged"):
        firsts += f" UNION ALL {_REPEATED_EVENTS}"
    connection.execute(f"{_LABELLED.format(firsts=firsts)}; CREATE VIEW added AS {_EVENTS}")
    return fresh


def _count(connection: duckdb.DuckDBPyConnection, table: str) -> int:
    return int(connection.sql(f"SELECT count(*) FROM {table}").fetchall()[0][0])


def sorted_rows(
    connection: duckdb.DuckDBPyConnection, kind: SegmentKind, schema: pa.Schema
) -> Iterator[pa.Table]:
    """The new segment's rows, in its order."""
    columns = ", ".join(map(sql_name, schema.names))
    kept = "carried" if kind == "events" else "carried ANTI JOIN added USING (ad_id, timestamp)"
    query = (
        f"SELECT {columns} FROM added UNION ALL SELECT {columns} FROM {kept} "
        f"ORDER BY timestamp, {'event_id' if kind == 'events' else 'ad_id'}"
    )
    for batch in connection.sql(query).to_arrow_reader(BATCH_ROWS):
        yield pa.Table.from_batches([batch]).cast(schema)


def count_events(connection: duckdb.DuckDBPyConnection, ads: pa.Table, report: ImportReport) -> None:
    """Fill in the report's figures about the added events. `ads` has each imported ad_id and timestamp."""
    connection.register("ads", ads)
    connection.execute("CREATE TABLE brief AS SELECT type, user_id, ad_id, timestamp FROM added")
    by_type = connection.sql(
        "SELECT type, count(*), min(timestamp), max(timestamp) FROM brief GROUP BY type ORDER BY 2 DESC, 1"
    ).fetchall()
    if not by_type:
        return
    types, counts, starts, ends = zip(*by_type, strict=True)
    report.types, report.start, report.end = dict(zip(types, counts, strict=True)), min(starts), max(ends)
    if impressions := report.types.get("impression"):
        report.click_rate = report.types.get("click", 0) / impressions
    report.clicks_without_impression = connection.sql(_LONE_CLICKS).fetchall()[0][0]
    report.unknown_ads, report.events_with_unknown_ad = connection.sql(
        "SELECT count(DISTINCT ad_id), count(ad_id) FROM brief "
        "LEFT JOIN (SELECT ad_id, min(timestamp) AS since FROM ads GROUP BY ad_id) USING (ad_id) "
        "WHERE since IS NULL OR since > timestamp"
    ).fetchall()[0]
    connection.execute("DROP TABLE brief")


def _fresh_ads(schema: pa.Schema) -> str:
    """The last row for an ad and time holds, and is new unless it says what already holds then."""
    content = f"md5(json_array({', '.join(sql_name(n) for n in schema.names if n != 'source')})::VARCHAR)"
    return (
        f"SELECT max(sequence) AS sequence FROM staged GROUP BY ad_id, timestamp "
        f"HAVING arg_max({content}, sequence) NOT IN (SELECT {content} FROM held)"
    )
