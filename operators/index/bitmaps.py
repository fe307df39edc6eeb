"""Kernels that write bitmaps of ads."""

import numpy as np

from adloom.kernels.intrinsics import bit_plane, fetch_add
from adloom.kernels.jit import compiled, inlined
from adloom.operators.index.layout import WORD
from adloom.operators.index.threads import Threads

_WORDS_AT_ONCE = 256

# Indices below are unsigned so that Numba adds no test for negative ones.


def spread(
    codes: np.ndarray, verdicts: np.ndarray, masks: np.ndarray, threads: Threads, within: bool = False
) -> None:
    """Give each ad the verdicts on its rule or campaign: bit r of that byte goes into bitmap r.

    `within` sets no bit that a bitmap lacks.
    """

    def work(taken: np.ndarray) -> None:
        _spread(codes, verdicts, masks, within, np.empty(_WORDS_AT_ONCE * WORD, np.uint8), taken)

    threads.run(masks.shape[1] // _WORDS_AT_ONCE, work)


@compiled
def set_bits(bitmap: np.ndarray, places: np.ndarray, flags: np.ndarray) -> None:
    for at in range(len(places)):
        set_bit(bitmap, places[at], flags[at] != 0)


@inlined
def get_bit(bitmap: np.ndarray, place: int) -> bool:
    return bool(bitmap[np.uint64(place) // np.uint64(WORD)] >> np.uint64(place & WORD - 1) & np.uint64(1))


@inlined
def set_bit(bitmap: np.ndarray, place: int, on: bool) -> None:
    word, shift = np.uint64(place) // np.uint64(WORD), np.uint64(place & WORD - 1)
    bitmap[word] = bitmap[word] & ~(np.uint64(1) << shift) | np.uint64(on) << shift


@compiled
def _spread(
    codes: np.ndarray,
    verdicts: np.ndarray,
    masks: np.ndarray,
    within: bool,
    by_ad: np.ndarray,
    taken: np.ndarray,
) -> None:
    while True:
        first = fetch_add(taken) * _WORDS_AT_ONCE
        words = min(_WORDS_AT_ONCE, masks.shape[1] - first)
        if words <= 0:
            return
        for ad in range(np.uint64(words * WORD)):
            by_ad[ad] = verdicts[np.uint32(codes[np.uint64(first * WORD) + ad])]
        for request in range(len(masks)):
            for word in range(words):
                bits = bit_plane(by_ad, word * WORD, request)
                masks[request, first + word] = bits & masks[request, first + word] if within else bits
