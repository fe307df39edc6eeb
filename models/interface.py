"""What serving needs from a model. Importing this does not import torch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Floats = npt.NDArray[np.float32]
# From the `hash_strings` of ad ids to those of the named columns that exist, with nulls for an unknown ad.
Describe = Callable[[npt.NDArray[np.int64], Sequence[str]], pa.Table]

BASELINE = "baseline"  # the version that serves until a model is trained


class ExpertQuery(NamedTuple):
    """A request as the retrieval kernel takes it: an affine map of the ad vector.

    With `z = weights @ a + offsets`, the first E rows are the experts' logits `l` and the last E their
    gates `g`. An ad with bias `b` scores `sum(softmax(g) * l) + b`.
    """

    weights: Floats  # [2E, d]
    offsets: Floats  # [2E]


class RequestScorer(Protocol):
    """A request as a model has read it, once for both retrieval and ranking."""

    def query(self) -> ExpertQuery: ...

    def rank(self, candidates: pa.Table) -> tuple[Floats, Floats]:
        """Each candidate's probability of a click, and of a conversion given a click."""
        ...


class Model(Protocol):
    """A retrieval model and a ranker that were trained together and switch as one.

    `request` is one query row with a `feature__NAME` column for each pinned request-only feature.
    `candidates` are ad rows with a `feature__NAME` column for each pinned per-candidate feature.
    """

    @property
    def version(self) -> str: ...

    @property
    def dim(self) -> int: ...

    @property
    def experts(self) -> int: ...

    @property
    def mean_click_rate(self) -> float: ...

    @property
    def features(self) -> list[dict[str, Any]]:
        """The graphs, as JSON, of the feature versions that the model was trained on."""
        ...

    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]:
        """Vectors [n, d] and biases [n]. A row's result does not depend on the rest of its batch."""
        ...

    def read(self, request: pa.Table, describe: Describe | None = None) -> RequestScorer:
        """`describe` tells of the ads in the user's histories. Several requests rank a candidate each."""
        ...
