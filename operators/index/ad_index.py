"""The index: follows the catalogue, and finds each request's best eligible ads."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol
from weakref import WeakSet

import numpy as np
import pyarrow as pa

from adloom.models.interface import BASELINE, ExpertQuery, Retriever
from adloom.operators.index.cpu import CpuScanner
from adloom.operators.index.discounts import Discounts, changes
from adloom.operators.index.eligibility import Eligibility
from adloom.operators.index.embeddings import Embeddings, LiveTerms, embed
from adloom.operators.index.filters import Filter, Reason, Subject
from adloom.operators.index.layout import TILE, Ads, Found, from_bitmap, round_up
from adloom.operators.index.placement import copy_open, copy_terms
from adloom.operators.index.quantize import quantize_queries
from adloom.operators.index.sampling import Lottery
from adloom.operators.index.search import Among, Search
from adloom.operators.index.threads import Threads
from adloom.operators.index.tiers import search_in_tiers
from adloom.operators.tables.catalog import AdRows, Catalog, CatalogChange
from adloom.operators.tasks import Task, elsewhere, run_now
from adloom.schemas.settings.retrieval import RetrievalSettings
from adloom.schemas.settings.search import SearchSettings

logger = logging.getLogger(__name__)

_BATCH = 2048  # ads embedded at a time
_FILLED = 256  # ads whose targeting is compiled in one step of `fill`
_MOST_REQUESTS = 64  # in one pass, which bounds the bitmaps' memory
_CATCH_UP_ROUNDS = 4
_LEAST_CLUSTERED = 16_384  # ads; with fewer, the bounds cost what they save
_MOST_WEAR = 1 / 16  # of the ads: about what a scan of clustered ones reads anyway
_NOTHING = Found(np.zeros(0, np.int64), np.zeros(0, np.float32), 0)


class Scanner(Protocol):
    """The part of the index that differs between a CPU and a GPU.

    A GPU's search has only been started when it returns. Reading its results waits for it.
    """

    kernel: str

    @property
    def nbytes(self) -> int: ...

    def warm(self, dim: int, experts: int, skipping: bool) -> None:
        """Compile what a first search may not need. It reads nothing that the owner writes."""

    def terms_written(self, slots: np.ndarray) -> None: ...

    def place(self, embeddings: Embeddings, slots: np.ndarray) -> None:
        """Put some written ads where the kernel reads them."""

    def rebias(self, embeddings: Embeddings, slots: np.ndarray) -> None:
        """`place`, where only their biases changed."""

    def search(self, embeddings: Embeddings, searches: Sequence[Search]) -> Iterable[Found]:
        """The standing filters must be right for all of the searches."""

    def search_among(self, embeddings: Embeddings, searches: Sequence[Among]) -> Iterable[Found]: ...


class AdScore(NamedTuple):
    """One ad's score and its parts: `sum(weights * logits) + bias`, exactly as a search computes it."""

    score: float
    logits: list[float]
    weights: list[float]
    bias: float


class AdIndex:
    """The catalogue's ads as retrieval reads them. One thread owns it and the catalogue."""

    def __init__(
        self,
        catalog: Catalog,
        settings: RetrievalSettings,
        model: Retriever,
        device: str = "cpu",
        filters: Sequence[Filter] = (),
        search: SearchSettings | None = None,
        conversion_rate: float = 1.0,
        terms_of: Callable[[Retriever], LiveTerms | None] = lambda model: None,
        empty: bool = False,
        fallback: bool = False,
    ) -> None:
        """`filters` apply besides those of targeting, schedule, budget, caps and the request's own.

        `device` comes from `resolve_device`. With `fallback`, the CPU takes over from a GPU that is full.
        A bid for a conversion is taken at `conversion_rate`.
        An index that starts `empty` must follow every edit from then on, and can serve after `fill`.
        """
        self.device = device
        self._searched = self._read = 0
        self._catalog, self._settings, self._version = catalog, settings, catalog.version
        self._threads = Threads(settings.threads)
        self._eligibility = Eligibility(catalog, self._threads, search or SearchSettings(), filters)
        self._scanner = self._new_scanner(fallback)
        self._waiting: WeakSet[Embeddings] = WeakSet()
        self._terms_of = terms_of
        self._live = Embeddings(model, terms_of(model))
        self._embed = partial(embed, bid_weight=settings.bid_weight, conversion_rate=conversion_rate)
        self._discounts: Discounts | None = None  # those that `_live` has
        self._clustering = False
        none = np.zeros(0, np.int64)
        self._write(none if empty else catalog.slots(), removed=none)

    def __len__(self) -> int:
        return len(self._catalog)

    @property
    def model(self) -> Retriever:
        return self._live.model

    @property
    def kernel(self) -> str:
        return self._scanner.kernel

    @property
    def ads(self) -> Ads:
        """A copy of the quantized ads, by slot."""
        return self._live.take(np.arange(len(self._live.ads.ties)))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._live, self._eligibility, self._scanner))

    def update(self, change: CatalogChange) -> None:
        """Follow the catalogue's latest `apply`. The written ads get the model's own bias again."""
        if self._catalog.version != self._version + 1:
            raise RuntimeError("AdIndex.update must be called once after each Catalog.apply")
        self._version += 1
        for embeddings in self._waiting:
            embeddings.stale.append(change.slots)
        self._write(change.slots, change.removed)
        for terms in self._all_terms():
            terms.stale.mark_slots(change.slots)

    def note_events(self, ad_ids: pa.ChunkedArray) -> None:
        """These ads' features have changed."""
        for terms in self._all_terms():
            terms.stale.mark(ad_ids)

    @property
    def unsettled(self) -> int:
        return self._live.terms.stale.count if self._live.terms else 0

    def settle(self, now: int) -> None:
        """Give the ads their live terms of this time, as a search does first."""
        if (terms := self._live.terms) and len(slots := terms.due(now)):
            run_now(self._follow_terms(self._live, slots, now))

    def set_bias(self, slots: np.ndarray, biases: np.ndarray) -> None:
        """Replace the model's part of these ads' biases; the bid's part stays. Slot -1 is skipped."""
        known = slots >= 0
        self._live.set_bias(slots[known], biases[known])
        self._scanner.rebias(self._live, slots[known])

    def search(self, searches: Sequence[Search]) -> list[Found]:
        """Each search's best ads. They share passes over the ads, and each finds what it would alone."""
        found: list[Found] = []
        first = 0
        while first < len(searches):
            self._follow(searches[first])
            stop, most = first + 1, min(first + _MOST_REQUESTS, len(searches))
            while stop < most and self._stands(searches[stop], searches[first]):
                stop += 1
            found += self._search_together(searches[first:stop])
            first = stop
        self._live.asked.add(searches)
        self._searched += len(found) * len(self._catalog)
        self._read += sum(min(each.read, len(self._catalog)) for each in found)  # a tile has padding
        return found

    def sample(self, draws: Sequence[tuple[Search, Lottery]]) -> Iterator[tuple[Found, list[float]]]:
        """For each, some eligible ads of each stratum, best first, and the chance that a stratum's ads had.

        The searches must be of one time. A `search` before the results are read shares their wait for a GPU.
        """
        drawn = []
        for search, lottery in draws:
            self._follow(search)
            bitmap, size, chances = self._eligibility.sample(search, self._is_tiered(search), lottery)
            drawn.append((Among(search.query, search.k, bitmap, size), chances))
        found = iter(self._scanner.search_among(self._live, [among for among, _ in drawn if among.size]))
        return ((next(found) if among.size else _NOTHING, chances) for among, chances in drawn)

    def relevance(self, search: Search, slots: np.ndarray) -> np.ndarray:
        """How well each ad meets the search's query, from 0 to 1."""
        return self._eligibility.matching.relevance(search, slots)

    def tier(self, search: Search, slot: int) -> int:
        """How many of the query's words an eligible ad lacks, counted to one more than its text may."""
        if not self._is_tiered(search):
            return 0
        return int((~from_bitmap(self._eligibility.matching.tiers(search))[:, slot]).sum())

    def rows(self, slots: np.ndarray) -> AdRows:
        """The catalogue's rows, with what is kept here for the model."""
        return self._catalog.rows(slots, self._live.encoded)

    def describe(self, hashes: np.ndarray) -> AdRows:
        """`rows` of the ads whose ids have these hashes."""
        return self._catalog.describe(hashes, self._live.encoded)

    def take_counts(self) -> tuple[int, int]:
        """Sums over the searches since the last call: the ads held, and those whose vectors were read."""
        counts, self._searched, self._read = (self._searched, self._read), 0, 0
        return counts

    def eligible(self, search: Search) -> np.ndarray:
        """The slots that a search chooses among, as a bitmap of uint64 words, lowest bit first."""
        self._follow(search)
        return self._eligibility.bitmap(search)

    def reasons(self, search: Search, subject: Subject) -> list[Reason]:
        """All that rules an ad out of a search."""
        return list(self._eligibility.reasons(search, subject))

    def score(self, query: ExpertQuery, slot: int) -> AdScore:
        """One ad's score and its parts, whether or not it is eligible."""
        from adloom.operators.index import reference

        ad = self._live.take(np.array([slot]))
        scores, logits, weights = reference.score(ad, np.array([0]), quantize_queries([query]), 0)
        return AdScore(scores.item(), logits[:, 0].tolist(), weights[:, 0].tolist(), ad.biases.item())

    def discount_of(self, slot: int) -> float:
        """What the last search took off an ad's score."""
        return float(self._live.discounts[slot]) if len(self._live.discounts) else 0.0

    def prepare(self, model: Retriever) -> Task[Embeddings]:
        """Embed and cluster the catalogue for another model, to `switch` to. Edits may go on meanwhile."""
        prepared = Embeddings(model, self._terms_of(model))
        if model.retriever_key == self.model.retriever_key != BASELINE:
            return prepared  # only its ranker is new
        self._waiting.add(prepared)
        yield from elsewhere(self._scanner.warm, model.dim, model.experts, False)
        prepared.stale.append(np.arange(self._catalog.capacity))
        yield from self._catch_up(prepared)
        if self._is_worn(prepared):
            yield from self._cluster(prepared)
        for _ in range(_CATCH_UP_ROUNDS):
            yield from self._catch_up(prepared)
        return prepared

    def switch(self, prepared: Embeddings) -> None:
        """Serve the prepared model, after embedding the few ads written since."""
        if prepared not in self._waiting:
            assert prepared.model.retriever_key == self.model.retriever_key
            self._live.model = prepared.model
            return
        self._waiting.remove(prepared)
        run_now(self._catch_up(prepared))
        self._live, self._discounts = prepared, None

    def fill(self, model: Retriever) -> Task[None]:
        """Take the catalogue's ads into an empty index in short steps, and then serve `model`."""
        slots = self._catalog.slots()
        for first in range(0, len(slots), _FILLED):
            yield None
            self._write(slots[:0], slots[first : first + _FILLED])  # the filters alone; `prepare` embeds
        self.switch((yield from self.prepare(model)))

    def maintenance(self) -> Task[None] | None:
        """The background work that is due, if any. It changes no result, and may be closed at any step."""
        if self._clustering or not self._gains_from_clustering:
            return None
        if self._live.asked.is_full and self._live.clustered:
            return self._exclusively(self._live.follow_queries(self._rows_of(self._live)))
        return self.cluster() if self._is_worn(self._live) else None

    def cluster(self) -> Task[None]:
        """Put like ads side by side, so that a scan can skip blocks of them."""
        return self._exclusively(self._cluster(self._live))

    def warm(self) -> None:
        """Compile or load the kernels, so that no request waits for that."""
        rows = 2 * self.model.experts
        query = ExpertQuery(np.zeros((rows, self.model.dim), np.float32), np.zeros(rows, np.float32))
        search = Search(query, self._live.terms.now if self._live.terms else 0, self._settings.k, exclude=[0])
        self._follow(search)
        self._scanner.search(self._live, [search])
        self._scanner.search_among(self._live, [Among(query, 1, np.zeros_like(self._eligibility.open), 0)])
        self._eligibility.warm()
        changes(None, 0, self._catalog.texts("campaign_id"), np.zeros(0, np.float32), None)
        self._scanner.warm(self.model.dim, self.model.experts, len(self) >= _LEAST_CLUSTERED)
        logger.info("retrieval uses the %s kernel on %s", self.kernel, self.device)

    @property
    def _capacity(self) -> int:
        return round_up(max(self._catalog.capacity, 1), TILE)

    @property
    def _gains_from_clustering(self) -> bool:
        return len(self) >= _LEAST_CLUSTERED

    def _new_scanner(self, fallback: bool) -> Scanner:
        cpu = partial(CpuScanner, self._eligibility, self._settings.kernel, self._threads)
        if self.device == "cpu":
            return cpu()
        from adloom.operators.index.gpu.fallback import FallbackScanner
        from adloom.operators.index.gpu.scanner import GpuScanner

        gpu = GpuScanner(self._eligibility, self.device)
        return FallbackScanner(gpu, cpu()) if fallback else gpu

    def _is_tiered(self, search: Search) -> bool:
        return bool(search.words) and self._eligibility.matching.has_texts

    def _search_together(self, searches: Sequence[Search]) -> Iterable[Found]:
        if not (tiered := list(filter(self._is_tiered, searches))):
            return self._scanner.search(self._live, searches)
        others = [search for search in searches if not self._is_tiered(search)]
        plain = iter(self._scanner.search(self._live, others) if others else ())
        found = iter(
            search_in_tiers(self._eligibility, tiered, partial(self._scanner.search_among, self._live))
        )
        return [next(found if self._is_tiered(search) else plain) for search in searches]

    def _is_worn(self, embeddings: Embeddings) -> bool:
        return self._gains_from_clustering and embeddings.wear > _MOST_WEAR * self._catalog.capacity

    def _exclusively(self, clustering: Task[None]) -> Task[None]:
        if self._clustering:
            return
        self._clustering = True
        try:
            yield from clustering
        finally:
            self._clustering = False

    def _rows_of(self, embeddings: Embeddings) -> int:
        return min(self._catalog.capacity, len(embeddings.ads.ties))

    def _cluster(self, embeddings: Embeddings) -> Task[None]:
        yield from elsewhere(self._scanner.warm, embeddings.model.dim, embeddings.model.experts, True)
        yield from embeddings.cluster(self._rows_of(embeddings))

    def _all_terms(self) -> list[LiveTerms]:
        held = (self._live, *self._waiting) if self._waiting else (self._live,)
        return [embeddings.terms for embeddings in held if embeddings.terms]

    def _follow_terms(self, embeddings: Embeddings, slots: np.ndarray, now: int) -> Task[None]:
        embeddings.reserve(self._capacity)
        for batch in _batches(slots):
            if len(changed := embeddings.follow_terms(batch, now)):
                self._scanner.rebias(embeddings, changed)
            yield None

    def _stands(self, search: Search, first: Search) -> bool:
        if self._live.terms and search.now != first.now:
            return False
        return search.discounts is self._discounts and self._eligibility.stands(search)

    def _follow(self, search: Search) -> None:
        self.settle(search.now)
        if search.discounts is not self._discounts:
            self._discounts = search.discounts
            self._discount(None)
        if not self._eligibility.stands(search):
            changed = self._eligibility.follow(search)
            for embeddings in (self._live, *self._waiting):
                copy_open(embeddings.placement, changed, self._eligibility.open)

    def _write(self, slots: np.ndarray, removed: np.ndarray) -> None:
        touched = np.concatenate([slots, removed])
        self._live.reserve(self._capacity)
        self._eligibility.written(touched, self._capacity)
        for embeddings in (self._live, *self._waiting):
            self._copy_terms(embeddings, touched[touched < len(embeddings.ads.ties)])
        for batch in _batches(slots):
            self._live.write(batch, self._embed(self.model, self._take(batch)))
        self._scanner.terms_written(touched)
        self._scanner.place(self._live, slots)
        if self._discounts is not None:
            self._discount(slots)

    def _discount(self, slots: np.ndarray | None) -> None:
        """Give these ads, or all, their campaigns' discounts."""
        campaigns, weight = self._catalog.texts("campaign_id"), self._settings.bid_weight
        changed, amounts = changes(self._discounts, weight, campaigns, self._live.discounts, slots)
        if len(changed):
            self._live.discount(changed, amounts)
            self._scanner.rebias(self._live, changed)

    def _copy_terms(self, embeddings: Embeddings, slots: np.ndarray) -> None:
        copy_terms(embeddings.placement, slots, self._eligibility.targeting.codes, self._eligibility.open)

    def _take(self, slots: np.ndarray) -> pa.Table:
        """The ads without their targeting, which is most of their text and which no model reads."""
        return self._catalog.take(slots, [name for name in self._catalog.schema.names if name != "targeting"])

    def _catch_up(self, prepared: Embeddings) -> Task[None]:
        stale, prepared.stale = prepared.stale, []
        marks = np.zeros(self._catalog.capacity, np.bool_)
        for slots in stale:
            marks[slots] = True
        for batch in _batches(np.flatnonzero(marks)):
            prepared.reserve(int(batch.max()) + 1)
            self._copy_terms(prepared, batch)
            ads = self._take(batch)
            if ads["ad_id"].null_count:
                present = ads["ad_id"].is_valid()
                batch, ads = batch[present.to_numpy()], ads.filter(present)
            if len(batch):
                embedded = yield from elsewhere(self._embed, prepared.model, ads)
                prepared.write(batch, embedded)
                self._scanner.place(prepared, batch)
        prepared.reserve(self._capacity)
        self._scanner.place(prepared, np.zeros(0, np.int64))
        if (terms := prepared.terms) and terms.now:
            yield from self._follow_terms(prepared, terms.due(terms.now), terms.now)


def _batches(slots: np.ndarray) -> Iterator[np.ndarray]:
    return (slots[first : first + _BATCH] for first in range(0, len(slots), _BATCH))
