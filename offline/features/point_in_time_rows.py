"""`features at`: rows in any order, each given back with its features as of its time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from adloom.offline.features.point_in_time import features_at
from adloom.offline.sorting import sorted_tables
from adloom.operators.features.graph import Graph
from adloom.schemas.attributes import CONTEXT_PREFIX, FEATURE_PREFIX, Attributes, check_attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.tables import query_schema

Row = Mapping[str, Any]

_LINES = pa.schema({"number": pa.int64(), "line": pa.large_string()})


def lines_with_features(
    settings: Settings, graphs: Sequence[Graph], batches: Iterable[Sequence[Row]], delay_ms: int = 0
) -> Iterator[list[str]]:
    """Each row as a line of JSON with `features` added, in the order given."""
    queries = sorted_tables(_queries(batches, settings.attributes), "timestamp")
    answered = features_at(settings, graphs, queries, delay_ms, fill_ads=True)
    for table in sorted_tables((_lines(table, graphs) for table in answered), "number"):
        yield table["line"].to_pylist()


def _queries(batches: Iterable[Sequence[Row]], attributes: Attributes) -> Iterator[pa.Table]:
    schema, declared = pa.schema([*query_schema(attributes), *_LINES]), attributes.context_types
    count = 0
    for batch in batches:
        queries = []
        for row in batch:
            count += 1
            try:
                if row.get("timestamp") is None:
                    raise AdloomError("it has no timestamp; give the time that its features are wanted at.")
                context, _ = check_attributes(row.get("attributes") or {}, declared)
            except AdloomError as error:
                raise AdloomError(f"row {count}: {error}") from None
            query = {CONTEXT_PREFIX + name: value for name, value in context.items()}
            query |= {name: row.get(name) for name in ("timestamp", "user_id", "ad_id")}
            query["query"] = None if row.get("query") is None else str(row["query"])
            queries.append(query | {"number": count, "line": msgspec.json.encode(row).decode()})
        yield pa.Table.from_pylist(queries, schema)


def _lines(table: pa.Table, graphs: Sequence[Graph]) -> pa.Table:
    columns = {graph.name: table[FEATURE_PREFIX + graph.name].to_pylist() for graph in graphs}
    lines = []
    for index, line in enumerate(table["line"].to_pylist()):
        row = msgspec.json.decode(line)
        row["features"] = {name: column[index] for name, column in columns.items()}
        lines.append(msgspec.json.encode(row).decode())
    return pa.table([table["number"], pa.array(lines, pa.large_string())], schema=_LINES)
