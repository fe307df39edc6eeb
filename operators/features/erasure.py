"""Taking erased users out of a plan's state, by editing it in short steps.

An entry that is by the user alone goes, and a value that is their id becomes its stand-in, so every count
stays. A key of the user and something else is one hash, which does not say whose it is. Such a store is
folded again or, where its events have expired, searched for every key that the user can have had.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product

import numpy as np
import pyarrow as pa

from adloom.kernels.hashing import hash_strings
from adloom.operators.features.frame import Frame
from adloom.operators.features.graph import Node, ancestry, is_list
from adloom.operators.features.kernels.layout import SKETCH
from adloom.operators.features.kernels.rows import KEY_SALT
from adloom.operators.features.kernels.words import HIGHEST, NULL, Words
from adloom.operators.features.program import Program
from adloom.operators.features.scopes import USER_ID, Nodes, Scope, key_parts, scope_of, text_columns
from adloom.operators.features.state import PlanState
from adloom.operators.features.store import CellEdit, tiling
from adloom.operators.tables.users import mixed
from adloom.schemas.attributes import CONTEXT_PREFIX
from adloom.schemas.erasure.search import HashSet
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.times import UNIT_MS

GroupKeys = Mapping[tuple[str, ...], Words]  # by the `inputs` of their group

MOST_GUESSES = 10**11  # in the search of one group, which is left out if it would need more

_STEP, _WIPED = 4096, 1 << 17  # cells and rows in a step
_GUESSES = 1 << 18  # at a time
_SKETCH_BITS = 40  # of a hash, too low to move an estimate
_EVERY_HOUR = pa.table({"timestamp": np.arange(7 * 24) * UNIT_MS["h"]})

log = logging.getLogger(__name__)


def erase(state: PlanState, erased: ErasedUsers, found: GroupKeys) -> Iterator[None]:
    """Edit the state, and drop the keys `found` too. Between the steps it may be folded into and read."""
    nodes, touched = state.plan.nodes, set[str]()
    for id_ in state.plan.states:
        node, group = nodes[id_], state.group_of[id_]
        parts = key_parts(node, nodes)
        if len(parts) == 1 and len(words := _ids_in(parts[0], nodes, erased)):
            group.remove(mixed(words))
            touched.add(id_)
        if group.inputs in found:
            group.remove(found[group.inputs])
        if scope_of(node, nodes) is not Scope.GLOBAL:
            touched.add(id_)
        yield None
        for _ in _edit_values(state, node, erased):
            touched.add(id_)
            yield None
    for group in (group for group in state.groups if not touched.isdisjoint(group.stores)):
        for store, start in product(list(group.stores.values()), range(0, group.rows, _WIPED)):
            store.wipe_unused(slice(start, min(start + _WIPED, group.rows)))
            yield None
        yield from _tidied(state)
        group.compact()
        state.tidy_up(group)
    yield from _tidied(state)
    state.texts.collect()
    yield from _tidied(state)


def _tidied(state: PlanState) -> Iterator[None]:
    while state.tidy():
        yield None


def entangled(state: PlanState, since: int | None) -> tuple[list[str], list[str]]:
    """The stores that `erase` cannot make what a new fold would: those whose events are kept, and the rest.

    All events from the time `since` on are kept, or with None all that ever were.
    """
    nodes, kept, expired = state.plan.nodes, list[str](), list[str]()
    for id_, store in state.stores.items():
        scope = scope_of(nodes[id_], nodes)
        if store.keys and (
            scope is Scope.MIXED or (scope is Scope.USER and key_parts(nodes[id_], nodes)[1:])
        ):
            (kept if state.can_be_refolded(id_, since) else expired).append(id_)
    return kept, expired


class KeySearch:
    """A search of some stores for the keys of users, who are tried with every value of the other parts.

    It copies what it needs of the state, so the rest may run in another thread.
    """

    def __init__(self, state: PlanState, ids: list[str], users: Words) -> None:
        self._nodes = nodes = state.plan.nodes
        self._groups = {
            state.group_of[id_].inputs: (parts, state.group_of[id_].keys.copy())
            for id_ in ids
            if (parts := key_parts(nodes[id_], nodes))[1:] and any(_gives_ids(each, nodes) for each in parts)
        }
        parts = [part for parts, _ in self._groups.values() for part in parts]
        self._others = [part for part in dict.fromkeys(parts) if not _gives_ids(part, nodes)]
        self._values = {part: users[:0] if part in self._others else users for part in parts}
        self._program = Program([part.id for part in self._others], nodes) if self._others else None
        self.see(_EVERY_HOUR)

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def needs_events(self) -> bool:
        """Whether ads alone cannot show every value."""
        sources = ancestry([part.id for part in self._others], self._nodes)
        return any(node.op == "input" and not node.reads_ad for node in sources)

    def see(self, rows: pa.Table) -> None:
        """Note the values in some ads or events."""
        if self._program is None or not len(rows):
            return
        frame = Frame(self._program, len(rows))
        frame.load_table(rows)
        for part in self._others:
            words = (
                frame.items if is_list(part.dtype) else frame.gather(np.array([self._program.slots[part.id]]))
            )
            self._values[part] = np.union1d(self._values[part], words[words != NULL])

    def found(self) -> GroupKeys:
        keys = {}
        for inputs, (parts, held) in self._groups.items():
            values, wanted = [self._values[part] for part in parts], HashSet(held)
            if math.prod(map(len, values)) > MOST_GUESSES:
                log.warning("An aggregate has too many possible keys to find those of erased users among.")
                continue
            guesses = _keys_of(np.zeros(1, np.int64), values)
            keys[inputs] = np.concatenate(
                [held[:0], *(each[wanted.find(each ^ KEY_SALT | 1)] for each in guesses)]
            )
        return keys


def _keys_of(begun: Words, parts: list[Words]) -> Iterator[Words]:
    """Every key that goes on from one of `begun` with a value of each part, some at a time."""
    if not parts:
        yield begun
        return
    for first in range(0, len(parts[0]), _GUESSES):
        values = parts[0][first : first + _GUESSES]
        for start in range(0, len(begun), step := _GUESSES // len(values)):
            yield from _keys_of(mixed(begun[start : start + step, None] ^ values).ravel(), parts[1:])


def _gives_ids(node: Node, nodes: Nodes) -> bool:
    return USER_ID.params[0] in text_columns(node, nodes)


def _may_mention(node: Node, nodes: Nodes) -> bool:
    """Whether its text is one that erasure changes in events. An ad's never is."""
    columns = text_columns(node, nodes)
    return any(name.startswith(CONTEXT_PREFIX) or name in ("query", "event_id") for name in columns)


def _ids_in(node: Node, nodes: Nodes, erased: ErasedUsers) -> Words:
    """The erased ids that, as a value of this node, would be those of users."""
    if _gives_ids(node, nodes):
        return erased.words
    return erased.distinctive if _may_mention(node, nodes) else erased.words[:0]


def _edit_values(state: PlanState, node: Node, erased: ErasedUsers) -> Iterator[None]:
    nodes, store, kind = state.plan.nodes, state.stores[node.id], node.params[0]
    words = _ids_in(nodes[node.inputs[2]], nodes, erased)
    edit: CellEdit | None = None
    if len(words) and state.plan.keeps_strings(node.id):
        edit = partial(_edit_texts, state, node, erased, HashSet(words))
    elif len(words) and kind in ("distinct", "hashes"):
        words = words[_hashes(words).argsort()]
        edit = partial(_edit_hashes, node, erased, words, _hashes(words))
    mentions = erased.rows_mentioning if store.has_ids and len(erased.distinctive) else None
    end = HIGHEST if edit or mentions else 0
    while end:  # from the last row, because a sweep moves a key only to a lower one
        end = store.edit(end, _STEP, edit, mentions)
        yield None


def _edit_texts(
    state: PlanState, node: Node, erased: ErasedUsers, ids: HashSet, cells: Words, keys: Words
) -> Words | None:
    words, places = np.unique(cells[:, 1], return_inverse=True)
    texts = (table := state.texts.tables[0]).take(table.lookup_hashes(words))
    if not len(found := np.union1d(ids.find(words), erased.rows_mentioning(texts))):
        return None
    is_id = _gives_ids(state.plan.nodes[node.inputs[2]], state.plan.nodes)
    replace = (lambda text: erased.stand_in(text) if text in erased else text) if is_id else erased.redact
    edited = pa.array(map(replace, texts.take(found).to_pylist()), pa.string())
    for table in state.texts.tables:
        table.insert(edited)
    words[found] = hash_strings(edited).view(np.int64)
    cells[:, 1] = words[places]
    if node.params[0] != "frequent":
        return cells
    return cells[np.lexsort((_hashes(cells[:, 1]), cells[:, 0] // tiling(node)[1], keys))]


def _edit_hashes(
    node: Node, erased: ErasedUsers, words: Words, hashes: Words, cells: Words, keys: Words
) -> Words | None:
    """A full sketch has only the smallest hashes, so there a stand-in's takes the place of the low bits."""
    places = hashes.searchsorted(cells[:, 1]).clip(max=len(hashes) - 1)
    if not len(found := np.flatnonzero(hashes[places] == cells[:, 1])):
        return None
    changed = np.where(np.bincount(keys)[keys[found]] < SKETCH, HIGHEST, (1 << _SKETCH_BITS) - 1)
    cells[found, 1] ^= (cells[found, 1] ^ _hashes(erased.stand_ins_of(words[places[found]]))) & changed
    if node.params[0] == "hashes":
        return cells[np.lexsort((cells[:, 1], cells[:, 0], keys))]
    cells = cells[np.lexsort((-cells[:, 0], cells[:, 1], keys))]
    # The stand-in may have an event already. The older of its two cells expires.
    cells[1:, 0] *= (cells[1:, 1] != cells[:-1, 1]) | (keys[1:] != keys[:-1])
    return cells


def _hashes(words: Words) -> Words:
    """The kernels' `hash_of`, of an array."""
    return mixed(words) >> 1 & HIGHEST
