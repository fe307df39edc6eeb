"""The models' inputs: the ad's ids, the query, the declared attributes and the features, each by its type."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from adloom.models.inputs.fields import AD_IDS, Field, Side, field_of, words_field
from adloom.operators.features import ad, cross, feature, overlap, query, when
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.expressions import Expr
from adloom.operators.features.graph import SELECTIONS, Graph
from adloom.schemas.attributes import AD_PREFIX, CANDIDATE_PREFIX, CONTEXT_PREFIX, FEATURE_PREFIX
from adloom.schemas.settings import Settings

OWN_PREFIX = "search."  # of the features that a model brings itself. No written one can have it


def search_features(settings: Settings) -> list[Graph]:
    """How a query's words meet those of each text of the ads."""
    wanted: dict[str, Expr] = {}
    for name in (column.removeprefix(AD_PREFIX) for column in settings.attributes.ad_texts):
        shared = overlap(query, ad[name])
        wanted |= {
            "query_words": query.length(),
            f"query_in_{name}": shared / query.length(),
            f"{name}_in_query": shared / ad[name].length(),
        }
        # One end of a query names the kind of product. The word before it tells a phone from a case for one.
        for end, word in (("first", query.words()[0]), ("last", query.words()[-1])):
            place = (words := ad[name].words()).index(word)
            wanted[f"{end}_word_in_{name}"] = place
            wanted[f"before_{end}_word_in_{name}"] = cross(when(place > 0, words[place - 1]), buckets=2**53)
    attributes, language = settings.attributes, settings.search.language
    return [
        replace(compile_feature(feature(each, name="search"), attributes, language), name=OWN_PREFIX + name)
        for name, each in wanted.items()
    ]


def wire(settings: Settings, graphs: Sequence[Graph], has_queries: bool) -> list[Field]:
    """The ad id comes first among the ad's fields, which the models rely on."""
    attributes, language = settings.attributes, settings.search.language

    def declared(prefix: str, side: Side, types: Mapping[str, str]) -> Iterator[Field]:
        for name, dtype in types.items():
            column = prefix + name
            yield words_field(column, side, language) if dtype == "text" else field_of(column, side, dtype)

    return [
        *(field_of(name, "ad", "string") for name in (AD_IDS, "campaign_id", "advertiser_id")),
        *declared(AD_PREFIX, "ad", attributes.ad),
        *declared(CONTEXT_PREFIX, "request", attributes.context),
        *([words_field("query", "request", language)] if has_queries else []),
        *declared(CANDIDATE_PREFIX, "pair", attributes.candidate),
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
    if node.op == "item" and nodes[node.inputs[1]].op == "read":
        node = nodes[node.inputs[1]]
    if node.op == "read" and node.params[0] in SELECTIONS:
        node = nodes[nodes[node.inputs[0]].inputs[2]]
    return str(node.params[0]) if node.op == "input" else None
