"""What makes two events the same: their ids, and the hashes by which an import compares them."""

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

# A row with no id is named by what it says and by its number among the rows of its file that say the same.
# So twins in one file both count, while files that overlap do not. Labels are left out, as a later export
# may have more of them. Stored ids depend on this text. Until its twins are known, each is the first.
_DIGITS, _FIRST = 24, "-1"
_TWIN = f"^[0-9a-f]{{{_DIGITS}}}-[0-9]+$"

# All that finding repeats and counting need of an event, in few bytes. Two ids that share a `key` by chance
# only get a closer look.
BRIEF = """
hash(event_id) AS key, type, timestamp, user_id IS NULL AND ends_with(event_id, ':click') AS is_own_click,
nullif(hash(ad_id), hash(NULL)) AS ad, nullif(hash(user_id), hash(NULL)) AS "user",
nullif(hash(decision_id), hash(NULL)) AS decision
"""


def content_ids(connection: duckdb.DuckDBPyConnection, said: pa.Table) -> pa.ChunkedArray:
    """An id for each row, from all of these columns. Each row has a value in one at least."""
    # Each value has its name, so that a column with no values changes no id.
    parts: list[str | pa.ChunkedArray] = []
    for name in sorted(name for name in said.column_names if said[name].null_count < len(said)):
        lead, texts = f"\x1f{name}=", _texts(connection, said[name])
        parts += (
            [pc.binary_join_element_wise(lead, texts, "").fill_null("")]
            if texts.null_count
            else [lead, texts]
        )
    # The first value has no mark before it.
    if isinstance(parts[0], str):
        text = pc.binary_join_element_wise(parts[0][1:], *parts[1:], "")
    else:
        text = pc.binary_replace_slice(pc.binary_join_element_wise(*parts, ""), 0, 1, "")
    connection.register("batch", pa.table({"said": text}))
    digests = connection.sql("SELECT md5(said) FROM batch").to_arrow_table().column(0)
    return pc.binary_replace_slice(digests, _DIGITS, 32, _FIRST)


def _texts(connection: duckdb.DuckDBPyConnection, values: pa.ChunkedArray) -> pa.ChunkedArray:
    """The values as DuckDB writes them, which for some types is as Arrow does."""
    if pa.types.is_string(values.type) or pa.types.is_integer(values.type):
        return values.cast(pa.string())
    connection.register("batch", pa.table({"cell": values}))
    return connection.sql("SELECT cell::VARCHAR FROM batch").to_arrow_table().column(0)


def briefs(connection: duckdb.DuckDBPyConnection, events: pa.Table) -> pa.Table:
    """The BRIEF of each staged event, its `sequence`, and whether it came with an id `like_a_twins`."""
    like_a_twins = pc.invert(events["unnamed"])
    if pc.any(like_a_twins).as_py():
        like_a_twins = pc.and_(like_a_twins, pc.match_substring_regex(events["event_id"], _TWIN))
    connection.register(
        "batch", events.select(["event_id", "type", "timestamp", "user_id", "ad_id", "decision_id"])
    )
    found = connection.sql(f"SELECT {BRIEF} FROM batch").to_arrow_table()
    return found.append_column("sequence", events["sequence"]).append_column("like_a_twins", like_a_twins)
