"""Small builders for the tests of features."""

import pyarrow as pa

from adloom.operators.features import feature
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.engine import FeatureEngine
from adloom.schemas.attributes import Attributes
from adloom.schemas.settings.features import FeatureSettings
from adloom.schemas.tables import event_schema, query_schema

T = 1767268800000
MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000

ATTRIBUTES = Attributes(
    ad={"category": "string", "tags": "string[]", "price": "float", "vector": "float[2]"},
    context={"country": "string", "age": "int", "segments": "string[]", "member": "bool"},
)


def compiled(expression, name="f"):
    return compile_feature(feature(expression, name=name), ATTRIBUTES)


def event_table(rows):
    defaults = {"type": "click", "user_id": "u", "ad_id": "a", "timestamp": T}
    rows = [{"event_id": f"e{i}", **defaults, **row} for i, row in enumerate(rows)]
    return pa.Table.from_pylist(rows, event_schema(ATTRIBUTES))


def query_table(rows):
    defaults = {"user_id": "u", "ad_id": "a", "timestamp": T}
    return pa.Table.from_pylist([defaults | row for row in rows], query_schema(ATTRIBUTES))


def engine_of(*graphs, **settings):
    return FeatureEngine(graphs, FeatureSettings(**settings))


def ask(engine, graph, **query):
    return engine.values(query_table([query]), [graph.id]).column(graph.id)[0].as_py()


def value_of(expression, events=(), **query):
    graph = compiled(expression)
    engine = engine_of(graph)
    engine.fold(event_table(events))
    return ask(engine, graph, **query)
