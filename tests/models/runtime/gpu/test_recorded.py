"""The networks as a GPU records them. On the host a graph is a call, and meta tensors show what it may do."""

import copy
import gc
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from adloom.kernels.hashing import hash_strings
from adloom.models.inputs.fields import field_of
from adloom.models.interface import Requests
from adloom.models.nn.exported import AtenCall, AtenGraph, Exported
from adloom.models.nn.own import OwnRanker
from adloom.models.nn.ranker import RankerNetwork
from adloom.models.nn.retriever import RetrieverNetwork
from adloom.models.runtime.gpu import graphs
from adloom.models.runtime.gpu.networks import RecordedNetworks
from adloom.models.runtime.networks import TorchNetworks
from adloom.schemas.rows import ArrowRows
from adloom.schemas.settings.training import RankerSettings, RetrieverSettings


def program(*more):
    """A user's ranker, which sums two dimensions of each candidate's tokens."""
    steps = [
        AtenCall("all", "aten.sum.dim_IntList", [{"value": "candidate"}, [1]], {}),
        AtenCall("two", "aten.slice.Tensor", [{"value": "all"}, 1, 0, 2], {}),
    ]
    return Exported(AtenGraph(["request", "candidate"], {}, [*steps, *more], "two"), {})


@pytest.fixture(params=["wukong", "own ranker", "no ranker", "ids alone"])
def networks(request, rows, encoder, builder, shaken):
    torch.manual_seed(0)
    if request.param == "ids alone":
        encoder = builder(rows, [field_of("ad_id", "ad", "string")])
    ranker = RankerNetwork(encoder, RankerSettings())
    if request.param == "own ranker":
        ranker = OwnRanker(encoder, RankerSettings(), lambda *_: program())
    retriever = shaken(RetrieverNetwork(encoder, RetrieverSettings(dim=16)))
    return TorchNetworks(encoder, retriever, None if request.param == "no ranker" else shaken(ranker))


def outputs(networks, rows, places, counts):
    """Each request's query and logits. Half of the ads in the histories are in the catalogue."""
    known = pa.array(hash_strings(rows["ad_id"][:25]).view(np.int64))
    asked = networks.encode(
        Requests(
            ArrowRows(rows.take(places)), lambda hashes: ArrowRows(rows.take(pc.index_in(hashes, known)))
        )
    )
    candidates = rows.take(np.concatenate([np.arange(count) for count in counts]))
    logits = np.split(networks.logits(asked, ArrowRows(candidates), np.array(counts)), np.cumsum(counts)[:-1])
    return [[*query, own] for query, own in zip(networks.queries(asked), logits, strict=True)]


@pytest.mark.parametrize("counts", [[200], [0, 1, 256, 257, 600, 0, *range(14)], [1] * 70])
def test_they_give_what_torch_does(networks, rows, counts):
    case = rows, np.arange(len(counts)), counts
    for found, expected in zip(
        outputs(RecordedNetworks(networks), *case), outputs(networks, *case), strict=True
    ):
        for part, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(part, wanted, rtol=1e-4, atol=1e-4)


class Operators(TorchDispatchMode):
    _should_skip_dynamo = staticmethod(lambda: False)  # or torch spends seconds importing its compiler

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        tensors = [each for each in tree_leaves([arguments, keywords]) if torch.is_tensor(each)]
        self.seen.append((operator, [(each.device.type, each.shape) for each in tensors]))
        return operator(*arguments, **keywords or {})


def test_every_batch_runs_the_same_operators_on_the_same_shapes(networks, rows):
    recorded, seen = RecordedNetworks(networks), []
    for places, counts in (([3], [1]), (range(16), [200] * 16)):
        outputs(recorded, rows, np.array(places), counts)
        with Operators() as operators:
            recorded._towers.replay(), recorded._ranker.replay()
        seen.append(operators.seen)
    assert seen[0] == seen[1] and len(seen[0]) > 50


def test_no_operator_needs_the_host(networks):
    """A meta tensor has no values to read, so a step that would wait for the device raises."""
    parts = copy.deepcopy([networks.encoder, networks.retriever, networks.ranker])
    recorded = RecordedNetworks(TorchNetworks(*(each and each.to("meta") for each in parts)))
    for graph in (recorded._towers, recorded._ranker):
        with Operators() as operators:
            assert graph.replay().is_meta
        assert {device for _, tensors in operators.seen for device, _ in tensors} == {"meta"}


def test_a_ranker_whose_shapes_depend_on_its_data_is_not_recorded():
    assert program().is_static
    for operator in ("aten.nonzero.default", "aten.index.Tensor", "aten.index_put.default"):
        assert not program(AtenCall("found", operator, [{"value": "two"}], {})).is_static


def test_tf32_is_off_whatever_it_was(encoder):
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = True
    RecordedNetworks(TorchNetworks(encoder, None, None))
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_is_ended_on_its_own_stream_with_the_collector_off(monkeypatch, fails):
    steps = []

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            steps.append((pool, capture_error_mode))

        def capture_end(self):
            steps.append("end")

    @contextmanager
    def on(stream):
        steps.append(stream)
        yield

    def run():
        steps.append(gc.isenabled())
        if fails:
            raise RuntimeError

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(wait_stream=lambda _: None))
    with pytest.raises(RuntimeError) if fails else nullcontext():
        graphs._capture(run, "side", "pool")
    assert steps == ["side", ("pool", "thread_local"), False, "end"] and gc.isenabled()
