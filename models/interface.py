"""What serving needs from a model. Importing this does not import torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from adloom.models.live import LiveTerm
from adloom.schemas.rows import Rows, Words

Floats = npt.NDArray[np.float32]
Counts = npt.NDArray[np.int64]
EmbeddingRows = npt.NDArray[np.int32]
# From the `hash_strings` of ad ids to those ads, with nulls for an unknown one.
Describe = Callable[[Words], Rows]

BASELINE = "baseline"  # the version that serves until a model is trained
MAX_BATCH = 16  # the most requests that a worker answers together, and that a GPU's graphs take
BY_EMBEDDING_ROW = frozenset({"table", "squares", "centres"})  # a network's tensors with a row for each id


class ExpertQuery(NamedTuple):
    """A request as the retrieval kernel takes it: an affine map of the ad vector.

    With `z = weights @ a + offsets`, the first E rows are the experts' logits `l` and the last E their
    gates `g`. An ad with bias `b` scores `sum(softmax(g) * l) + b`.
    """

    weights: Floats  # [2E, d]
    offsets: Floats  # [2E]


@dataclass(frozen=True)
class Requests:
    """A batch of requests as a model reads it. No request's result depends on the others."""

    rows: Rows  # with a `feature__NAME` column for each pinned request-only feature
    describe: Describe | None = None  # tells of the ads in users' histories
    # What each model has made of them, so that one that both retrieves and ranks reads them once.
    encoded: dict[object, Any] = field(default_factory=dict)


class Pinning(Protocol):
    """A model's version, and the features that it reads."""

    @property
    def version(self) -> str: ...

    @property
    def features(self) -> list[dict[str, Any]]:
        """The graphs, as JSON, of the feature versions that the model was trained on."""
        ...


class Retriever(Pinning, Protocol):
    """The model that the index scores every ad with."""

    @property
    def dim(self) -> int: ...

    @property
    def experts(self) -> int: ...

    @property
    def mean_click_rate(self) -> float: ...

    @property
    def retriever_key(self) -> object:
        """Equal for two models that embed and encode ads alike."""
        ...

    @property
    def live_terms(self) -> Sequence[LiveTerm]:
        """What the features of an ad alone add to its bias."""
        ...

    def embed_ads(self, ads: pa.Table) -> tuple[Floats, Floats]:
        """Vectors [n, d] and biases [n]. A row's result does not depend on the rest of its batch."""
        ...

    def encode_ads(self, ads: pa.Table) -> EmbeddingRows:
        """The ads' ids as the model numbers them, [n, w]. The index keeps them for every request."""
        ...

    def queries(self, requests: Requests) -> list[ExpertQuery]: ...


class Ranker(Pinning, Protocol):
    """The model that predicts what happens to each retrieved ad."""

    def rank(self, requests: Requests, candidates: Rows, counts: Counts) -> tuple[Floats, Floats]:
        """Each candidate's probability of a click, and of a conversion given a click.

        `candidates` are ads with a `feature__NAME` column for each pinned per-candidate feature. The first
        `counts[0]` are the first request's, and so on.
        """
        ...


class Model(Retriever, Ranker, Protocol):
    """A retriever and a ranker that are released as one."""
