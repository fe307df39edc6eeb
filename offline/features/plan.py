"""A release's plan: what it would change, and what that would cost the workers."""

from collections.abc import Sequence
from typing import Any

from adloom.offline.features.lifecycle import change_of, chosen_definitions, held_graphs, model_pins
from adloom.offline.features.trial import sample_history
from adloom.operators.features.graph import Graph
from adloom.operators.features.planning import describe_change, mermaid
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases


def plan_features(settings: Settings, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Totals, and a row for each feature. One that changes or is asked for by name has a `mermaid` graph."""
    releases = Releases(Storage(settings))
    definitions, live = chosen_definitions(settings, names), releases.features()
    before = [Graph.from_json(graph) for graph in held_graphs(releases, settings)]
    after = {name: Graph.from_json(graph) for name, graph in live.items()}
    after |= {each.name: each.graph for each in definitions if each.graph}
    pinned = [Graph.from_json(graph) for graph in model_pins(releases)[1]]

    sample = sample_history(settings)
    events = sample.events if len(sample.events) else None
    totals = describe_change(before, [*pinned, *after.values()], events, sample.total_events)
    costs = {cost["id"]: cost for cost in totals.pop("features")}
    shared = {node.id for graph in before for node in graph.nodes}
    rows = []
    for definition in definitions:
        change = change_of(definition, live)
        row = {"name": change.name, "action": change.action, "id": change.id, "error": change.error}
        if graph := definition.graph:
            row |= costs[graph.id] | {"name": graph.name}
            row["mermaid"] = mermaid(graph, shared) if names or change.action != "unchanged" else None
        rows.append(row)
    # A file that fails to load may hold any name.
    all_known = not names and all(each.name.isidentifier() for each in definitions)
    unwritten = sorted(live.keys() - {each.name for each in definitions}) if all_known else []
    return {"features": rows, **totals, "live_but_not_written": unwritten}
