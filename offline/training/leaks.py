"""Finding inputs that give the label away."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from adloom.models.inputs.fields import SIDES, Field, select
from adloom.models.training.fitting import TensorBatch
from adloom.models.training.metrics import Array, ranking_metrics
from adloom.schemas.targeting import AD_ID_FIELDS
from adloom.schemas.words import source_of

SAMPLE_ROWS = 50_000
_LEAKING_ENTROPY = 0.6  # whole models seldom get under 0.7
_LEAST_OF_EACH = 10
_BINS = 16


def leaking_inputs(fields: Sequence[Field], train: TensorBatch, validation: TensorBatch) -> dict[str, float]:
    """The inputs that alone predict the validation clicks too well to be true, each with its AUC."""
    labels, later = train["clicked"].numpy() > 0, validation["clicked"].numpy() > 0
    if min(later.sum(), (~later).sum()) < _LEAST_OF_EACH:
        return {}
    found = {}
    for (field, known), (_, asked) in zip(_columns(fields, train), _columns(fields, validation), strict=True):
        if field.column in AD_ID_FIELDS:  # known before any click, however much they say
            continue
        levels = _levels(np.concatenate([known.numpy(), asked.numpy()]), labels, field)
        own, size = levels[: len(labels)], int(levels.max()) + 1
        # Levelled to the later rows' own rate, which sampled negatives or a trend would move.
        weights = np.where(labels, later.mean() / labels.mean(), (1 - later.mean()) / (1 - labels.mean()))
        rates = (np.bincount(own, weights * labels, size) + later.mean()) / (
            np.bincount(own, weights, size) + 1
        )
        metrics = ranking_metrics(rates[levels[len(labels) :]], later)
        if metrics.auc and (metrics.normalized_entropy or 0) < _LEAKING_ENTROPY:
            found[source_of(field.column).replace("__", ".", 1)] = metrics.auc
    return found


def _columns(fields: Sequence[Field], batch: TensorBatch) -> Iterator[tuple[Field, Tensor]]:
    """Each id or number field, with its first values."""
    for side in SIDES:
        for own, name in ((select(fields, side, "id"), "ids"), (select(fields, side, "number"), "numbers")):
            start = 0
            for field in own:
                yield field, batch[f"{side}.{name}"][:, start]
                start += field.width


def _levels(values: Array, labels: Array, field: Field) -> Array:
    """Ids as they are, and numbers by the quantiles of the clicked and of the other rows."""
    if field.has_ids:
        return np.unique(values, return_inverse=True)[1]
    known = np.nan_to_num(values[: len(labels)])
    edges = np.unique([np.quantile(known[rows], np.linspace(0, 1, _BINS)) for rows in (labels, ~labels)])
    levels = edges.searchsorted(values) + edges.searchsorted(values, "right")
    return np.where(np.isnan(values), 2 * len(edges) + 1, levels)
