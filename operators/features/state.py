"""All the state of a plan, by node id: its limits, its expiry, its hand-over and its snapshots."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adloom.operators.features.kernels.words import HIGHEST, LOWEST
from adloom.operators.features.plan import Plan
from adloom.operators.features.store import Store, window_of
from adloom.operators.tables.keys import KeyTable
from adloom.operators.tasks import Task, elsewhere
from adloom.schemas.errors import check_format

_FORMAT = 1
_MIN_TEXTS = 4096  # fewer are not worth collecting
_NOT_BACKFILLED = "its history has not been backfilled"


class PlanState:
    """The stores of a plan's aggregates, and the strings that they refer to."""

    def __init__(
        self, plan: Plan, limit_mb: float, stores: Mapping[str, Store], texts: KeyTable, horizon: int
    ) -> None:
        """Takes over the `stores` that reach back far enough for the plan. Its other nodes start empty."""
        self.plan, self.limit_mb = plan, limit_mb
        self.texts = texts  # of the strings that stores keep as hashes
        self.horizon = horizon  # no query is earlier
        self.stores: dict[str, Store] = {}
        self.stopped: dict[str, str] = {}  # the reads that cannot be answered, each with the reason
        self._limit_bytes, self._texts_kept = int(limit_mb * 2**20), len(texts)
        for id_, span in plan.spans.items():
            store = self.stores[id_] = stores.get(id_) or Store(plan.nodes[id_], span)
            store.span = min(store.span, span)
            if span < store.too_long:  # nothing asks for what it gave up, so a later release may try again
                store.too_long = HIGHEST
            self._note_stopped(id_)
        self.addresses = np.array([self.stores[id_].address for id_ in plan.states], np.int64)
        self._expire()

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores.values()) + self.texts.nbytes

    def make_room(self, id_: str) -> None:
        """Grow a store. Past its limit it gives up its longest window, and then the next, until it fits."""
        store = self.stores[id_]
        try:
            store.make_room(self._limit_bytes)
            while store.span and not self._fits(store):
                store.compact()
                store.make_room(self._limit_bytes)
                if not self._fits(store):
                    shorter = [
                        window for window in map(window_of, self.plan.reads[id_]) if window < store.span
                    ]
                    problem = (
                        f"its state outgrew {self.limit_mb:g} MB; "
                        "shorten the window, or raise feature_store.memory_limit_mb"
                    )
                    self.give_up(id_, problem, max(shorter, default=0))
        except MemoryError:
            self.give_up(
                id_, "the machine had no memory left for its state; shorten the window, or add memory"
            )

    def give_up(self, id_: str, problem: str, span: int = 0) -> None:
        self.stores[id_].give_up(span, problem)
        self._note_stopped(id_)
        if self.horizon != LOWEST:
            self.stores[id_].expire(self.horizon)

    def evict(self, now: int) -> None:
        if now > self.horizon:
            self.horizon = now
            self._expire()
        if len(self.texts) > 2 * self._texts_kept + _MIN_TEXTS:
            self._collect_texts()

    def snapshot(self) -> Task[dict[str, NDArray[Any]]]:
        return elsewhere(self._copies)

    def _copies(self) -> dict[str, NDArray[Any]]:
        parts = {id_: store.snapshot() for id_, store in self.stores.items() if store.span}
        parts["texts"] = self.texts.snapshot()
        arrays = {f"{part}.{name}": array for part, named in parts.items() for name, array in named.items()}
        return {"format": np.array([_FORMAT, self.horizon], np.int64), **arrays}

    def restored(self, arrays: Mapping[str, NDArray[Any]]) -> "PlanState":
        """The same plan with a snapshot's state. Nodes that it lacks are stopped until backfilled."""
        version, horizon = arrays["format"].tolist()
        check_format("The snapshot of features", version, _FORMAT)
        parts: dict[str, dict[str, NDArray[Any]]] = {}
        for key in arrays:
            part, _, name = key.partition(".")
            if part == "texts" or part in self.plan.spans:
                parts.setdefault(part, {})[name] = arrays[key]
        texts = KeyTable.restore(parts.pop("texts"))
        stores = {id_: Store.restore(self.plan.nodes[id_], named) for id_, named in parts.items()}
        for id_ in self.plan.spans.keys() - stores.keys():
            stores[id_] = Store(self.plan.nodes[id_], 0)
            stores[id_].give_up(0, _NOT_BACKFILLED)
        return PlanState(self.plan, self.limit_mb, stores, texts, horizon)

    def _fits(self, store: Store) -> bool:
        return store.nbytes <= self._limit_bytes and store.addressable

    def _note_stopped(self, id_: str) -> None:
        store = self.stores[id_]
        if store.span < self.plan.spans[id_]:
            late = [read.id for read in self.plan.reads[id_] if window_of(read) > store.span]
            self.stopped = self.stopped | dict.fromkeys(late, store.problem or _NOT_BACKFILLED)

    def _expire(self) -> None:
        if self.horizon != LOWEST:
            for store in self.stores.values():
                store.expire(self.horizon)

    def _collect_texts(self) -> None:
        """Keep the texts that some store holds. Answers already given keep the old table."""
        kept = np.zeros(self.texts.capacity + 1, np.bool_)
        for id_, store in self.stores.items():
            if self.plan.keeps_strings(id_):
                kept[self.texts.lookup_hashes(store.values())] = True
        texts = KeyTable()
        texts.insert(self.texts.take(np.flatnonzero(kept[:-1])))
        self.texts, self._texts_kept = texts, len(texts)
