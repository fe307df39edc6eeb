"""The record of one erasure, and what takes the place of an erased user's ids."""

import hashlib
import re

from msgspec import Struct

from adloom.schemas.mentions import STAND_IN

FORMAT = 1

ERASED = "its user was erased."  # in place of a reason, which may quote the message
NAMED_ERASED = "the request held the id of another user, who was erased."  # a warning in its result
STAND_IN_PATTERN = f"^{STAND_IN}[0-9a-f]{{24}}$"
# An erased decision id ends with the 64-bit key of the original, by which charges go on knowing it.
KEY_MARK, KEY_DIGITS = "~", 16

_LABELS = re.compile(r"(?::[a-z_]+)*$")


class Erasure(Struct, frozen=True):
    """Users who were erased together. It has hashes of their ids, as little-endian words XOR `salt`."""

    format: int
    time: int
    salt: int
    distinctive: bytes  # the ids that are about their user wherever they stand
    others: bytes
    spellings: bytes  # of the ids as JSON, CSV and addresses escape them, where that differs
    lengths: list[int]  # in bytes, of the ids and spellings
    kept: list[str]  # the columns of context that stay in their events, since global features read them
    holders: list[str]  # the features whose values may be user ids


def stand_in(word: int, key: bytes) -> str:
    """An erased user's id in the rows that remain. Once `key` is deleted, nothing ties it to theirs."""
    digest = hashlib.blake2b(word.to_bytes(8, "little", signed=True), key=key, digest_size=12)
    return STAND_IN + digest.hexdigest()


def is_stand_in(user_id: str | None) -> bool:
    return user_id is not None and re.match(STAND_IN_PATTERN, user_id) is not None


def split_labels(event_id: str) -> tuple[str, str]:
    """ROW and `:click` of `ROW:click`, which must go on naming its row."""
    match = _LABELS.search(event_id)
    assert match
    return event_id[: match.start()], match[0]
