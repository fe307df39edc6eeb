"""Handing users' entries to other shards, where their events have expired and cannot be folded again.

A key is a hash, and does not say whose it is: that of the user alone leaves two shards, and that of the user
and something else any. So a shard inherits all keys that may be its own, as *strays*, until one has an event.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adloom.operators.features.frame import Frame
from adloom.operators.features.graph import is_list
from adloom.operators.features.group import StoreGroup
from adloom.operators.features.kernels.rows import KEY_SALT
from adloom.operators.features.kernels.words import HIGHEST, LOWEST, Words
from adloom.operators.features.plan import Plan
from adloom.operators.features.scopes import key_parts
from adloom.operators.features.state import PlanState
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tables.users import may_be_held
from adloom.schemas.shards import WHOLE, Shard

_OWN, _NONE = HIGHEST, np.zeros((2, 0), np.int64)


class Strays:
    """Inherited keys, each with how much of the log it had seen. Of two copies, the later is the owner's."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]] | None = None) -> None:
        # By the `inputs` of their group: a line of keys in order, and a line of extents of the log.
        self._held = {tuple(name.split(".")): held for name, held in unnested("strays", arrays or {}).items()}

    @property
    def nbytes(self) -> int:
        return sum(held.nbytes for held in self._held.values())

    def claim(self, plan: Plan, own_events: Frame) -> None:
        """Note that the keys of these events are this shard's."""
        for (_, key), held in self._held.items():
            if (slot := plan.events.slots.get(key)) is not None:
                keys = (
                    own_events.items
                    if is_list(plan.nodes[key].dtype)
                    else own_events.gather(np.array([slot]))
                )
                held[1, _places(held[0], keys.ravel() ^ KEY_SALT | 1)[0]] = _OWN

    def extents(self, inputs: tuple[str, ...], keys: Words, now: int) -> Words:
        """How much of the log each key's entries have seen, in a shard that has folded as much as `now`."""
        held, extents = self._held.get(inputs, _NONE), np.full(len(keys), now)
        places, found = _places(held[0], keys)
        extents[found] = np.minimum(held[1, places], now)
        return extents

    def note(self, inputs: tuple[str, ...], keys: Words, extents: Words) -> None:
        """Add strays, in place of any with the same keys."""
        every = np.hstack([[keys, extents], self._held.get(inputs, _NONE)])
        self._held[inputs] = every.take(np.unique(every[0], return_index=True)[1], axis=1)

    def snapshot(self, groups: Iterable[StoreGroup]) -> dict[str, NDArray[Any]]:
        """It also forgets those that were claimed, and those that have expired or been erased."""
        kept = {inputs: np.zeros(held.shape[1], np.bool_) for inputs, held in self._held.items()}
        for group in (group for group in groups if group.inputs in kept):
            kept[group.inputs][_places(self._held[group.inputs][0], group.keys)[0]] = True
        left = {each: held.compress(kept[each] & (held[1] != _OWN), 1) for each, held in self._held.items()}
        self._held = {inputs: held for inputs, held in left.items() if held.size}
        return nested("strays", {".".join(inputs): held.copy() for inputs, held in self._held.items()})


class Inheritance:
    """A shard's state, as it is gathered from former shards' that have all folded `extent` of the log."""

    def __init__(
        self, state: PlanState, strays: Strays, shard: Shard, extent: int, since: int | None
    ) -> None:
        """`state` is the first of those, and is edited. No event from the time `since` on has expired."""
        self._state, self._shard, self._extent, self._strays = state, shard, extent, Strays()
        for id_ in state.plan.personal.states:
            if state.can_be_refolded(id_, since):
                state.drop(id_)
        state.tidy_all()
        for group in self._groups():
            keys, wanted = group.keys.copy(), self._may_be_own(group, group.keys)
            group.remove(keys[~wanted] ^ KEY_SALT)
            self._strays.note(group.inputs, keys[wanted], strays.extents(group.inputs, keys[wanted], extent))
        self._compact()

    def add(self, other: PlanState, strays: Strays) -> None:
        """Take this shard's part of another state, which was restored to the same plan."""
        state = self._state
        other.tidy_all()
        for id_ in state.plan.personal.states:
            if other.stores[id_].span < state.stores[id_].span:
                state.drop(id_, other.stores[id_].span)
        for group in self._groups():
            source = other.group_of[next(iter(group.stores))]
            keys = source.keys
            extents = strays.extents(group.inputs, keys, self._extent)
            is_later = extents > self._strays.extents(group.inputs, keys, self._extent)
            wanted = self._may_be_own(group, keys) & (is_later | ~np.isin(keys, group.keys))
            self._strays.note(group.inputs, keys[wanted], extents[wanted])
            rows = group.add(keys[wanted])
            for id_, store in group.stores.items():
                store.absorb(other.stores[id_], np.flatnonzero(wanted) + 1, rows)
        while state.texts.adopt(other.texts):
            pass
        if other.horizon != LOWEST:
            state.expire(other.horizon)
        self._compact()

    def finish(self) -> Strays:
        self._state.texts.collect()
        self._state.tidy_all()
        return Strays() if self._shard == WHOLE else self._strays

    def _groups(self) -> list[StoreGroup]:
        state = self._state
        kept = (id_ for id_ in state.plan.personal.states if state.stores[id_].span)
        return list(dict.fromkeys(state.group_of[id_] for id_ in kept))

    def _may_be_own(self, group: StoreGroup, keys: Words) -> NDArray[np.bool_]:
        nodes = self._state.plan.nodes
        if len(key_parts(nodes[next(iter(group.stores))], nodes)) > 1:
            return np.ones(len(keys), np.bool_)
        return may_be_held(keys ^ KEY_SALT, self._shard)

    def _compact(self) -> None:
        self._state.tidy_all()
        for group in self._groups():
            group.compact()
            self._state.tidy_up(group)
        self._state.tidy_all()


def _places(ordered: Words, keys: Words) -> tuple[Words, NDArray[np.bool_]]:
    """The places among `ordered` of the keys that are there, and which keys those are."""
    places = ordered.searchsorted(keys)
    found = ordered.take(places, mode="clip") == keys if len(ordered) else np.zeros(len(keys), np.bool_)
    return places[found], found
