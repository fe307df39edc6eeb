"""Shards: which users a worker holds. The hash is that of the log's partitions, which are shards too."""

import math
from typing import Self

from msgspec import Struct
from xxhash import xxh64_intdigest


class Shard(Struct, frozen=True, order=True):
    """The users of one `number`, when there are so many shards `of` them all."""

    number: int = 0
    of: int = 1

    @classmethod
    def all(cls, count: int) -> list[Self]:
        return [cls(number, count) for number in range(count)]

    @classmethod
    def holding(cls, user_id: str, count: int) -> Self:
        return cls(xxh64_intdigest(user_id.encode()) % count, count)

    def holds(self, user_id: str | None) -> bool:
        """Whether it has all the state that a request of this user reads."""
        return self.of == 1 or user_id is None or self == self.holding(user_id, self.of)

    def overlaps(self, other: "Shard") -> bool:
        """Whether some users are in both."""
        return (self.number - other.number) % math.gcd(self.of, other.of) == 0

    def foreign(self, partitions: int) -> set[int]:
        """Those of the log's partitions that have none of its users, and that it reads as digests."""
        return {each.number for each in Shard.all(partitions) if not each.overlaps(self)}

    def __str__(self) -> str:
        return f"shard {self.number} of {self.of}"


WHOLE = Shard()
