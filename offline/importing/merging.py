"""The second pass of an import, in DuckDB so that it spills to disk: drop repeats and add labels.

It works on views. `briefs` has every event of the files, and `with_labels` and `unsure` the whole of those
that have labels or may be repeats. `staged` has every ad, or every such possible repeat. `held` has what
earlier imports hold and will go on holding, and `carried` the part of `held` that moves here because its
segment is superseded.
"""

from collections.abc import Iterator

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.offline.duck import sql_name
from adloom.offline.importing.identity import BRIEF
from adloom.offline.sorting import BATCH_ROWS
from adloom.storage.imports import SegmentKind

HELD_EVENT_COLUMNS = ["event_id", "type", "user_id", "ad_id", "decision_id", "timestamp"]
# In history a row has one time, so these are filled in last.
SAME_AS_TIMESTAMP = ("received_at", "logged_at")

# Most events have an id that occurs once, and are stored as they stand.
_DOUBTFUL = f"""
CREATE TABLE doubtful AS
SELECT sequence FROM briefs WHERE like_a_twins OR key IN (
    SELECT key FROM briefs GROUP BY key HAVING count(*) > 1
    UNION ALL SELECT key FROM (SELECT {BRIEF} FROM held) SEMI JOIN briefs USING (key)
)
"""
# An id belongs to the type that had it first, so a click with its impression's id is named as a label is.
_NAMED = """
CREATE VIEW staged AS FROM with_labels SEMI JOIN doubtful USING (sequence)
UNION ALL BY NAME FROM unsure ANTI JOIN with_labels USING (sequence);

CREATE TABLE named AS
SELECT sequence, source, CASE coalesce(held_type, arg_min(type, sequence) OVER (PARTITION BY event_id))
    WHEN type THEN event_id ELSE event_id || ':' || type END AS event_id
FROM staged LEFT JOIN (SELECT event_id, type AS held_type FROM held) USING (event_id) WHERE NOT unnamed
UNION ALL
SELECT sequence, source, left(event_id, 25)
    || row_number() OVER (PARTITION BY source, event_id ORDER BY len(labels) DESC NULLS LAST, sequence)
FROM staged WHERE unnamed;

CREATE TABLE fresh AS
SELECT min(sequence) AS sequence, event_id FROM named ANTI JOIN held USING (event_id) GROUP BY event_id
"""
# Within a file, the first of repeated rows gives the labels. Another file may add to them.
_LABELLED = """
CREATE MACRO label_events(rows) AS TABLE
SELECT * EXCLUDE (label) REPLACE (
    event_id || ':' || label.type AS event_id, label.type AS type, label.value AS value,
    coalesce(label.timestamp, timestamp) AS timestamp
)
FROM (SELECT * EXCLUDE (labels, unnamed), unnest(labels) AS label FROM query_table(rows));

CREATE VIEW sure AS FROM with_labels ANTI JOIN doubtful USING (sequence);
CREATE VIEW firsts AS
SELECT with_labels.* REPLACE (first.event_id AS event_id) FROM with_labels
JOIN (SELECT min(sequence) AS sequence, event_id FROM named GROUP BY source, event_id)
    AS first USING (sequence);

CREATE TABLE labelled AS
SELECT * EXCLUDE (sequence) FROM (
    FROM label_events(sure)
    UNION ALL (FROM label_events(firsts)
        QUALIFY row_number() OVER (PARTITION BY event_id ORDER BY sequence) = 1)
) ANTI JOIN held USING (event_id) ANTI JOIN fresh USING (event_id)
"""
_EVENTS = """
SELECT staged.* EXCLUDE (labels, sequence, unnamed) REPLACE (fresh.event_id AS event_id)
FROM staged JOIN fresh USING (sequence)
UNION ALL BY NAME FROM labelled
"""
_ADS = "SELECT * EXCLUDE (labels, sequence, unnamed) FROM staged SEMI JOIN fresh USING (sequence)"


def find_doubtful(connection: duckdb.DuckDBPyConnection, rows: int) -> NDArray[np.bool_]:
    """Make the table `doubtful`. Returns, by `sequence`, which events are in it."""
    connection.execute(_DOUBTFUL)
    is_doubtful = np.zeros(rows, np.bool_)
    for batch in connection.sql("FROM doubtful").to_arrow_reader(BATCH_ROWS):
        is_doubtful[batch["sequence"].to_numpy()] = True
    return is_doubtful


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
    """Make the view `added`, of what the staged rows add. Returns how many of the files' rows are new."""
    if kind == "ads":
        connection.execute(f"CREATE TABLE fresh AS {_fresh_ads(schema)}; CREATE VIEW added AS {_ADS}")
        return _count(connection, "fresh")
    connection.execute(f"{_NAMED}; {_LABELLED}; CREATE VIEW added AS {_EVENTS}")
    return _count(connection, "briefs") - _count(connection, "staged") + _count(connection, "fresh")


def _count(connection: duckdb.DuckDBPyConnection, table: str) -> int:
    return int(connection.sql(f"SELECT count(*) FROM {table}").fetchall()[0][0])


def merged_rows(
    connection: duckdb.DuckDBPyConnection, kind: SegmentKind, schema: pa.Schema
) -> Iterator[pa.Table]:
    """The rows of `added` and `carried`, in no order."""
    columns = ", ".join(sql_name(name) for name in schema.names if name not in SAME_AS_TIMESTAMP)
    kept = "carried" if kind == "events" else "carried ANTI JOIN added USING (ad_id, timestamp)"
    rows = connection.sql(f"SELECT {columns} FROM added UNION ALL SELECT {columns} FROM {kept}")
    for batch in rows.to_arrow_reader(BATCH_ROWS):
        yield pa.Table.from_batches([batch])


def _fresh_ads(schema: pa.Schema) -> str:
    """The last row for an ad and time holds, and is new unless it says what already holds then."""
    said = (name for name in schema.names if name not in ("source", *SAME_AS_TIMESTAMP))
    content = f"md5(json_array({', '.join(map(sql_name, said))})::VARCHAR)"
    return (
        f"SELECT max(sequence) AS sequence FROM staged GROUP BY ad_id, timestamp "
        f"HAVING arg_max({content}, sequence) NOT IN (SELECT {content} FROM held)"
    )
