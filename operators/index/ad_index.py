"""The index: follows the catalogue, and finds each request's best eligible ads."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.models.interface import ExpertQuery, Retriever
from adloom.operators.index.cpu import CpuScanner
from adloom.operators.index.device import resolve_device
from adloom.operators.index.embeddings import Embeddings, embed
from adloom.operators.index.layout import EARLIEST, LATEST, TILE, Ads, Found
from adloom.operators.index.quantize import quantize_queries
from adloom.operators.index.rules import Rules
from adloom.operators.index.search import Search, Terms
from adloom.operators.tables.catalog import Catalog, CatalogChange
from adloom.operators.tables.columns import grown
from adloom.operators.tasks import Task, elsewhere, run_now
from adloom.schemas.settings.retrieval import RetrievalSettings

logger = logging.getLogger(__name__)

_BATCH = 2048  # ads embedded at a time
_MOST_REQUESTS = 64  # in one pass, which bounds the bitmaps' memory
_CATCH_UP_ROUNDS = 4


class Scanner(Protocol):
    """The part of the index that differs between a CPU and a GPU."""

    kernel: str

    @property
    def nbytes(self) -> int: ...

    def warm(self, terms: Terms) -> None:
        """Compile what a search does not need until some ad has targeting."""

    def terms_written(self, terms: Terms, slots: np.ndarray) -> None: ...

    def place(self, ads: Ads, slots: np.ndarray, placed: Any) -> Any:
        """`ads` where the kernel reads them. They differ from what was `placed` before only in `slots`."""

    def eligible(self, terms: Terms, search: Search) -> np.ndarray: ...

    def search(self, placed: Any, terms: Terms, searches: Sequence[Search]) -> list[Found]: ...


class AdScore(NamedTuple):
    """One ad's score and its parts: `sum(weights * logits) + bias`, exactly as a search computes it."""

    score: float
    logits: list[float]
    weights: list[float]
    bias: float


class AdIndex:
    """The catalogue's ads as retrieval reads them. One thread owns it and the catalogue."""

    def __init__(
        self, catalog: Catalog, settings: RetrievalSettings, model: Retriever, device: str = "cpu"
    ) -> None:
        self.device = resolve_device(device)
        self._catalog, self._settings, self._version = catalog, settings, catalog.version
        self._terms = Terms.empty()
        self._rules = Rules(catalog.attributes, catalog.texts("targeting").dictionary)
        self._scanner = self._new_scanner()
        self._waiting: WeakSet[Embeddings] = WeakSet()
        self._live = Embeddings(model)
        self._reserve()
        self._write(catalog.slots(), removed=np.zeros(0, np.int64))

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
        """The quantized ads in host memory, by slot."""
        return self._live.ads

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._live, self._rules, self._scanner, *self._terms))

    def update(self, change: CatalogChange) -> None:
        """Follow the catalogue's latest `apply`. The written ads get the model's own bias again."""
        if self._catalog.version != self._version + 1:
            raise RuntimeError("AdIndex.update must be called once after each Catalog.apply")
        self._version += 1
        for embeddings in self._waiting:
            embeddings.stale.append(change.slots)
        self._reserve()
        self._write(change.slots, change.removed)

    def set_bias(self, slots: np.ndarray, biases: np.ndarray) -> None:
        """Replace the model's part of these ads' biases; the bid's part stays. Slot -1 is skipped."""
        known = slots >= 0
        self._live.set_bias(slots[known], biases[known])
        self._place(self._live, slots[known])

    def search(self, searches: Sequence[Search]) -> list[Found]:
        """Each search's best ads. They share passes over the ads, and each finds what it would alone."""
        passes = [searches[at : at + _MOST_REQUESTS] for at in range(0, len(searches), _MOST_REQUESTS)]
        return [
            found for each in passes for found in self._scanner.search(self._live.placed, self._terms, each)
        ]

    def eligible(self, search: Search) -> np.ndarray:
        """The slots that a search chooses among, as a bitmap of uint64 words, lowest bit first."""
        return self._scanner.eligible(self._terms, search)

    def score(self, query: ExpertQuery, slot: int) -> AdScore:
        """One ad's score and its parts, whether or not it is eligible."""
        from adloom.operators.index import reference

        scores, logits, weights = reference.score(self.ads, np.array([slot]), quantize_queries([query]), 0)
        return AdScore(
            scores.item(), logits[:, 0].tolist(), weights[:, 0].tolist(), float(self.ads.biases[slot])
        )

    def prepare(self, model: Retriever) -> Task[Embeddings]:
        """Embed the catalogue for another model, to `switch` to. Edits may go on meanwhile."""
        prepared = Embeddings(model)
        self._waiting.add(prepared)
        prepared.stale.append(np.arange(self._catalog.capacity))
        for _ in range(_CATCH_UP_ROUNDS):
            yield from self._catch_up(prepared)
        return prepared

    def switch(self, prepared: Embeddings) -> None:
        """Serve the prepared model, after embedding the few ads written since."""
        self._waiting.remove(prepared)
        run_now(self._catch_up(prepared))
        self._live = prepared

    def set_model(self, model: Retriever) -> None:
        self.switch(run_now(self.prepare(model)))

    def maintenance(self) -> Task[None] | None:
        """The background work that is due, if any. It changes no result, and may be closed at any step."""
        return None

    def warm(self) -> None:
        """Compile or load the kernels, so that no request waits for that."""
        rows = 2 * self.model.experts
        query = ExpertQuery(np.zeros((rows, self.model.dim), np.float32), np.zeros(rows, np.float32))
        self.search([Search(query, now=0, k=self._settings.k)])
        self._scanner.warm(self._terms)
        logger.info("retrieval uses the %s kernel on %s", self.kernel, self.device)

    @property
    def _capacity(self) -> int:
        return max(self._catalog.capacity, 1)

    def _new_scanner(self) -> Scanner:
        campaigns = self._catalog.texts("campaign_id").dictionary
        if self.device == "cpu":
            return CpuScanner(self._rules, campaigns, self._settings)
        from adloom.operators.index.gpu import GpuScanner

        return GpuScanner(self._rules, campaigns, self.device)

    def _reserve(self) -> None:
        self._terms = Terms(*(grown(column, self._capacity, TILE) for column in self._terms))
        self._live.reserve(self._capacity)

    def _write(self, slots: np.ndarray, removed: np.ndarray) -> None:
        terms, touched = self._terms, np.concatenate([slots, removed])
        rules = self._catalog.texts("targeting").codes[touched + 1]
        self._rules.replace(terms.rules[touched], rules)
        terms.rules[touched] = rules
        terms.campaigns[touched] = self._catalog.texts("campaign_id").codes[touched + 1]
        terms.starts[touched] = terms.ends[touched] = 0
        for batch in _batches(slots):
            ads = self._take(batch)
            self._live.write(batch, embed(self.model, ads, self._settings.bid_weight))
            paused = pc.equal(ads["status"], "paused").fill_null(False).to_numpy()
            terms.starts[batch] = np.where(paused, LATEST, ads["starts_at"].fill_null(EARLIEST).to_numpy())
            terms.ends[batch] = ads["ends_at"].fill_null(LATEST).to_numpy()
        self._scanner.terms_written(terms, touched)
        self._place(self._live, slots)

    def _take(self, slots: np.ndarray) -> pa.Table:
        """The ads without their targeting, which is most of their text and which no model reads."""
        return self._catalog.take(slots, [name for name in self._catalog.schema.names if name != "targeting"])

    def _catch_up(self, prepared: Embeddings) -> Task[None]:
        stale, prepared.stale = prepared.stale, []
        prepared.reserve(self._capacity)
        for slots in stale if len(stale) < 2 else [np.unique(np.concatenate(stale))]:
            for batch in _batches(slots):
                ads = self._take(batch)
                if ads["ad_id"].null_count:
                    present = ads["ad_id"].is_valid()
                    batch, ads = batch[present.to_numpy()], ads.filter(present)
                if len(batch):
                    embedded = yield from elsewhere(embed, prepared.model, ads, self._settings.bid_weight)
                    prepared.write(batch, embedded)
                    self._place(prepared, batch)
        self._place(prepared, np.zeros(0, np.int64))

    def _place(self, embeddings: Embeddings, slots: np.ndarray) -> None:
        slots = slots[slots < len(embeddings.ads.ties)]  # the rest were deleted before they were embedded
        embeddings.placed = self._scanner.place(embeddings.ads, slots, embeddings.placed)


def _batches(slots: np.ndarray) -> Iterator[np.ndarray]:
    return (slots[first : first + _BATCH] for first in range(0, len(slots), _BATCH))
