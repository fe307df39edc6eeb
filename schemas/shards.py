"""Shards: which users a worker holds. It goes by a hash of the user's id, and not by the log's partitions."""

import math
from typing import TYPE_CHECKING, Self

from msgspec import Struct
from xxhash import xxh64_intdigest

if TYPE_CHECKING:  # the settings load this
    import numpy as np
    from numpy.typing import NDArray


class Shard(Struct, frozen=True, order=True):
    """The users of one `number`, when there are so many shards `of` them all."""

    number: int = 0
    of: int = 1

    @classmethod
    def all(cls, count: int) -> list[Self]:
        return [cls(number, count) for number in range(count)]

    @classmethod
    def holding(cls, user_id: str, count: int) -> Self:
        return cls((_mixed(xxh64_intdigest(user_id.encode())) >> 1) % count, count)

    def holds(self, user_id: str | None) -> bool:
        """Whether it has all the state that a request of this user reads."""
        return self.of == 1 or user_id is None or self == self.holding(user_id, self.of)

    def holds_keys(self, keys: "NDArray[np.int64]") -> "NDArray[np.bool_]":
        """`holds`, of users' keys in an aggregate `by(user.id)`. A key table does not keep the lowest bit."""
        held: NDArray[np.bool_] = (keys.view("u8") >> 1) % self.of == self.number
        return held

    def overlaps(self, other: "Shard") -> bool:
        """Whether some users are in both."""
        return (self.number - other.number) % math.gcd(self.of, other.of) == 0

    def __str__(self) -> str:
        return f"shard {self.number} of {self.of}"


WHOLE = Shard()


def _mixed(word: int) -> int:
    """The feature kernels' `mix`, which makes a key of a hash."""
    word = (word + 0x9E3779B97F4A7C15) % 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31
