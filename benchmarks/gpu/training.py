"""A few steps of both models."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from adloom.models.inputs.encoder import Inputs
from adloom.models.inputs.fields import SIDES
from adloom.models.nn.ranker import RankerNetwork
from adloom.models.nn.retriever import RetrieverNetwork
from adloom.models.training.fitting import Fitter, TensorBatch
from adloom.models.training.objectives import RankingObjective, RetrievalObjective
from adloom.models.training.sharding import ProcessGroup
from adloom.schemas.settings.training import RankerSettings, RetrieverSettings
from benchmarks.gpu.market import RATE, Marketplace
from benchmarks.gpu.sections import Figures, Run


@dataclass
class _OneBatch:
    batch: TensorBatch
    rows: int
    steps: int

    def batches(self, size: int, seed: int) -> Iterator[TensorBatch]:
        return iter([self.batch] * self.steps)


def training(run: Run) -> Figures:
    """Each learns one batch again and again, so its loss on that must fall."""
    market = Marketplace(run.checked, run.device)
    rows, encoder = market.rows[: 1024 if run.is_timed else 128], market.encoder
    batch = {name: part for side in SIDES for name, part in encoder.encode(rows, side).named(side).items()}
    clicked = torch.tensor(rows[RATE].to_numpy() > 0.7).float()
    batch |= {"clicked": clicked, "converted": 1 - clicked, "position": torch.arange(len(rows)) % 4}
    ads = Inputs.of(batch, "ad")
    of_ad = torch.zeros(encoder.ads + 1, dtype=torch.int64).index_put(
        (ads.ids[:, 0],), torch.arange(len(rows))
    )
    weights = torch.bincount(ads.ids[:, 0], minlength=len(of_ad)).float()
    for kind, settings, objective in (
        (RetrieverNetwork, RetrieverSettings(), RetrievalObjective(batch, ads.take(of_ad), weights, True)),
        (RankerNetwork, RankerSettings(), RankingObjective(batch, keep_negatives=1)),
    ):
        torch.manual_seed(0)
        network, examples = kind(copy.deepcopy(encoder), settings), _OneBatch(batch, len(rows), 20)
        fitter = Fitter(network, objective, examples, settings, 0, ProcessGroup(run.device))
        with torch.no_grad():
            before = objective.validation_loss(network)
        fitter.run_once(len(rows))
        with torch.no_grad():
            after = objective.validation_loss(network)
        yield f"{network.kind}_loss", [before, after]
        assert after < before, f"the {network.kind} did not learn"
        if run.is_timed:
            yield f"{network.kind}_training_rows_per_s", len(rows) / run.seconds(partial(fitter.learn, batch))
