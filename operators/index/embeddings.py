"""One model's quantized vectors for the whole catalogue."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.hashing import hash_strings
from adloom.models.interface import Retriever
from adloom.operators.index.clustering import clustered, enclosing, metric_for
from adloom.operators.index.layout import BLOCK, LINE, SECTION, TILE, Ads, Balls, round_up
from adloom.operators.index.placement import Placement, count_bits, cover, lift, move, rebias
from adloom.operators.index.quantize import finite, quantize
from adloom.operators.index.query_sample import QuerySample
from adloom.operators.tables.catalog import EncodedAds
from adloom.operators.tables.columns import grown
from adloom.operators.tables.stale_ads import StaleAds
from adloom.operators.tasks import Task, elsewhere

_SAMPLE = 16_384  # ads that the metric is fitted to
_REBIASED_PER_STRAY = 4  # a changed bias spoils a block only if it rises above the others
_LIVE_SLACK = 0.25  # a decaying count moves every bias a little all the time


class Embedded(NamedTuple):
    """Some ads as a model sees them. Their biases lack the bids' part."""

    ads: Ads
    bids: np.ndarray
    ids: np.ndarray  # the model's `encode_ads`


def embed(model: Retriever, ads: pa.Table, bid_weight: float, conversion_rate: float) -> Embedded:
    vectors, biases = model.embed_ads(ads)
    bids = bid_weight * np.log(_typical_ecpm(ads, model.mean_click_rate, conversion_rate))
    ties = hash_strings(ads["ad_id"]).view(np.int64)
    return Embedded(Ads(*quantize(vectors), biases, ties), bids, model.encode_ads(ads))


class LiveTerms(Protocol):
    """A part of the ads' biases that moves with their events and with time."""

    stale: StaleAds

    @property
    def now(self) -> int:
        """The latest time that is known, or 0."""
        ...

    def due(self, now: int) -> np.ndarray: ...

    def of(self, slots: np.ndarray, now: int) -> np.ndarray: ...


class Embeddings:
    """The vectors, in the order of their placement. Callers name ads by slot."""

    def __init__(self, model: Retriever, terms: LiveTerms | None = None) -> None:
        self.model, self.terms = model, terms
        self._own = self._lifts = np.zeros(0, np.float32)  # with terms: the two parts of the model's bias
        self.ads = Ads.empty(model.dim)
        self.placement = Placement.empty(model.dim)
        self.clustered = False  # whether any block has a ball
        self.on_device: Any = None  # a GPU's copy of `ads` and `placement`
        self.stale: list[np.ndarray] = []  # slots written in the catalogue while this waits to be switched to
        self._bids = np.zeros(0, np.float32)
        # By slot, from the first discount on: what comes off each ad's bias, and its bias without that.
        self.discounts = self._whole = np.zeros(0, np.float32)
        self.encoded: EncodedAds | None = None
        self.asked = QuerySample()
        self._queries: np.ndarray | None = None  # the last full sample

    @property
    def nbytes(self) -> int:
        biases = self._bids, self.discounts, self._whole, self._own, self._lifts
        held = *self.ads, *biases, self.placement, self.encoded and self.encoded.ids, self.on_device
        return sum(part.nbytes for part in held if part is not None)

    @property
    def wear(self) -> int:
        """About how many more ads a scan reads than it would after `cluster`."""
        return count_bits(self.placement.strays) + count_bits(self.placement.rebiased) // _REBIASED_PER_STRAY

    def reserve(self, capacity: int) -> None:
        if capacity > len(self._bids):
            self.ads = Ads(*(grown(column, capacity, TILE) for column in self.ads))
            self._bids = grown(self._bids, capacity, TILE)
            self.placement = self.placement.grown(len(self._bids))
            if self.terms:
                self._own, self._lifts = (grown(each, len(self._bids)) for each in (self._own, self._lifts))
            if len(self._whole):
                self.discounts, self._whole = (
                    grown(each, len(self._bids)) for each in (self.discounts, self._whole)
                )

    def take(self, slots: np.ndarray) -> Ads:
        """A copy of some ads."""
        rows = self.placement.rows[slots]
        return Ads(*(column.take(rows, axis=0) for column in self.ads))

    def write(self, slots: np.ndarray, embedded: Embedded) -> None:
        rows, new = self.placement.rows[slots], embedded.ads
        self.ads.codes[rows], self.ads.scales[rows], self.ads.ties[rows] = new.codes, new.scales, new.ties
        self._bids[slots] = embedded.bids
        if embedded.ids.size:
            ids = grown(self.encoded.ids if self.encoded else embedded.ids[:0], len(self._bids) + 1)
            ids[slots + 1], self.encoded = embedded.ids, EncodedAds(self.model.retriever_key, ids)
        cover(self.placement, self.ads, rows)
        if self.terms:
            self._own[slots] = new.biases
        self.set_bias(slots, new.biases + self._lifts[slots] if self.terms else new.biases)

    def set_bias(self, slots: np.ndarray, biases: np.ndarray, slack: float = 0) -> None:
        """A change within `slack` does not count as wear."""
        rows, biases = self.placement.rows[slots], finite(biases) + self._bids[slots]
        if len(self._whole):
            self._whole[slots], biases = biases, biases - self.discounts[slots]
        rebias(self.placement, self.ads.biases, rows, biases, float(slack))
        lift(self.placement, self.ads.biases, rows)

    def follow_terms(self, slots: np.ndarray, now: int) -> np.ndarray:
        """Give some ads their live terms of that time. Returns the slots whose bias changed."""
        assert self.terms
        lifts = self.terms.of(slots, now)
        if not (is_new := lifts != self._lifts[slots]).all():
            slots, lifts = slots[is_new], lifts[is_new]
        if len(slots):
            self._lifts[slots] = lifts
            self.set_bias(slots, self._own[slots] + lifts, _LIVE_SLACK)
        return slots

    def discount(self, slots: np.ndarray, amounts: np.ndarray) -> None:
        """Replace what comes off some ads' biases. It changes too often to count as wear."""
        if not len(self._whole):
            self._whole = self.ads.biases[self.placement.rows]
            self.discounts = np.zeros_like(self._whole)
        rows, self.discounts[slots] = self.placement.rows[slots], amounts
        self.ads.biases[rows] = self._whole[slots] - amounts
        lift(self.placement, self.ads.biases, np.sort(rows))

    def cluster(self, count: int) -> Task[None]:
        """Reorder the ads of the first `count` slots in place, a few at a time."""
        metric = self.placement.metric
        if 2 * count_bits(self.placement.strays) > count:  # little is lost with the old balls
            metric, _ = yield from self._fit_metric(count)
        yield from self._reorder(count, metric)

    def follow_queries(self, count: int) -> Task[None]:
        """`cluster` in a metric that suits the full sample of queries, if that is much better."""
        self._queries = self.asked.take(self.ads.codes.shape[1])
        metric, is_much_better = yield from self._fit_metric(count)
        if is_much_better:
            yield from self._reorder(count, metric)

    def _fit_metric(self, count: int) -> Task[tuple[np.ndarray, bool]]:
        size = min(round_up(count, BLOCK), _SAMPLE)
        sample = yield from self._copy(np.arange(size) * count // size)
        return (yield from elsewhere(metric_for, sample, self._queries, self.placement.metric))

    def _reorder(self, count: int, metric: np.ndarray) -> Task[None]:
        order = yield from clustered(count, self._copy, metric)
        if metric is not self.placement.metric:
            self.placement.change_metric(metric)
            if self.on_device:
                self.on_device.send_metric(self.placement)
        step = SECTION * (4 if len(metric[0]) == LINE else 1)  # measuring an ad takes its width squared
        for first in range(0, count, step):
            slots = order[first : first + step]
            ads = self.take(np.pad(slots, (0, -len(slots) % SECTION), "edge"))
            self.install(first, slots, *(yield from elsewhere(_balls, ads, metric)))

    def install(self, first: int, slots: np.ndarray, blocks: Balls, sections: Balls) -> None:
        """Move ads to the rows from `first`, and give the whole sections there new balls."""
        placement, vacated = self.placement, self.placement.rows[slots]
        move(placement, self.ads, slots, first)
        for held, new, at in (
            (placement.blocks, blocks, first // BLOCK),
            (placement.sections, sections, first // SECTION),
        ):
            part = slice(at, at + len(new.radii))
            held.codes[part], held.scales[part], held.radii[part] = new.codes, new.scales, new.radii
        rows = np.arange(first, first + len(sections.radii) * SECTION, dtype=np.int32)
        cover(placement, self.ads, rows)
        lift(placement, self.ads.biases, rows)
        self.clustered = True
        if self.on_device:
            self.on_device.send(self.ads, placement, np.append(rows, vacated))

    def _copy(self, slots: np.ndarray) -> Task[Ads]:
        parts = []
        for first in range(0, len(slots), TILE):
            parts.append(self.take(slots[first : first + TILE]))
            yield None
        return Ads(*map(np.concatenate, zip(*parts, strict=True)))


def _balls(ads: Ads, metric: np.ndarray) -> tuple[Balls, Balls]:
    return enclosing(ads, BLOCK, metric), enclosing(ads, SECTION, metric)


def _typical_ecpm(ads: pa.Table, click_rate: float, conversion_rate: float) -> np.ndarray:
    """eCPM at these rates, in units of currency and at least a micro."""
    bids = ads["bid_micros"].fill_null(0).to_numpy()
    per_thousand, per_conversion = (
        pc.equal(ads["bid_type"], name).fill_null(False).to_numpy() for name in ("cpm", "cpa")
    )
    paid = np.where(per_thousand, 1.0, 1000 * click_rate) * np.where(per_conversion, conversion_rate, 1.0)
    ecpm: np.ndarray = np.maximum(bids * paid, 1) / 1e6
    return ecpm
