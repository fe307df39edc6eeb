"""Decision ids of version 2: `2.KEY_ID.SEALED`, safe in a URL.

SEALED is the payload under AES-SIV (RFC 5297), which authenticates as well as encrypts and needs no nonce, so
a replay makes the same bytes. It is padded to whole groups of base64url, which leaves it one spelling.
"""

import hashlib
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from binascii import b2a_base64
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from adloom.schemas.decisions.batches import PREFIX_BYTES, Opened, read_payloads, split_ids
from adloom.schemas.decisions.payload import Decision, pack, unpack
from adloom.schemas.decisions.siv import BatchSiv

_TAG_BYTES = 16
_PADDING = [bytes(-(size + _TAG_BYTES) % 3) for size in range(3)]
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_is_base64 = re.compile(r"(?:[\w-]{4})+", re.ASCII).fullmatch


class Version2:
    """A maker and checker of these ids. With no key it uses the empty one, which anyone can."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._ciphers: dict[str, AESSIV] = {}  # by the prefix of their ids
        self._batch_ciphers: dict[str, BatchSiv] = {}
        for key in keys or [""]:
            secret = hashlib.blake2b(key.encode(), digest_size=32, person=b"adloom.key.2").digest()
            key_id = hashlib.blake2b(secret, digest_size=3, person=b"adloom.key-id").digest()
            if (prefix := f"2.{urlsafe_b64encode(key_id).decode()}.") not in self._ciphers:
                self._ciphers[prefix], self._batch_ciphers[prefix] = AESSIV(secret), BatchSiv(secret)

    def seal(self, decisions: Iterable[Decision]) -> list[str]:
        prefix, cipher = next(iter(self._ciphers.items()))
        lines = [b2a_base64(cipher.encrypt(each + _PADDING[len(each) % 3], None)) for each in pack(decisions)]
        return prefix.encode().join([b"", *lines]).translate(_URL_SAFE).decode().split()

    def open(self, decision_id: str) -> Decision | None:
        cipher, sealed = self._ciphers.get(decision_id[:PREFIX_BYTES]), decision_id[PREFIX_BYTES:]
        if cipher is None or not _is_base64(sealed):
            return None
        try:
            return unpack(cipher.decrypt(urlsafe_b64decode(sealed), None))
        except InvalidTag:
            return None

    def open_all(self, ids: pa.Array) -> Opened:
        """`open` for a column."""
        keys, data, bounds = split_ids(ids, list(self._batch_ciphers))
        starts, stops, genuine = bounds[:-1], bounds[1:], np.zeros(len(ids), np.bool_)
        for key, cipher in enumerate(self._batch_ciphers.values()):
            if len(rows := np.flatnonzero(keys == key)):
                genuine[rows] = cipher.decrypt(data, starts[rows], stops[rows])
        return read_payloads(data, np.where(genuine, starts + _TAG_BYTES, stops), stops)
