"""Discounts: amounts that come off the scores of whole campaigns. The index keeps them in the ads' biases."""

from typing import Any, NamedTuple

import numpy as np

from adloom.kernels.intrinsics import items_at, pointer_to
from adloom.kernels.jit import compiled
from adloom.operators.tables.columns import Texts
from adloom.operators.tables.memory import grown


class Discounts(NamedTuple):
    """Some campaigns' keys, and by how much the logarithm of their bids is lowered."""

    campaigns: np.ndarray  # int64
    amounts: np.ndarray  # float32


def changes(
    discounts: Discounts | None, weight: float, campaigns: Texts, held: np.ndarray, slots: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Those of the slots, or of all, whose discount is not the one `held`, and their new ones."""
    by_code = np.zeros(campaigns.dictionary.size, np.float32)
    if discounts is not None:
        by_code[campaigns.dictionary.keys.lookup_hashes(discounts.campaigns) + 1] = weight * discounts.amounts
        by_code[0] = 0  # the code of no campaign, and of one with no ads
    codes = campaigns.codes[1:]
    held = grown(held, len(codes))
    if slots is None:
        slots = np.empty(len(codes), np.int64)
        slots = slots[: _differing(codes.view(np.uint8), codes.itemsize, by_code, held, slots)]
    amounts = by_code[codes[slots]]
    is_new = amounts != held[slots]
    return slots[is_new], amounts[is_new]


@compiled
def _differing(codes: Any, width: int, by_code: Any, held: Any, slots: Any) -> int:
    """The codes come as bytes, since their width grows with the number of campaigns."""
    count, address = 0, pointer_to(codes, 0)
    for slot in range(np.uint64(len(slots))):
        if width == 1:
            code = np.int64(items_at(address, np.int8)[slot])
        elif width == 2:
            code = np.int64(items_at(address, np.int16)[slot])
        else:
            code = np.int64(items_at(address, np.int32)[slot])
        if by_code[np.uint64(code)] != held[slot]:
            slots[count], count = slot, count + 1
    return count
