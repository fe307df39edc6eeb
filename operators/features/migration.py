"""The reading of feature snapshots of format 1, in which each store had a hash table of its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adloom.operators.features.kernels import layout
from adloom.operators.features.kernels.layout import EPOCH
from adloom.operators.features.kernels.words import HIGHEST, LOWEST
from adloom.operators.features.store import cell_places, damaged

# The header, whose last word is the span.
_WIDTH, _FLOOR, _CAPACITY, _TOP, _OLDEST, _FREE, _HEADER_WORDS = 1, 5, 7, 11, 12, 14, 47
_BLOCKS = 1 << 16  # converted at a time


def from_format_1(id_: str, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """One store's arrays as `Store.restore` takes them, with its `keys`.

    An entry of the old table is a key and then its only cell if the key's lowest bit is set, or else a
    reference. Stamps had no `EPOCH`, and references no sign.
    """
    old, table, heap = arrays["header"], arrays["table"], np.array(arrays["heap"], np.int64)
    if (
        old.shape != (_HEADER_WORDS,)
        or table.shape != (old[_CAPACITY], 1 + old[_WIDTH])
        or heap.shape != (old[_TOP],)
    ):
        raise damaged(id_)
    table = table[table[:, 0] != 0]
    entries, in_heap = table[:, 1:], table[:, 0] & 1 == 0
    references = entries[in_heap, 0]
    for start in range(0, len(references), _BLOCKS):
        places = cell_places(references[start : start + _BLOCKS], old[_WIDTH])
        heap[places] = _stamps(heap[places])
    entries[:, 0] = np.where(in_heap, entries[:, 0] | LOWEST, _stamps(entries[:, 0]))

    header = np.zeros(layout.HEADER_WORDS + 1, np.int64)
    header[: layout.FLOOR], header[layout.FREE :] = old[:_FLOOR], old[_FREE:]
    header[[layout.FLOOR, layout.OLDEST]] = _stamps(old[[_FLOOR, _OLDEST]])
    header[layout.KEYS], header[layout.TOP] = len(table), len(heap)
    return {"keys": table[:, 0] | 1, "header": header, "entries": entries, "heap": heap}


def _stamps(old: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.clip(old, 1 - EPOCH, HIGHEST - EPOCH) + EPOCH
