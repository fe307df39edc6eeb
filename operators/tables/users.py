"""Users' hashes as feature keys, and the rows that are a shard's."""

from typing import cast

import numpy as np
import pyarrow as pa

from adloom.kernels.arrays import Mask
from adloom.operators.tables.sorted_runs import keys_of
from adloom.schemas.rows import Words
from adloom.schemas.shards import Shard


def mixed(words: Words) -> Words:
    """The feature kernels' `mix`, of an array."""
    bits = words.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return cast(Words, (bits ^ bits >> np.uint64(31)).view(np.int64))


def are_held(users: Words, shard: Shard) -> Mask:
    """Which of these users' hashes are of the shard."""
    return shard.holds_keys(mixed(users))


def held_rows(events: pa.Table, shard: Shard) -> Words:
    return np.flatnonzero(are_held(keys_of(events["user_id"]), shard))
