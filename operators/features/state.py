"""All the state of a plan, by node id: its limits, its expiry, its hand-over and its snapshots."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adloom.operators.features.group import StoreGroup
from adloom.operators.features.kernels.layout import MAX_HEAP_WORDS
from adloom.operators.features.kernels.words import HIGHEST, LOWEST, Words
from adloom.operators.features.migration import from_format_1
from adloom.operators.features.plan import Plan
from adloom.operators.features.store import FOREVER, Store, damaged, window_of
from adloom.operators.features.texts import KeptTexts
from adloom.operators.tables.keys import KeyTable
from adloom.operators.tasks import Task, elsewhere
from adloom.schemas.errors import check_format

_FORMAT = 2
_NOT_BACKFILLED = "its history has not been backfilled"
_NO_MEMORY = "the machine had no memory left for its state; shorten the window, or add memory"


class PlanState:
    """The stores of a plan's aggregates, their groups, and the strings that they refer to."""

    def __init__(
        self, plan: Plan, limit_mb: float, groups: Iterable[StoreGroup], texts: KeyTable, horizon: int
    ) -> None:
        """Takes over the stores of `groups` that the plan has. Its other nodes start empty."""
        self.plan, self.limit_mb = plan, limit_mb
        self.horizon = horizon  # no query is earlier
        self.stopped: dict[str, str] = {}  # the reads that cannot be answered, each with the reason
        self.group_of = {id_: group for group in groups for id_ in group.stores}
        for id_ in self.group_of.keys() - plan.spans.keys():
            self.group_of.pop(id_).drop(id_)
        shared = {group.inputs: group for group in self.group_of.values()}
        self.stores: dict[str, Store] = {}
        for id_, span in plan.spans.items():
            if id_ not in self.group_of:
                self.group_of[id_] = _group_for(plan, id_, shared)
                self.group_of[id_].join(id_, Store(plan.nodes[id_], span))
            store = self.stores[id_] = self.group_of[id_].stores[id_]
            store.span = min(store.span, span)
            if span < store.too_long:  # nothing asks for what it gave up, so a later release may try again
                store.too_long = HIGHEST
            self._note_stopped(id_)
        self._addresses: dict[Plan, Words] = {}
        self.addresses = self.addresses_of(plan)
        self.texts = KeptTexts(texts, (self.stores[id_] for id_ in plan.spans if plan.keeps_strings(id_)))
        self._grown: dict[str, None] = {}  # the stores that have yet to be held to the limit
        self._untidy: list[StoreGroup] = []
        self._expire()

    @property
    def groups(self) -> list[StoreGroup]:
        return list(dict.fromkeys(self.group_of.values()))

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.groups) + self.texts.nbytes

    def addresses_of(self, part: Plan) -> Words:
        """Of the stores of the plan, or of a part of it."""
        if part not in self._addresses:
            self._addresses[part] = np.array([self.stores[id_].address for id_ in part.states], np.int64)
        return self._addresses[part]

    def make_room(self, id_: str, keys: int) -> bool:
        """Make room for a fold that has so many keys left to place or, with 0, cells. False if it gave up."""
        group = self.group_of[id_]
        self._grown |= dict.fromkeys(group.stores if keys else [id_])
        try:
            if keys:
                group.grow(keys)
            elif not self.stores[id_].grow_heap():
                self.give_up(id_, self._outgrown())
        except MemoryError:
            self.give_up(id_, _NO_MEMORY)
        return self.group_of[id_] is group

    def hold_to_limit(self) -> None:
        """A store that has outgrown its limit gives up its longest window, then the next, until it fits."""
        limit = min(self.limit_mb * 2**20, 7 * MAX_HEAP_WORDS)
        while self._grown:
            id_, _ = self._grown.popitem()
            store, group = self.stores[id_], self.group_of[id_]
            while store.span and store.bytes_in_use > limit:
                store.sweep_due = True
                while store.sweep_due:
                    self._tidy(group)
                if store.bytes_in_use > limit:
                    shorter = [each for each in map(window_of, self.plan.reads[id_]) if each < store.span]
                    self.give_up(id_, self._outgrown(), max(shorter, default=0))
                self._untidy.append(group)

    def give_up(self, id_: str, problem: str, span: int = 0) -> None:
        store = self.stores[id_]
        store.give_up(span, problem)
        if not span:
            self.group_of[id_].drop(id_)
            self.group_of[id_] = _alone(id_, store)
        self._note_stopped(id_)
        if self.horizon != LOWEST:
            store.expire(self.horizon)

    def expire(self, now: int) -> None:
        """Ignore what no query from `now` on can see. `tidy` frees it."""
        self.horizon = max(now, self.horizon)
        self._expire()
        self.texts.collect_if_due()

    def drop(self, id_: str, span: int = 0) -> None:
        """Make a store one that awaits its backfill, for any window longer than `span`."""
        self.give_up(id_, _NOT_BACKFILLED, span)
        self.stores[id_].too_long = HIGHEST

    def can_be_refolded(self, id_: str, since: int | None) -> bool:
        """Whether a store needs only the events from the time `since` on. With None, all are kept."""
        store = self.stores[id_]
        is_bounded = store.span != FOREVER and self.horizon != LOWEST
        return since is None or (is_bounded and self.horizon - store.span - store.hop >= since)

    def tidy_up(self, group: StoreGroup) -> None:
        """Have `tidy` go over a group."""
        self._untidy.append(group)

    def tidy(self) -> bool:
        """Take one short step in freeing what has expired. False, with nothing changed, if none is left."""
        while self._untidy and (self._untidy[-1].is_tidy or not self._untidy[-1].stores):
            self._untidy.pop()
        if self._untidy:
            self._tidy(self._untidy[-1])
        elif not self.texts.is_tidy:
            self.texts.tidy()
        else:
            return False
        return True

    def tidy_all(self) -> None:
        while self.tidy():
            pass

    def snapshot(self) -> Task[dict[str, NDArray[Any]]]:
        while self.tidy():  # so that an eviction under way has nothing left to change
            yield None
        return (yield from elsewhere(self._copies))

    def restored(self, arrays: Mapping[str, NDArray[Any]]) -> "PlanState":
        """The same plan with a snapshot's state. Nodes that it lacks are stopped until backfilled.

        Stores that were backfilled apart come to share their key table here.
        """
        version, horizon = arrays["format"].tolist()
        check_format("The snapshot of features", version, _FORMAT)
        parts: dict[str, dict[str, NDArray[Any]]] = {}
        for key in arrays:
            part, _, name = key.partition(".")
            if part == "texts" or part in self.plan.spans:
                parts.setdefault(part, {})[name] = arrays[key]
        texts, shared, stopped = KeyTable.restore(parts.pop("texts")), dict[tuple[str, ...], StoreGroup](), []
        rows: dict[str, Words] = {}  # of each stored key table's keys
        for id_ in self.plan.states:
            store = Store(self.plan.nodes[id_], 0)
            if id_ not in parts:
                store.give_up(0, _NOT_BACKFILLED)
                stopped.append(_alone(id_, store))
                continue
            group, named = _group_for(self.plan, id_, shared), parts.pop(id_)
            group.join(id_, store)
            if version == 1:
                named = from_format_1(id_, named)
                store.restore(id_, named, group.add(named["keys"]))
                continue
            if (table := f"keys.{named['group'][0]}") not in arrays:
                raise damaged(id_)
            if table not in rows:
                rows[table] = group.add(arrays[table])
            store.restore(id_, named, rows[table])
        return PlanState(self.plan, self.limit_mb, [*shared.values(), *stopped], texts, horizon)

    def _copies(self) -> dict[str, NDArray[Any]]:
        parts = {"texts": self.texts.tables[0].snapshot(), "keys": {}}
        for number, group in enumerate(self.groups):
            for id_, store in group.stores.items():
                if store.span:
                    parts[id_] = store.snapshot(group.rows) | {"group": np.array([number])}
            parts["keys"][str(number)] = group.keys.copy()
        arrays = {f"{part}.{name}": array for part, named in parts.items() for name, array in named.items()}
        return {"format": np.array([_FORMAT, self.horizon], np.int64), **arrays}

    def _tidy(self, group: StoreGroup) -> None:
        try:
            group.tidy()
        except MemoryError:
            for id_ in list(group.stores):
                self.give_up(id_, _NO_MEMORY)

    def _outgrown(self) -> str:
        cure = "shorten the window, or raise feature_store.memory_limit_mb"
        return f"its state outgrew {self.limit_mb:g} MB; {cure}"

    def _note_stopped(self, id_: str) -> None:
        store = self.stores[id_]
        if store.span < self.plan.spans[id_]:
            late = [read.id for read in self.plan.reads[id_] if window_of(read) > store.span]
            self.stopped = self.stopped | dict.fromkeys(late, store.problem or _NOT_BACKFILLED)

    def _expire(self) -> None:
        if self.horizon != LOWEST:
            for store in self.stores.values():
                store.expire(self.horizon)
        self._untidy = [group for group in self.groups if not group.is_tidy]


def horizon_of(snapshot: Mapping[str, NDArray[Any]]) -> int:
    return int(snapshot["format"][1])


def _group_for(plan: Plan, id_: str, groups: dict[tuple[str, ...], StoreGroup]) -> StoreGroup:
    inputs = plan.nodes[id_].inputs[:2]
    if inputs not in groups:
        groups[inputs] = StoreGroup(inputs)
    return groups[inputs]


def _alone(id_: str, stopped: Store) -> StoreGroup:
    """A group for a stopped store, which takes no event and so never has a key."""
    group = StoreGroup()
    group.join(id_, stopped)
    return group
