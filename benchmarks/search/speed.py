"""Matching and the top 200 beside tantivy, and what a query or a filter adds to a whole request."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from adloom.offline.simulator import Simulator
from adloom.offline.simulator.vocabulary import CATEGORIES
from adloom.operators.pipeline import trace
from adloom.operators.state import State
from adloom.schemas.requests import check_request
from adloom.schemas.words import words_of
from benchmarks.harness import time_in_turns
from benchmarks.in_memory import searches, tend, whole_request
from benchmarks.search.peer import Tantivy

_QUERIES, _WARM_UP, _ROUNDS = 500, 400, 5


def measure_speed(state: State, sim: Simulator, peer: Tantivy) -> tuple[dict, dict]:
    for request in sim.requests(_WARM_UP):  # to which the index fits its metric, as a worker's does
        whole_request(state, msgspec.json.encode({**request, "query": None}), sim.end)
    tend(state)
    requests = searches(sim, _QUERIES, 10)
    matching, whole = _matching(state, sim, peer, requests), _whole_requests(state, sim, requests)
    figures = {f"{name}_ms": seconds / _QUERIES * 1000 for name, seconds in (matching | whole).items()}
    figures |= {"catalog_bytes_per_ad": state.catalog.nbytes // sim.ad_count}
    return figures, {
        "vs_tantivy": min(seconds for name, seconds in matching.items() if name != "matching")
        / matching["matching"],
        "query_cost": whole["request_with_query"] / whole["request"],
    }


def _matching(
    state: State, sim: Simulator, peer: Tantivy, requests: list[dict[str, Any]]
) -> dict[str, float]:
    """Each side goes from the query's text to its top 200. adloom is given the towers' output."""
    settings, texts = state.settings, [request["query"] for request in requests]
    k, language = settings.retrieval.k, settings.search.language
    asked = [
        trace(state, check_request(each, "", settings.attributes, k), sim.end).searches[0]
        for each in requests
    ]

    def ours() -> list[int]:
        each = (
            replace(search, words=words_of(text, language)) for search, text in zip(asked, texts, strict=True)
        )
        return [state.index.search([search])[0].eligible for search in each]

    def theirs(**how: bool) -> list[int | None]:
        return [peer.search(text, k, **how).count for text in texts]

    if ours() != theirs(count=True):
        raise AssertionError("adloom and tantivy match different numbers of ads.")
    sides = {"matching": ours, "tantivy": theirs, "tantivy_any_word": partial(theirs, any_word=True)}
    return time_in_turns(sides, _ROUNDS, time.process_time)


def _whole_requests(state: State, sim: Simulator, requests: list[dict[str, Any]]) -> dict[str, float]:
    random = np.random.default_rng(0)

    def category() -> dict[str, Any]:
        return {"query": None, "filter": {"attribute": "category", "in": [CATEGORIES[random.integers(12)]]}}

    changes = {
        "request": lambda: {"query": None},
        "request_with_query": dict,
        "request_with_category": category,
        "request_with_query_and_new_range": lambda: {
            "filter": {"attribute": "price", "range": [random.uniform(0, 20), None]}
        },
    }

    def send(change: Any) -> None:
        for request in requests:
            whole_request(state, msgspec.json.encode(request | change()), sim.end)

    return time_in_turns(
        {name: partial(send, each) for name, each in changes.items()}, _ROUNDS, time.process_time
    )
