"""The GPU's results against the CPU's."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import torch
import triton

from adloom.models.interface import Requests
from adloom.models.runtime.trained import TrainedModel
from adloom.operators.index import gpu_trial, resolve_device
from adloom.operators.market.days import QUARTER_MS
from adloom.operators.state import State
from adloom.operators.tasks import run_now
from adloom.operators.variants import Arms, Treatment
from adloom.schemas.rows import ArrowRows
from benchmarks.gpu.market import Marketplace
from benchmarks.gpu.sections import Figures, Run

_TOLERANCE = 1e-3


def trial(run: Run) -> Figures:
    """What a worker checks at start."""
    yield from {"torch": torch.__version__, "triton": triton.__version__}.items()
    if run.is_timed:
        yield "gpu", torch.cuda.get_device_name()
    # Called directly, since a worker gives only the last line of a traceback.
    assert (part := gpu_trial.wrong_part(run.device)) is None, f"the trial {part} is wrong"
    if run.is_timed:
        resolve_device("cuda")


def results(run: Run) -> Figures:
    """Whole answers, with search, pacing, exploration, live biases and a user's own ranker on trial.

    The CPU's index is given the GPU's models, so its answers must have the same bytes.
    """
    market, shape = Marketplace(run.checked, run.device), {} if run.is_timed else {"dim": 16}
    models = market.model(**shape), market.model(seed=1, own_ranker=True, experts=2, **shape)
    error = max(_error(market, model) for model in models)
    yield "largest_model_error", error
    assert error < _TOLERANCE, "a model's outputs differ from the CPU's"

    gpu, cpu = (_with_everything(market, *models, device) for device in (run.device, "cpu"))
    titles, seen = market.sim.ads(0, 32 if run.is_timed else 3)["ad__title"].to_pylist(), set()
    bodies = [body for title in titles for query in (None, title) for body in market.bodies(1, query=query)]
    for clustered in (False, True) if run.is_timed else (True,):
        for index in gpu.indexes if clustered else ():
            run_now(index.cluster())
        expected = market.answer(cpu, bodies)
        for size in run.batches if run.is_timed else run.batches[-1:]:
            batches = (bodies[at : at + size] for at in range(0, len(bodies), size))
            found = [result for batch in batches for result in market.answer(gpu, batch)]
            assert msgspec.json.encode(found) == msgspec.json.encode(expected), f"batches of {size} differ"
        for result in expected:
            seen |= {result.arm} | {"search" for ad in result.ads if ad.relevance is not None}
            seen |= {"exploration" for ad in result.ads if ad.explored}
    seen |= {"pacing" for index in gpu.indexes if any(map(index.discount_of, range(len(index))))}
    assert seen == {"control", "treatment", "search", "exploration", "pacing"}, f"only {seen} were tried"
    yield "requests_as_on_the_cpu", len(bodies)


def _error(market: Marketplace, model: TrainedModel) -> float:
    on_cpu, outputs = TrainedModel.from_tensors("", model.config, model.tensors(), "cpu"), []
    rows, counts = market.rows[:1000], np.array([200, 0, 500, 300])
    for each in (model, on_cpu):
        requests = Requests(ArrowRows(rows[:4]))
        queries = [part for query in each.queries(requests) for part in query]
        outputs.append([*queries, *each.embed_ads(rows), *each.rank(requests, ArrowRows(rows), counts)])
    return float(np.max([np.abs(found - expected).max() for found, expected in zip(*outputs, strict=True)]))


def _with_everything(market: Marketplace, live: TrainedModel, other: TrainedModel, device: str) -> State:
    state, now = market.state(live, device, exploration={"share": 0.2}), market.sim.end
    arms = Arms((Treatment("own ranker", 0.5, other),))
    state.use_arms(arms, run_now(state.prepare_arms(arms)))
    paced: list[dict[str, Any]] = market.sim.campaigns().to_pylist()[::2]
    terms = {"pacing": "even", "timezone": "UTC", "daily_budget_micros": 10**7}
    state.fold_campaigns(
        pa.Table.from_pylist([each | terms for each in paced], market.sim.campaigns().schema)
    )
    for each in paced:  # far ahead of their plans
        state.ledger.campaigns.pacer.charged(each["campaign_id"], now // QUARTER_MS - 1, 9 * 10**9)
    state.settle(now)
    return state
