"""The plan of a release: the nodes, backfill and memory that it needs, and a diagram of each feature."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pyarrow as pa

from adloom.operators.features.graph import Graph, Node, ReadParams, is_list
from adloom.schemas.settings.features import FeatureSettings
from adloom.schemas.times import format_duration


def count_nodes(graphs: Iterable[Graph]) -> dict[str, int]:
    """The size of the merged plan, and of the graphs each on its own."""
    ids = [node.id for graph in graphs for node in graph.nodes]
    return {"nodes": len(set(ids)), "nodes_unshared": len(ids)}


def describe_change(
    live: Iterable[Graph], new: Sequence[Graph], sample: pa.Table | None = None, total_events: int = 0
) -> dict[str, Any]:
    """The cost of going from the live graphs to the new ones, in all and for each.

    Memory is extrapolated from `sample`, the newest of `total_events` events, and is None without one.
    """
    from adloom.operators.features.plan import Plan  # loads Numba, which counting and drawing do not need
    from adloom.operators.features.store import FOREVER, window_of

    before = Plan(live)
    expected = None if sample is None else expected_bytes(new, sample, total_events)
    held = {node.id for graph in before.graphs.values() for node in graph.nodes}

    def cost(nodes: Collection[Node]) -> dict[str, Any]:
        reads = [node for node in nodes if node.op == "read"]
        cold = [read for read in reads if window_of(read) > before.spans.get(read.inputs[0], 0)]
        states, backfilled = ({read.inputs[0] for read in each} for each in (reads, cold))
        reach = max(map(window_of, cold), default=0)
        shared = sum(node.id in held for node in nodes)
        return {
            "nodes_shared": shared,
            "nodes_new": len(nodes) - shared,
            "backfill_nodes": len(backfilled),
            "backfill": None if not cold else "all history" if reach == FOREVER else format_duration(reach),
            "bytes_expected": None if expected is None else sum(expected[id_] for id_ in states),
            "bytes_new": None if expected is None else sum(expected[id_] for id_ in backfilled),
        }

    nodes = {node.id: node for graph in new for node in graph.nodes}
    features = [{"name": graph.name, "id": graph.id, **cost(graph.nodes)} for graph in new]
    return {**cost(nodes.values()), "nodes_freed": len(held - nodes.keys()), "features": features}


def expected_bytes(graphs: Sequence[Graph], sample: pa.Table, total_events: int) -> dict[str, int]:
    """The size that each stateful node will reach.

    State grows about as a power of the number of events: keys by user and ad nearly in step with it, keys by
    country hardly at all. The power is measured between half the sample and all of it.
    """
    from adloom.operators.features.engine import FeatureEngine
    from adloom.operators.features.plan import Plan

    sample = sample.sort_by("timestamp")
    first, last = (sample["timestamp"][row].as_py() for row in (0, -1)) if len(sample) else (0, 0)
    engine = FeatureEngine(graphs, FeatureSettings(memory_limit_mb=2**20))
    engine.evict(last)
    engine.fold(sample[len(sample) // 2 :])
    half = engine.bytes_in_use()
    engine.fold(sample[: len(sample) // 2])

    spans, expected = Plan(graphs).spans, {}
    for id_, size in engine.bytes_in_use().items():
        samples_in_window = min(spans[id_] / max(last - first, 1), total_events / max(len(sample), 1))
        power = min(max(math.log2(size / half[id_]), 0), 1) if half[id_] else 1
        expected[id_] = round(size * max(samples_in_window, 1) ** power)
    return expected


def mermaid(graph: Graph, shared_ids: Collection[str] = ()) -> str:
    """The graph as a Mermaid flowchart. State is a cylinder, and nodes that are already live are grey."""
    lines = ["flowchart LR"]
    for node in graph.nodes:
        label = _label(node) + (f" = {graph.name}" if node.id == graph.id else "")
        text = "".join(
            letter if letter.isalnum() or letter in " _.,=" else f"#{ord(letter)};" for letter in label
        )
        shape = f'[("{text}")]' if node.op == "state" else f'["{text}"]'
        lines.append(f"    n{node.id}{shape}{':::shared' if node.id in shared_ids else ''}")
        roles = _ROLES.get(node.op, ("", "", ""))
        for id_, role in zip(node.inputs, roles, strict=False):
            lines.append(f"    n{id_} -->{f'|{role}|' if role else ''} n{node.id}")
    return "\n".join([*lines, "    classDef shared fill:#eee,stroke:#999,color:#666"])


_ROLES = {
    "state": ("where", "by", "value"),
    "read": ("", "key", "at"),
    "when": ("if", "then", "otherwise"),
    **dict.fromkeys(["subtract", "divide", "modulo", "power", "less", "less_equal"], ("left", "right")),
}


def _label(node: Node) -> str:
    match node.op, node.params:
        case "input", (column, *_):
            return str(column).replace("__", ".", 1)
        case "constant", values:
            text = repr(list(values) if is_list(node.dtype) else values[0])
            return text if len(text) <= 40 else f"{text[:40]}..."
        case "state", (kind, hop, _):
            return f"{kind}, tiles of {format_duration(hop)}" if hop else f"{kind}, lifetime"
        case "read", params:
            name, window, offset, argument = ReadParams(*params)
            label = name if argument is None else f"{name} {argument}"
            label += f" over {format_duration(window)}" if window else ""
            return f"{label}, until {format_duration(offset)} ago" if offset else label
        case "hour" | "weekday", (_, timezone):
            return f"{node.op} in {timezone}"
    return node.op.replace("_", " ")
