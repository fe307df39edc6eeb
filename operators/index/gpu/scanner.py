"""The index's `Scanner` for a GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from adloom.operators.index.eligibility import Eligibility
from adloom.operators.index.embeddings import Embeddings
from adloom.operators.index.gpu.mirrors import DeviceAds, DeviceRules
from adloom.operators.index.gpu.rounds import FIRST_ROUND, Rounds
from adloom.operators.index.gpu.scans import MOST_STRUCK, Lane, scan
from adloom.operators.index.layout import GROUP, TILE, WORD, Ads, Found
from adloom.operators.index.placement import Placement
from adloom.operators.index.rules import Rules
from adloom.operators.index.search import Among, Search
from adloom.operators.tables.columns import Dictionary
from adloom.schemas.attributes import Attributes


class GpuScanner:
    """The host keeps the index as it does for a CPU, and the device follows it."""

    kernel = "triton"

    def __init__(self, eligibility: Eligibility, device: str) -> None:
        self._eligibility, self._device = eligibility, device
        self._rules = DeviceRules(eligibility.targeting.rules, device)

    @property
    def nbytes(self) -> int:
        return self._rules.nbytes

    def warm(self, dim: int, experts: int, skipping: bool) -> None:
        compile_kernels(dim, experts, self._device)

    def terms_written(self, slots: np.ndarray) -> None:
        self._rules.send(self._eligibility.targeting.codes[slots])

    def place(self, embeddings: Embeddings, slots: np.ndarray) -> None:
        self._mirror(embeddings).send(embeddings.ads, embeddings.placement, embeddings.placement.rows[slots])

    def rebias(self, embeddings: Embeddings, slots: np.ndarray) -> None:
        placement = embeddings.placement
        self._mirror(embeddings).send_biases(embeddings.ads, placement, placement.rows[slots])

    def search(self, embeddings: Embeddings, searches: Sequence[Search]) -> Iterator[Found]:
        ads = self._mirror(embeddings)
        if ads.open_version != self._eligibility.version:
            ads.send_open(embeddings.placement)
            ads.open_version = self._eligibility.version
        return self._scan(embeddings, [self._lane(embeddings, search) for search in searches])

    def search_among(self, embeddings: Embeddings, searches: Sequence[Among]) -> Iterator[Found]:
        return self._scan(embeddings, [Lane(each.query, each.k, None, each.bitmap) for each in searches])

    def _scan(self, embeddings: Embeddings, lanes: Sequence[Lane]) -> Iterator[Found]:
        shape = embeddings.model.experts, embeddings.model.dim
        return scan(self._mirror(embeddings), self._rules, shape, lanes, embeddings.clustered)

    def _lane(self, embeddings: Embeddings, search: Search) -> Lane:
        """A few ads that are excluded or capped go as a list, which saves a bitmap of the whole catalogue."""
        rows, struck = embeddings.placement.rows, np.zeros(0, np.int32)
        if 0 < len(search.exclude) + len(search.capped) <= MOST_STRUCK:
            slots = np.array([*search.exclude, *search.capped], np.int64)
            struck = rows[slots[(slots >= 0) & (slots < len(rows))]]
            search = replace(search, exclude=(), capped=())
        allowed = self._eligibility.allowed(search)
        # A filter may write its bitmap again for the next search.
        return Lane(
            search.query, search.k, search.attributes, None if allowed is None else allowed.copy(), struck
        )

    def _mirror(self, embeddings: Embeddings) -> DeviceAds:
        if embeddings.on_device is None:
            embeddings.on_device = DeviceAds(embeddings.ads, embeddings.placement, self._device)
            embeddings.on_device.reserve(WORD * len(self._eligibility.open))  # a new model's fill grows none
        ads: DeviceAds = embeddings.on_device
        ads.reserve(len(embeddings.ads.ties))
        return ads


def no_ads(dim: int, rows: int, device: str) -> tuple[DeviceAds, DeviceRules]:
    """Room for so many, all of them closed and with no targeting."""
    ads = DeviceAds(Ads.empty(dim), Placement.empty(dim), device)
    ads.reserve(rows)
    return ads, DeviceRules(Rules(Attributes(), Dictionary()), device)


@cache
def compile_kernels(dim: int, experts: int, device: str) -> None:
    """Launch each once. Only these two numbers are compiled into them, so no later size compiles again."""
    ads, rules = no_ads(dim, TILE, device)
    two_rounds = Rounds(ads, rules, (experts, dim), GROUP, TILE // FIRST_ROUND // 2, skipping=True)
    two_rounds(*(ads.inverse.new_zeros(shape, dtype=dtype) for shape, dtype in two_rounds.inputs))
