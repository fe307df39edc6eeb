import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.features import ad, event, events, user
from adloom.operators.features.planning import count_nodes, describe_change, mermaid
from tests.operators.features.feature_helpers import DAY, T, compiled, engine_of

by_user = events.by(user.id)


def test_shared_nodes_are_counted_once():
    graphs = [compiled(by_user.count(window=window)) for window in ("1h", "2h")]
    size = len(graphs[0].nodes)
    assert count_nodes(graphs) == {"nodes": size + 1, "nodes_unshared": 2 * size}


def test_a_change_says_what_is_shared_and_what_needs_backfill():
    live = [compiled(by_user.count(window="2h")), compiled(ad.price)]
    new = [compiled(by_user.count(window=w), f"count_{w}") for w in ("1h", "3h", None)]
    change = describe_change(live, new)
    assert [(each["nodes_new"], each["backfill"]) for each in change["features"]] == [
        (1, None),
        (1, "3h"),
        (2, "all history"),
    ]
    assert (change["backfill_nodes"], change["nodes_freed"], change["bytes_expected"]) == (2, 2, None)


def test_memory_from_a_tenth_of_the_events_is_within_a_factor_of_two():
    rng, count = np.random.default_rng(0), 200_000
    logged = pa.table(
        {
            "timestamp": np.sort(T - rng.integers(10 * DAY, size=count)),
            "user_id": pa.array(rng.integers(10_000, size=count)).cast(pa.string()),
            "ad_id": pa.array(rng.integers(300, size=count)).cast(pa.string()),
        }
    )
    counts = [events.by(user.id, ad.id).count(), events.by(ad.id).count(), by_user.count(window="1h")]
    graphs = [compiled(each) for each in [*counts, events.by(ad.id).count(window="3d")]]
    planned = describe_change([], graphs, logged[-count // 10 :], count)["features"]
    for graph, each in zip(graphs, planned, strict=True):
        engine = engine_of(graph)
        engine.evict(T)
        engine.fold(logged)
        assert np.log2(each["bytes_expected"] / engine.nbytes) == pytest.approx(0, abs=1)


def test_the_picture_has_every_node_and_edge_and_keeps_text_as_text():
    graph = compiled(events.where(event.type == '"]<b>\nclick').by(user.id).count(window="1d"), "clicks")
    picture = mermaid(graph, {graph.nodes[0].id})
    assert all(f"n{node.id}[" in picture for node in graph.nodes)
    assert picture.count("-->") == sum(len(node.inputs) for node in graph.nodes)
    assert picture.count(":::shared") == 1
    assert '["count over 1d = clicks"]' in picture
    assert "#34;#93;#60;b#62;" in picture
