"""A simulated marketplace with models, in memory: no files, DuckDB, stemmer or cipher."""

import copy
import runpy
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import torch

from adloom.models.inputs.encoder_builder import EncoderBuilder
from adloom.models.inputs.fields import AD_IDS, field_of
from adloom.models.live import LiveTerm
from adloom.models.nn.exported import export
from adloom.models.nn.own import OwnRanker
from adloom.models.nn.ranker import RankerNetwork
from adloom.models.nn.retriever import RetrieverNetwork
from adloom.models.runtime.trained import ModelConfig, TrainedModel
from adloom.models.training.metrics import Calibration
from adloom.offline.simulator import Simulator, features
from adloom.operators.answers import Stamp
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.definition import Feature
from adloom.operators.pipeline import answer
from adloom.operators.state import State
from adloom.schemas.attributes import AD_PREFIX, CONTEXT_PREFIX, FEATURE_PREFIX
from adloom.schemas.messages import Result
from adloom.schemas.requests import parse_request
from adloom.schemas.settings import Settings
from adloom.schemas.settings.search import SearchSettings
from adloom.schemas.settings.training import RankerSettings, RetrieverSettings
from adloom.schemas.tables import conform, event_schema
from adloom.schemas.words import NO_STEMMING
from benchmarks.gpu import ROOT

NO_STEMS = SearchSettings.model_construct(language=NO_STEMMING)
RATE = FEATURE_PREFIX + "user_category_ctr_7d"  # which decides the clicks of `rows`

_HOLDS = {"recent_clicks": AD_IDS, "recent_categories": "ad__category", "last_category": "ad__category"}
_ADS_AT_ONCE, _ROWS = 20_000, 4096


class _Unsigned:
    def sign_all(self, decisions: Iterable[object]) -> list[str]:
        return ["" for _ in decisions]


class Marketplace:
    """The simulator's ads, with their targeting, caps, budgets and titles, and its features."""

    def __init__(self, ads: int, device: str, searches: float = 0.3) -> None:
        self.device, self.sim = device, Simulator(users=500, ads=ads, budgeted=0.5, searches=searches)
        attributes, written = self.sim.attributes, vars(features).values()
        self.graphs = [compile_feature(each, attributes) for each in written if isinstance(each, Feature)]
        fields = [field_of(name, "ad", "string") for name in (AD_IDS, "campaign_id", "advertiser_id")]
        fields += [field_of(AD_PREFIX + n, "ad", kind) for n, kind in attributes.ad.items() if kind != "text"]
        fields += [field_of(CONTEXT_PREFIX + n, "request", kind) for n, kind in attributes.context.items()]
        for graph in self.graphs:
            side = "pair" if graph.per_candidate else "request"
            fields.append(
                field_of(FEATURE_PREFIX + graph.name, side, graph.dtype, holds=_HOLDS.get(graph.name))
            )
        history = Simulator(users=500, ads=ads).events(min(20 * ads, 100_000))
        self.events, self.rows = conform(history, event_schema(attributes)), self._rows(history)
        builder = EncoderBuilder(fields, 100_000, seed=0)
        builder.add(self.rows)
        self.encoder = builder.encoder()

    def model(self, seed: int = 0, own_ranker: bool = False, **retriever: int) -> TrainedModel:
        """Loaded as a worker loads it. It has random weights and a live term."""
        torch.manual_seed(seed)
        encoder, settings, program = copy.deepcopy(self.encoder), RankerSettings(), None
        towers = RetrieverNetwork(encoder, RetrieverSettings(**retriever))
        ranker: RankerNetwork | OwnRanker = RankerNetwork(encoder, settings)
        if own_ranker:
            module = runpy.run_path(str(ROOT / "examples/own_ranker/my_ranker.py"))["Ranker"]
            ranker = OwnRanker(encoder, settings, module)
            shapes = [(count, settings.dim) for count in (ranker.request_tokens, ranker.candidate_tokens)]
            ranker.own = export(ranker.own, shapes)
            program = ranker.own.program
        config = ModelConfig(
            list(encoder.fields), [graph.to_json() for graph in self.graphs], encoder.ids, encoder.ads,
            towers.settings.model_dump(), settings.model_dump(), 0.05, Calibration(shift=-3), Calibration(),
            live_terms=(LiveTerm("ad_ctr_7d", [0, 0.2], [-1, 1], 0),), program=program,
        )  # fmt: skip
        tensors = TrainedModel("", config, encoder, towers, ranker).tensors()
        model = TrainedModel.from_tensors(f"v{seed + 1}", config, tensors, self.device)
        model.warm()
        return model

    def state(self, model: TrainedModel, device: str | None = None, **more: Any) -> State:
        settings = Settings(attributes=self.sim.attributes, search=NO_STEMS, **more)
        settings = settings.model_copy(update={"device": device or self.device})  # which may be `UNTRIED`
        state, count = State(settings, model=model, signer=_Unsigned()), self.sim.ad_count
        for start in range(0, count, _ADS_AT_ONCE):
            state.fold_ads(self.sim.ads(start, min(start + _ADS_AT_ONCE, count)))
        state.fold_campaigns(self.sim.campaigns())
        state.fold_events(self.events)
        state.settle(self.sim.end)
        return state

    def bodies(self, count: int, **fields: Any) -> list[bytes]:
        return [msgspec.json.encode(request | fields) for request in self.sim.requests(count)]

    def answer(self, state: State, bodies: Sequence[bytes]) -> list[Result]:
        """From requests' JSON to that of their results and their records."""
        attributes, k = state.settings.attributes, state.settings.retrieval.k
        answers = answer(
            state, [parse_request(body, "", attributes, k) for body in bodies], Stamp(self.sim.end)
        )
        for each in answers:
            msgspec.json.encode([each.result, each.retrieval()])
        return [each.result for each in answers]

    def _rows(self, history: pa.Table) -> pa.Table:
        """Logged impressions with their ads, and random values for the features."""
        random, ads = np.random.default_rng(0), self.sim.ads(0, min(self.sim.ad_count, _ROWS))
        count = min(len(history), _ROWS)
        rows = ads.take(random.integers(len(ads), size=count))
        for name in self.sim.attributes.context:
            rows = rows.append_column(CONTEXT_PREFIX + name, history[CONTEXT_PREFIX + name][:count])
        for graph in self.graphs:
            values: Any = random.random(count)
            if source := _HOLDS.get(graph.name):
                values = ads[source].combine_chunks().take(random.integers(len(ads), size=20 * count))
                is_list = graph.dtype.endswith("[]")
                values = (
                    pa.ListArray.from_arrays(np.arange(count + 1) * 20, values) if is_list else values[:count]
                )
            rows = rows.append_column(FEATURE_PREFIX + graph.name, [values])
        return rows
