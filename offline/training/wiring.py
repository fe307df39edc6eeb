"""The models' inputs: the ad's ids, every declared attribute and every feature, each wired by its type."""

from collections.abc import Sequence

from adloom.models.inputs.fields import AD_IDS, Field, field_of
from adloom.operators.features.graph import Graph
from adloom.schemas.attributes import AD_PREFIX, CONTEXT_PREFIX, FEATURE_PREFIX, Attributes


def wire(attributes: Attributes, graphs: Sequence[Graph]) -> list[Field]:
    """The ad id comes first among the ad's fields, which the models rely on."""
    return [
        *(field_of(name, "ad", "string") for name in (AD_IDS, "campaign_id", "advertiser_id")),
        *(field_of(AD_PREFIX + name, "ad", dtype) for name, dtype in attributes.ad.items()),
        *(field_of(CONTEXT_PREFIX + name, "request", dtype) for name, dtype in attributes.context.items()),
        *(_feature_field(graph) for graph in graphs),
    ]


def _feature_field(graph: Graph) -> Field:
    categorical = graph.categorical and not graph.dtype.startswith("bool")  # a flag is simplest as 0 or 1
    column = FEATURE_PREFIX + graph.name
    return field_of(
        column, "pair" if graph.per_candidate else "request", graph.dtype, categorical, _holds(graph)
    )


def _holds(graph: Graph) -> str | None:
    """The column whose values a feature repeats, as `last(ad.category, n=20)` does `ad__category`'s."""
    nodes = {node.id: node for node in graph.nodes}
    node = graph.nodes[-1]
    if node.op == "read" and node.params[0] == "last":
        node = nodes[nodes[node.inputs[0]].inputs[2]]
    return str(node.params[0]) if node.op == "input" else None
