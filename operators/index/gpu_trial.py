"""The trial that a GPU must pass before it serves: a small index and a small model, against references."""

import copy
import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from adloom.models.inputs.encoder_builder import EncoderBuilder
from adloom.models.inputs.fields import AD_IDS, field_of
from adloom.models.interface import ExpertQuery, Requests, Retriever
from adloom.models.nn.ranker import RankerNetwork
from adloom.models.nn.retriever import RetrieverNetwork
from adloom.models.runtime.gpu.networks import RecordedNetworks
from adloom.models.runtime.networks import TorchNetworks
from adloom.models.runtime.trained import ModelConfig, Networks, TrainedModel
from adloom.models.training.metrics import Calibration
from adloom.operators.baseline import Baseline
from adloom.operators.index import reference
from adloom.operators.index.ad_index import AdIndex
from adloom.operators.index.quantize import quantize_queries
from adloom.operators.index.search import Search
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import Attributes
from adloom.schemas.rows import ArrowRows
from adloom.schemas.settings.retrieval import RetrievalSettings
from adloom.schemas.settings.training import RankerSettings, RetrieverSettings

_ADS, _KNOWN, _K = 10_000, 100, 20  # enough for two rounds
_ATTRIBUTES = Attributes(ad={"kind": "string", "price": "float"}, context={"age": "int"})
_FIELDS = [
    field_of(AD_IDS, "ad", "string"),
    field_of("ad__kind", "ad", "string"),
    field_of("ad__price", "ad", "float"),
    field_of("context__age", "request", "int"),
    field_of("feature__recent", "request", "string[]", holds=AD_IDS),
]


def wrong_part(device: str) -> str | None:
    """The first part that does not give the reference's results there, if any."""
    ads = _ads()
    ids = ads["ad_id"][:_KNOWN].to_pylist()
    asked = {
        "context__age": range(_KNOWN),
        "feature__recent": [ids[at : at + at % 4] for at in range(_KNOWN)],
    }
    rows = pa.table({name: ads[name][:_KNOWN] for name in ads.column_names} | asked)
    on_cpu = _networks(rows)
    there = TorchNetworks(*(copy.deepcopy(each).to(device) for each in vars(on_cpu).values()))
    requests, counts = Requests(ArrowRows(rows[:3])), np.array([_KNOWN - 10, 0, 10])

    outputs = []
    both: list[Networks] = [on_cpu, RecordedNetworks(there)]
    for networks in both:
        queries = networks.queries(encoded := networks.encode(requests))
        logits = networks.logits(encoded, ArrowRows(rows), counts)
        outputs.append([logits, *networks.embed_ads(rows), *(part for query in queries for part in query)])
    if not all(np.allclose(wanted, got, 1e-3, 1e-3) for wanted, got in zip(*outputs, strict=True)):
        return "model"

    config = ModelConfig(_FIELDS, [], 0, 0, None, None, 0.05, Calibration(), None)
    catalog, model = Catalog(_ATTRIBUTES), TrainedModel("", config, there.encoder, there.retriever, None)
    catalog.apply(ads)
    # Kernels are compiled for each shape, and every project starts with the baseline's.
    baseline = Baseline()
    if not _scans_right(catalog, model, queries, device):
        return "scan"
    return None if _scans_right(catalog, baseline, baseline.queries(requests), device) else "scan"


def _scans_right(catalog: Catalog, model: Retriever, queries: Sequence[ExpertQuery], device: str) -> bool:
    index = AdIndex(catalog, RetrievalSettings(), model, device)
    run_now(index.cluster())
    searches = [
        Search(queries[0], 0, _K, {"age": 3}),
        Search(queries[1], 0, _K, {"age": 9}, exclude=range(0, 800, 8)),
        Search(queries[2], 0, _K, {"age": 5}, candidates=np.arange(0, _ADS, 3)),
    ]
    masks = np.array([index.eligible(search) for search in searches])
    expected = reference.top_k(index.ads, quantize_queries(queries), masks, [_K] * len(searches))
    return all(
        np.array_equal(found.slots, best.slots)
        and np.array_equal(found.scores, best.scores)
        and found.eligible == best.eligible
        for found, best in zip(index.search(searches), expected, strict=True)
    )


def _ads() -> pa.Table:
    rules = [json.dumps({"attribute": "age", "range": [age, age + 1]}) for age in range(10)]
    return pa.table(
        {
            "ad_id": [str(at) for at in range(_ADS)],
            "status": ["active"] * _ADS,
            "bid_type": ["cpc"] * _ADS,
            "bid_micros": 1000 + np.arange(_ADS) % 97 * 100,
            "timestamp": [0] * _ADS,
            "targeting": [rules[at // 7 % 10] for at in range(_ADS)],
            "ad__kind": [str(at % 30) for at in range(_ADS)],
            "ad__price": np.arange(_ADS) % 11 / 2,
        }
    )


def _networks(rows: pa.Table) -> TorchNetworks:
    builder = EncoderBuilder(_FIELDS, 1000, seed=0)
    builder.add(rows)
    encoder = builder.encoder()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        networks = RetrieverNetwork(encoder, RetrieverSettings()), RankerNetwork(encoder, RankerSettings())
    return TorchNetworks(encoder, networks[0].eval(), networks[1].eval())
