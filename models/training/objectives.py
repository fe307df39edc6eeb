"""Each model's training objective, and its score on the validation rows."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from adloom.models.inputs.encoder import Inputs
from adloom.models.inputs.fields import SIDES
from adloom.models.nn.ranker import BaseRanker
from adloom.models.nn.retriever import AdVectors, RetrieverNetwork, score_all, score_pairs
from adloom.models.training.fitting import TensorBatch
from adloom.models.training.metrics import Calibration, calibrate

CONVERSION_WEIGHT = 0.5
VALIDATION_NEGATIVES = 1024
_CHUNK = 512


def chunks(batch: TensorBatch, device: torch.device) -> Iterator[TensorBatch]:
    for start in range(0, len(batch["clicked"]), _CHUNK):
        yield {name: values[start : start + _CHUNK].to(device) for name, values in batch.items()}


class RankingObjective:
    """Log loss of clicks, and of conversions among the clicks whose window has closed (NaN elsewhere)."""

    def __init__(self, validation: TensorBatch, keep_negatives: float) -> None:
        self._validation = validation
        # Keeping a share of the negatives multiplies the odds; adding that here keeps it out of the weights.
        self._sampling_shift = -math.log(keep_negatives)

    def loss(self, network: BaseRanker, batch: TensorBatch) -> Tensor:
        clicks, conversions = network(*_sides(batch), batch["position"]).unbind(1)
        click_losses = F.binary_cross_entropy_with_logits(
            clicks + self._sampling_shift, batch["clicked"], reduction="none"
        )
        return self._total(click_losses, conversions, batch)

    def _total(self, click_losses: Tensor, conversions: Tensor, batch: TensorBatch) -> Tensor:
        converted = batch["converted"]
        conversion_loss = F.binary_cross_entropy_with_logits(
            conversions, converted.nan_to_num(), weight=converted.isfinite().float()
        )
        return click_losses.mean() + CONVERSION_WEIGHT * conversion_loss

    def validation_loss(self, network: BaseRanker) -> float:
        """The click log loss as it will be served: with no position, and calibrated."""
        logits, clicked = self.logits(network)[:, 0], self._validation["clicked"]
        if not logits.isfinite().all():
            return math.nan
        fitted = calibrate(logits.numpy(), clicked.numpy())
        return float(F.binary_cross_entropy_with_logits(fitted.scale * logits + fitted.shift, clicked))

    def calibrations(self, network: BaseRanker) -> tuple[Calibration, Calibration]:
        """For clicks and for conversions."""
        clicks, conversions = self.logits(network).numpy().T
        converted = self._validation["converted"]
        known = converted.isfinite().numpy()
        return (
            calibrate(clicks, self._validation["clicked"].numpy()),
            calibrate(conversions[known], converted.numpy()[known]),
        )

    @torch.no_grad()
    def logits(self, network: BaseRanker, limit: int | None = None) -> Tensor:
        rows = {name: values[:limit] for name, values in self._validation.items()}
        return torch.cat([network(*_sides(part)) for part in chunks(rows, network.table.device)]).cpu()


class DelayedObjective(RankingObjective):
    """Log loss where conversions may be yet to come (Chapelle, KDD 2014), since the last look at them.

    `converted` says whether one came between the two looks. `pending_then` and `pending_now` are the shares
    of conversions that come later than each. A row's click counts only while it `is_new`. Over all of its
    looks, a row's losses add up to that of its final labels.
    """

    def __init__(self, rows: TensorBatch, conversion: Calibration) -> None:
        super().__init__(rows, keep_negatives=1)
        self._conversion = conversion

    def _total(self, click_losses: Tensor, conversions: Tensor, batch: TensorBatch) -> Tensor:
        logits = self._conversion.scale * conversions + self._conversion.shift
        then, now = (F.softplus(logits + batch[name].log()) for name in ("pending_then", "pending_now"))
        losses = (then - torch.where(batch["converted"] > 0, logits, now)) * batch["conversion_weight"]
        return (click_losses * batch["is_new"] + CONVERSION_WEIGHT * losses).mean()


class Distillation(RankingObjective):
    """Log loss against another ranker's probabilities. One more pass over the labels would overfit."""

    def __init__(self, validation: TensorBatch, teacher: BaseRanker) -> None:
        super().__init__(validation, keep_negatives=1)
        self._teacher = teacher

    def loss(self, network: BaseRanker, batch: TensorBatch) -> Tensor:
        with torch.no_grad():
            clicks, conversions = self._teacher(*_sides(batch), batch["position"]).sigmoid().unbind(1)
        known = batch["converted"].isfinite()
        return super().loss(
            network, batch | {"clicked": clicks, "converted": conversions.where(known, torch.nan)}
        )


class RetrievalObjective:
    """Sampled softmax of the clicked ad against the catalogue, with a loss that keeps all experts in use.

    Row i of `pool` is the ad with embedding row i, and `weights` say how often to draw it.
    """

    def __init__(self, validation: TensorBatch, pool: Inputs, weights: Tensor, repeat_clicks: bool) -> None:
        self._validation, self._pool, self._repeat_clicks = validation, pool, repeat_clicks
        self._ads = weights.nonzero().squeeze(1)
        self._chances = (weights / weights.sum()).double()
        self._cumulative = self._chances[self._ads].cumsum(0)

    def loss(self, network: RetrieverNetwork, batch: TensorBatch) -> Tensor:
        settings = network.settings
        cross_entropy, shares = self._cross_entropy(network, batch, *self._draw(settings.negatives))
        # Mutual information between rows and experts (arXiv:2407.15462): decisive gates, used evenly.
        information = _entropy(shares.mean(0)) - _entropy(shares).mean()
        return cross_entropy.mean() - settings.balance * information

    def validation_loss(self, network: RetrieverNetwork) -> float:
        drawn = self._draw(VALIDATION_NEGATIVES, torch.Generator().manual_seed(0))
        parts = chunks(self._validation, network.table.device)
        return float(torch.cat([self._cross_entropy(network, part, *drawn)[0] for part in parts]).mean())

    @torch.no_grad()
    def mean_clicked_score(self, network: RetrieverNetwork) -> float:
        parts = chunks(self._validation, network.table.device)
        scores = [
            score_pairs(*network(Inputs.of(part, "request"), Inputs.of(part, "ad")))[0] for part in parts
        ]
        return float(torch.cat(scores).mean())

    def _draw(self, count: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Distinct negatives in order, and the log of each one's chance to be among them: the logQ term."""
        if len(self._ads) <= count:
            return self._ads, torch.zeros(len(self._ads))
        lots = torch.rand(count, dtype=torch.float64, generator=generator) * self._cumulative[-1]
        drawn = self._ads[torch.searchsorted(self._cumulative, lots)].unique()
        return drawn, (1 - (1 - self._chances[drawn]) ** count).log().float()

    def _cross_entropy(
        self, network: RetrieverNetwork, batch: TensorBatch, drawn: Tensor, log_q: Tensor
    ) -> tuple[Tensor, Tensor]:
        request, clicked = Inputs.of(batch, "request"), Inputs.of(batch, "ad")
        rows, device = len(clicked.ids), clicked.ids.device
        queries, ads = network(request, clicked.join(self._pool.take(drawn).to(device)))
        positive, shares = score_pairs(queries, AdVectors(ads.vectors[:rows], ads.biases[:rows]))
        negatives = score_all(queries, AdVectors(ads.vectors[rows:], ads.biases[rows:] - log_q.to(device)))
        own = (
            clicked.ids[:, :1] if self._repeat_clicks else torch.cat([clicked.ids[:, :1], request.history], 1)
        )
        negatives = negatives.masked_fill(_among(own, drawn.to(device)), -1e4)
        return -torch.cat([positive.unsqueeze(1), negatives], 1).log_softmax(1)[:, 0], shares


def _among(own_bw: Tensor, drawn: Tensor) -> Tensor:
    """[b, n]: whether a drawn ad is one of the row's own."""
    places = torch.searchsorted(drawn, own_bw.long()).clamp_(max=len(drawn) - 1)
    places = places.masked_fill(drawn[places] != own_bw, len(drawn))
    return own_bw.new_zeros((len(own_bw), len(drawn) + 1), dtype=torch.bool).scatter_(1, places, True)[:, :-1]


def _sides(batch: TensorBatch) -> list[Inputs]:
    return [Inputs.of(batch, side) for side in SIDES]


def _entropy(shares: Tensor) -> Tensor:
    return -(shares * (shares + 1e-9).log()).sum(-1)
