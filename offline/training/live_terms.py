"""Giving a trained retriever its live terms."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from msgspec.structs import replace
from torch import Tensor

from adloom.models.runtime.trained import TrainedModel
from adloom.models.training.live_terms import Choices, fit_live_terms
from adloom.models.training.metrics import Array, Calibration
from adloom.offline.training.moments import TRENDING, Moments
from adloom.offline.training.scoring import Evaluator
from adloom.operators.features.graph import Graph
from adloom.schemas.attributes import FEATURE_PREFIX

_RIVALS = 48
_MOST_CLICKS = 4096
_LEAST_Z = 2.0


def click_directions(graphs: Sequence[Graph], tables: Iterable[pa.Table]) -> dict[str, int]:
    """The features with which an impression's click rate rises (1) or falls (-1), by a rank-sum test.

    A log of clicks alone cannot tell, so it gives 0 for all.
    """
    sums, variances, has_misses = np.zeros(len(graphs)), np.zeros(len(graphs)), False
    for table in tables:
        shown = table.filter(table["shown"])
        clicked = shown["clicked"].to_numpy()
        has_misses |= not clicked.all()
        for at, graph in enumerate(graphs):
            values = shown[FEATURE_PREFIX + graph.name].cast(pa.float64(), safe=False).to_numpy()
            if (known := ~np.isnan(values)).any():
                ranks = _centred_ranks(values[known])
                sums[at] += ranks @ clicked[known]
                variances[at] += ranks @ ranks * clicked[known].var()
    if not has_misses:
        return {graph.name: 0 for graph in graphs}
    z_scores = sums / np.sqrt(np.where(variances > 0, variances, np.inf))
    return {g.name: int(np.sign(z)) for g, z in zip(graphs, z_scores, strict=True) if abs(z) > _LEAST_Z}


def _centred_ranks(values: Array) -> Array:
    """From -1 to 1, with ties at their middle."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / len(values) - 1


@torch.inference_mode()
def with_live_terms(
    model: TrainedModel,
    graphs: Sequence[Graph],
    directions: Mapping[str, int],
    evaluator: Evaluator,
    tables: Iterable[pa.Table],
) -> TrainedModel:
    """Fit terms for `graphs` on the evaluator's clicks. The model must have none yet."""
    assert model.retriever
    experts, moments = evaluator.experts(model), evaluator.moments
    biases, chances = experts.ads.biases.cpu(), _chances(moments)
    values = [torch.from_numpy(moments.values[graph.id]) for graph in graphs]
    random, share = torch.Generator().manual_seed(0), _MOST_CLICKS / (moments.of_click >= 0).sum()
    parts = []
    for clicks, targets, at in evaluator.clicks(tables):
        if (kept := torch.rand(len(at), generator=random) < share).any():
            clicks, targets, at = clicks.filter(kept.numpy()), targets[kept], at[kept]
            rivals = torch.multinomial(chances[at], _RIVALS, True, generator=random)
            ads = torch.cat([targets[:, None], rivals], 1)
            scores = experts(clicks, targets, at).gather(1, ads) - biases[ads]
            parts.append([scores, biases[ads], *(each[at[:, None], ads] for each in (chances, *values))])
    scores, own, drawn, *found = map(torch.cat, zip(*parts, strict=True))
    # A clicked ad that was not there yet was never drawn. It counts as the rarest that was.
    drawn = drawn.clamp(min=float(chances[chances > 0].min()))
    choices = Choices(scores, own, drawn.log(), {g.name: each for g, each in zip(graphs, found, strict=True)})
    fit = fit_live_terms(choices, directions, model.retriever.settings.live_terms)
    config = replace(model.config, live_terms=fit.terms, scales=fit.scales)
    if model.ranker is None:  # the score is then its click logit too, which is not to shrink
        config = replace(config, click=Calibration(1 / fit.scales[0], config.click.shift + fit.shift))
    return TrainedModel(model.version, config, model.encoder, model.retriever, model.ranker)


def _chances(moments: Moments) -> Tensor:
    """Of being drawn as a rival. Most go to the ads that were being clicked, which are the real ones."""
    present = torch.from_numpy(moments.present).float()
    present[present.sum(1) == 0] = 1
    counts = [
        torch.from_numpy(moments.values[TRENDING[window].id]).nan_to_num() * present
        for window in ("1h", "1d")
    ]
    mixed = torch.stack([each / each.sum(1, keepdim=True).clamp(min=1) for each in (*counts, present)]).sum(0)
    return mixed / mixed.sum(1, keepdim=True)
