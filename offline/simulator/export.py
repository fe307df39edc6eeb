"""Simulated tables as the messages that a producer would send."""

from typing import Any

import msgspec
import pyarrow as pa

from adloom.schemas.attributes import AD_PREFIX, CONTEXT_PREFIX
from adloom.schemas.messages import Ad, Campaign, Event

_SPECIAL = {
    **{name: f"{name}::JSON" for name in ("targeting", "keywords", "negative_keywords")},
    "frequency_cap": """CASE WHEN cap_impressions IS NOT NULL
        THEN {'impressions': cap_impressions, 'window': (cap_window_ms // 1000) || 's'} END""",
}


def json_lines(table: pa.Table) -> pa.Array | pa.ChunkedArray:
    """One JSON message for each row of a table of ads, campaigns or events."""
    import duckdb

    names = table.column_names
    message, prefix = (
        (Event, CONTEXT_PREFIX)
        if "type" in names
        else (Ad, AD_PREFIX)
        if "ad_id" in names
        else (Campaign, "")
    )
    attributes = ", ".join(
        f"'{name.removeprefix(prefix)}': \"{name}\"" for name in names if name.startswith(prefix)
    )
    sources = _SPECIAL | {"attributes": f"{{{attributes}}}"}
    held = [name for name in message.__struct_fields__ if name in (*names, "attributes", "frequency_cap")]
    fields = ", ".join(f"'{name}': " + sources.get(name, f'"{name}"') for name in held)
    with duckdb.connect() as connection:
        # Patching an empty object leaves out the null fields.
        lines = connection.from_arrow(table).project(
            f"json_merge_patch('{{}}', to_json({{{fields}}}))::VARCHAR"
        )
        column = lines.to_arrow_table().column(0)
    return column.combine_chunks() if column.nbytes < 2**31 else column


def messages(table: pa.Table) -> list[dict[str, Any]]:
    """The same messages as dicts."""
    return [msgspec.json.decode(line) for line in json_lines(table).to_pylist()]
