"""Users' hashes as feature keys, and the rows that are a shard's."""

from typing import cast

import numpy as np
import pyarrow as pa

from adloom.kernels.arrays import Mask
from adloom.operators.tables.sorted_runs import keys_of
from adloom.schemas.rows import Words
from adloom.schemas.shards import Shard

_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def mixed(words: Words) -> Words:
    """The feature kernels' `mix`, of an array."""
    bits = words.view(np.uint64) + np.uint64(_GAMMA)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(_FIRST)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(_SECOND)
    return cast(Words, (bits ^ bits >> np.uint64(31)).view(np.int64))


def are_held(users: Words, shard: Shard) -> Mask:
    """Which of these users' hashes are of the shard."""
    return cast(Mask, users.view(np.uint64) % np.uint64(shard.of) == shard.number)


def may_be_held(keys: Words, shard: Shard) -> Mask:
    """Which keys of `by(user.id)` may be the shard's. A key table drops the last bit, so each fits two."""
    return are_held(_unmixed(keys | 1), shard) | are_held(_unmixed(keys & ~1), shard)


def held_rows(user_ids: pa.ChunkedArray, shard: Shard) -> Words:
    """The rows that are of no other shard's user."""
    users = keys_of(user_ids)
    return np.flatnonzero((users == 0) | are_held(users, shard))


def _unmixed(keys: Words) -> Words:
    bits = keys.view(np.uint64)
    for shift, factor in ((31, _SECOND), (27, _FIRST), (30, 1)):
        bits = (bits ^ bits >> np.uint64(shift) ^ bits >> np.uint64(2 * shift)) * np.uint64(
            pow(factor, -1, 2**64)
        )
    return cast(Words, (bits - np.uint64(_GAMMA)).view(np.int64))
