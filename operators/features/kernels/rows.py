"""The key table of a group of stores: the row, in each store's column, of a key's hash.

Row 0 belongs to no key and stays empty, so an unknown key reads as one with no events.
"""

from typing import Any

import numpy as np

from adloom.kernels.intrinsics import items_at, pointer_to, prefetch
from adloom.kernels.jit import compiled, inlined, outlined
from adloom.operators.features.kernels.words import Pointer, Words, choose, words_at

# A group's header: the addresses of its `HashIndex` entries and of each row's key, the index's mask, the last
# row in use, and the last that there is room for.
INDEX, ROW_KEYS, MASK, LAST_ROW, ROW_LIMIT, GROUP_WORDS = range(6)

KEY_RUN = 128  # keys that are looked for at a time, and so the words of the scratch
KEY_SALT = 0x2545F4914F6CDD1D
_AHEAD = 32  # keys between asking for a part of the index and reading it
_GUESSED = 4  # entries


@inlined
def stored_key(word: int) -> int:
    """A key's word as the table holds it. Snapshots depend on this."""
    return word ^ KEY_SALT | 1


@inlined
def _search(group: Pointer, key: int) -> tuple[Any, Any]:
    """The key's row, or 0 and the place in the index that it would take."""
    index, keys, mask = items_at(group[INDEX], np.uint32), words_at(group[ROW_KEYS]), group[MASK]
    at, tag = key >> 32 & mask, key & ~mask & 0xFFFFFFFF
    while index[at]:
        row = index[at] ^ tag  # past the mask, and so past every row, unless the tags agree
        if row <= group[LAST_ROW] and keys[row] == key:
            return row, at
        at = at + 1 & mask
    return 0, at


@inlined
def row_of(group: Pointer, word: int) -> Any:
    return _search(group, stored_key(word))[0]


@inlined
def fetch_row(group: Pointer, word: int) -> None:
    """Ask for the part of the index that `row_of` will read."""
    prefetch(items_at(group[INDEX], np.uint32), stored_key(word) >> 32 & group[MASK])


@outlined
def _guess_rows(
    group: Pointer, words: Pointer, start: int, end: int, count: int, rows: Pointer, missed: Pointer
) -> int:
    """Find the keys that are near their search's start, with no branch on whether they are.

    Lists the others in `missed`, and returns their number.
    """
    index, keys = items_at(group[INDEX], np.uint32), words_at(group[ROW_KEYS])
    mask, last_row, misses = group[MASK], group[LAST_ROW], 0
    for i in range(0 if start else min(_AHEAD, count)):
        fetch_row(group, words[i])
    for i in range(start, end):
        prefetch(index, stored_key(words[min(i + _AHEAD, count - 1)]) >> 32 & mask)
        key = stored_key(words[i])
        near, tag = pointer_to(index, min(key >> 32 & mask, mask + 1 - _GUESSED)), key & ~mask & 0xFFFFFFFF
        row = min(min(near[0] ^ tag, near[1] ^ tag), min(near[2] ^ tag, near[3] ^ tag))
        rows[i] = choose(row <= last_row, row, 0)
        prefetch(keys, rows[i])
    for i in range(start, end):
        missed[misses] = i
        misses += keys[rows[i]] != stored_key(words[i])
    return misses


@outlined
def find_rows(group: Pointer, words: Pointer, count: int, rows: Pointer, scratch: Pointer) -> None:
    """The row of each word. A null finds nothing, since none is ever added."""
    for start in range(0, count, KEY_RUN):
        for miss in range(
            _guess_rows(group, words, start, min(start + KEY_RUN, count), count, rows, scratch)
        ):
            rows[scratch[miss]] = row_of(group, words[scratch[miss]])


@outlined
def add_rows(
    group: Pointer,
    words: Pointer,
    wanted: Pointer,
    step: Any,
    first: Any,
    count: int,
    rows: Pointer,
    scratch: Pointer,
) -> Any:
    """The row of each wanted word from `first` on, new if need be. Returns where room ran out."""
    index, keys = items_at(group[INDEX], np.uint32), words_at(group[ROW_KEYS])
    for start in range(first, count, KEY_RUN):
        for miss in range(
            _guess_rows(group, words, start, min(start + KEY_RUN, count), count, rows, scratch)
        ):
            i = scratch[miss]
            key = stored_key(words[i])
            row, at = _search(group, key)
            if not row and wanted[i * step]:
                if group[LAST_ROW] == group[ROW_LIMIT]:
                    return i
                row = group[LAST_ROW] = group[LAST_ROW] + 1
                index[at], keys[row] = key & ~group[MASK] | row, key
            rows[i] = row
    return count


@compiled
def add_keys(group: Words, keys: Words, rows: Words, scratch: Words) -> None:
    """`add_rows` for keys as a table held them. It overwrites `keys`."""
    for i in range(len(keys)):
        keys[i] ^= KEY_SALT
    zero, wanted = np.int64(0), pointer_to(group, MASK)  # any word but 0
    add_rows(
        pointer_to(group, 0),
        pointer_to(keys, 0),
        wanted,
        zero,
        zero,
        len(keys),
        pointer_to(rows, 0),
        pointer_to(scratch, 0),
    )


@compiled
def find_keys(group: Words, words: Words, rows: Words) -> None:
    for i in range(len(words)):
        rows[i] = row_of(pointer_to(group, 0), words[i])
