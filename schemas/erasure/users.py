"""All the erased users of a project, known only by their hashes."""

import json
import os
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias
from urllib.parse import quote, quote_plus

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from adloom.kernels.hashing import as_strings, hash_strings, string_buffers
from adloom.schemas.decisions import Signer
from adloom.schemas.decisions.version1 import Version1
from adloom.schemas.erasure.record import FORMAT, KEY_DIGITS, KEY_MARK, Erasure, stand_in
from adloom.schemas.erasure.search import ANYWHERE, WHOLE_VALUE, WORD, HashSet, IdSearch
from adloom.schemas.mentions import LEAST_DIGITS, LEAST_DISTINCTIVE, is_distinctive, replace_id
from adloom.schemas.requests import CheckedRequest, unpersonalized
from adloom.schemas.rows import Words

Column: TypeAlias = pa.Array | pa.ChunkedArray

# Bills break ties by a decision id. So much of one of version 2 is its key's name and its cipher's tag.
_ORDERING_CHARACTERS = 24
_DECISION_ID = re.compile(rb"1\.[0-9a-f]{8}\.[\w-]+\.[\w-]*|2\.[\w-]{4}\.[\w-]{40,}")
_BINARY = re.compile(rb"[\x00-\x08]")
_OVERTAKING_MS = 3_600_000  # an erasure may reach the list before one that is dated earlier
_ANY_VERSION_1 = Version1(())


def word_of(text: str) -> int:
    """The hash by which features and caps know a text."""
    return (xxh64_intdigest(text.encode()) + 2**63) % 2**64 - 2**63


def new_erasure(user_ids: Collection[str], time: int, kept: Iterable[str], holders: Iterable[str]) -> Erasure:
    salt = int.from_bytes(os.urandom(8), signed=True)
    spellings = {each for id_ in user_ids for each in _spellings(id_)}.difference(user_ids)
    distinctive = set(filter(is_distinctive, user_ids))
    salted = [
        np.sort(np.array([word_of(text) ^ salt for text in texts], "<i8")).tobytes()
        for texts in (distinctive, set(user_ids) - distinctive, spellings)
    ]
    lengths = sorted({len(text.encode()) for text in (*user_ids, *spellings)})
    return Erasure(
        FORMAT, time, salt, salted[0], salted[1], salted[2], lengths, sorted(kept), sorted(holders)
    )


def _spellings(id_: str) -> list[str]:
    in_json = (json.dumps(id_, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False))
    return [*in_json, id_.replace('"', '""'), quote(id_, safe=""), quote_plus(id_)]


class _Sent(msgspec.Struct):
    user_id: str | int


def _sender_of(message: bytes) -> str | None:
    try:
        return str(msgspec.json.decode(message, type=_Sent).user_id)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


class ErasedUsers:
    """Some erasures, oldest first, each with the key of its stand-ins. `signer` opens decision ids."""

    def __init__(self, erasures: Sequence[tuple[Erasure, bytes]], signer: Signer | None = None) -> None:
        self.erasures, self._keys = [each for each, _ in erasures], [key for _, key in erasures]
        self._signer = signer or Signer()
        own = [_unsalted(each.distinctive + each.others, each.salt) for each in self.erasures]
        self.words, firsts = np.unique(np.concatenate(own), return_index=True)
        self._numbers = np.repeat(np.arange(len(own)), list(map(len, own)))[firsts]  # of each one's erasure
        self._set = HashSet(self.words)
        self.distinctive = np.concatenate([_unsalted(each.distinctive, each.salt) for each in self.erasures])
        spellings = (_unsalted(each.spellings, each.salt) for each in self.erasures)
        lengths = {length for each in self.erasures for length in each.lengths}
        self.search = IdSearch(np.concatenate([self.words, *spellings]), lengths)
        self.holders = {name for each in self.erasures for name in each.holders}

    @property
    def count(self) -> int:
        """How many erasures. Their list only grows, so this tells one state of it from another."""
        return len(self.erasures)

    def __contains__(self, user_id: object) -> bool:
        return isinstance(user_id, str) and self._number(word_of(user_id)) is not None

    def words_after(self, count: int) -> Words:
        """The hashes of those whom the list lacked when it had so many erasures, and perhaps a few more."""
        since = self.erasures[count - 1].time - _OVERTAKING_MS if 0 < count <= self.count else 0
        return self.words.compress(np.array([each.time >= since for each in self.erasures])[self._numbers])

    def erasure_of(self, user_id: str) -> Erasure:
        return self.erasures[self._number(word_of(user_id)) or 0]

    def stand_in(self, user_id: str) -> str:
        return self._stand_in(word_of(user_id))

    def stand_ins_of(self, words: Words) -> Words:
        """The hashes of the stand-ins of erased users, from the hashes of their ids."""
        distinct, places = np.unique(words, return_inverse=True)
        return np.array([word_of(self._stand_in(word)) for word in distinct.tolist()], np.int64)[places]

    def find(self, words: Words) -> Words:
        """The places of the hashes that are of erased users."""
        return self._set.find(words)

    def checked(self, request: CheckedRequest) -> CheckedRequest:
        """The request as it is served: an erased user's is one with `personalize: false`."""
        return unpersonalized(request) if request.user_id in self else request

    def rows_of(self, user_ids: Column) -> Words:
        return self.find(hash_strings(user_ids).view(np.int64))

    def rows_mentioning(self, texts: Column) -> Words:
        """The texts, lists of them or whole numbers that `redact` may change whoever's they are."""
        texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
        if texts.null_count == len(texts):
            return np.zeros(0, np.int64)
        if pa.types.is_integer(texts.type):
            long = np.flatnonzero(texts.fill_null(0).to_numpy() >= 10 ** (LEAST_DIGITS - 1))
            return long[self.rows_of(texts.take(long).cast(pa.string()))] if len(long) else long
        if pa.types.is_list(texts.type):
            parents: Words = texts.value_parent_indices().to_numpy()
            return parents[self.rows_mentioning(texts.flatten())]
        return self.search.spans(*string_buffers(as_strings(texts)), WORD, LEAST_DISTINCTIVE)[:, 0]

    def redact(self, text: str, owners: Iterable[str] = ()) -> str:
        """The text with stand-ins for distinctive ids, and for those of the erased users whose it is."""
        data, parts, done = text.encode(), [], 0
        for start, end in self.search.spans_in(data, WORD, LEAST_DISTINCTIVE):
            if start >= done and is_distinctive(found := data[start:end].decode()):
                parts += [data[done:start].decode(), self.stand_in(found)]
                done = end
        parts.append(data[done:].decode())
        for owner in (owner for owner in owners if owner in text):
            parts[::2] = [replace_id(part, owner, self.stand_in(owner)) for part in parts[::2]]
        return "".join(parts)

    def are_in(self, message: bytes, is_sound: bool = False) -> bool:
        """Whether a message names an erased user, in the open or in a decision id.

        An id that is not distinctive counts as its `user_id`. Where that cannot be read, it counts as any
        whole value, unless the message `is_sound`.
        """
        is_binary = _BINARY.search(message)
        if any(self.is_in_decision(each.decode()) for each in _DECISION_ID.findall(message)):
            return True
        if (sender := _sender_of(message)) is not None:
            # Another's id may hold an erased one, as mary.ann@example.com does.
            rest = message.replace(msgspec.json.encode(sender), b'""')
            return sender in self or self._has_distinctive(rest, WORD)
        return self._has_distinctive(message, ANYWHERE if is_binary else WORD) or (
            not is_sound and bool(self.search.spans_in(message, ANYWHERE if is_binary else WHOLE_VALUE))
        )

    def rows_sealing(self, decision_ids: Column) -> Words:
        """The ids of version 2 for which `is_in_decision` may be true."""
        found, fields = self._signer.open_sealed(as_strings(decision_ids))
        if not found.any():
            return np.zeros(0, np.int64)
        packed = string_buffers(fields["context"].view(pa.string()))
        in_context = self.search.spans(*packed, ANYWHERE, LEAST_DISTINCTIVE)[:, 0]
        return np.concatenate(
            [self.rows_of(fields["user_id"]), self.rows_mentioning(fields["request_id"]), in_context]
        )

    def is_in_decision(self, decision_id: str) -> bool:
        """Whether a decision id holds an erased user's, even if it is forged or expired."""
        if decision_id.startswith("1."):
            return self._starred(decision_id) is not None
        if (decision := self._signer.check(decision_id, 0)[1]) is None:
            return False
        return (
            decision.user_id in self
            or self._has_distinctive(decision.request_id.encode(), WORD)
            or self._has_distinctive(decision.context, ANYWHERE)
        )

    def decision_id(self, decision_id: str, is_theirs: bool) -> str:
        """An id that adloom made or, if it holds an erased user's, one that sorts alike and cannot be opened.

        That depends on nothing but the id, so a decision's events and its result all get the same.
        """
        if decision_id.startswith("1."):
            head = self._starred(decision_id)
        else:
            head = (
                decision_id[:_ORDERING_CHARACTERS] if is_theirs or self.is_in_decision(decision_id) else None
            )
        if head is None:
            return decision_id
        return f"{head}{KEY_MARK}{xxh64_intdigest(decision_id.encode()):0{KEY_DIGITS}x}{KEY_MARK}"

    def _has_distinctive(self, data: bytes, joining: NDArray[np.bool_]) -> bool:
        spans = self.search.spans_in(data, joining, LEAST_DISTINCTIVE)
        return any(is_distinctive(data[start:end].decode(errors="replace")) for start, end in spans)

    def _starred(self, decision_id: str) -> str | None:
        """One of version 1, unsigned and with stars for the bytes of erased ids. None if it has none."""
        if (decision := _ANY_VERSION_1.open(decision_id)) is None:
            return None
        version, key, text, _ = decision_id.split(".")
        payload = original = urlsafe_b64decode(text + "==")
        owners = [decision.user_id] if decision.user_id and decision.user_id in self else []
        if self.redact(decision.request_id, owners) != decision.request_id:
            owners.insert(0, decision.request_id)
        for each in owners:
            payload = payload.replace(
                msgspec.msgpack.encode(each), msgspec.msgpack.encode("*" * len(each.encode()))
            )
        if payload == original:
            return None
        return f"{version}.{key}.{urlsafe_b64encode(payload).decode().rstrip('=')}"

    def _stand_in(self, word: int) -> str:
        return stand_in(word, self._keys[self._number(word) or 0])

    def _number(self, word: int) -> int | None:
        if not self._set.filter[word & len(self._set.filter) - 1]:
            return None
        at = min(int(self.words.searchsorted(word)), len(self.words) - 1)
        return int(self._numbers[at]) if self.words[at] == word else None


def _unsalted(hashes: bytes, salt: int) -> Words:
    words: Words = np.frombuffer(hashes, "<i8") ^ salt
    return words
