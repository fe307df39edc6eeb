"""Decision ids of version 1, which are accepted but no longer made.

One is `1.KEY_ID.PAYLOAD.SIGNATURE`: MessagePack that anyone can read, and keyed BLAKE2b over the text before
the signature, so that a decision has one valid spelling.
"""

import hashlib
import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable

import msgspec

from adloom.schemas.decisions.payload import Decision

_decode = msgspec.msgpack.Decoder(Decision).decode


class Version1:
    """A checker of these ids. With no key, it reads any of them."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._macs: dict[str, hashlib.blake2b] = {}
        for key in keys:
            secret = hashlib.blake2b(key.encode(), person=b"adloom.key").digest()
            key_id = hashlib.blake2b(secret, digest_size=4, person=b"adloom.key-id").hexdigest()
            self._macs[key_id] = hashlib.blake2b(key=secret, digest_size=18, person=b"adloom.decision")

    def open(self, decision_id: str) -> Decision | None:
        body, _, signature = decision_id.rpartition(".")
        try:
            version, key_id, payload = body.split(".")
            if version != "1" or (self._macs and not self._signed(key_id, body, signature)):
                return None
            return _decode(urlsafe_b64decode(payload + "=="))
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None

    def _signed(self, key_id: str, body: str, signature: str) -> bool:
        if key_id not in self._macs:
            return False
        mac = self._macs[key_id].copy()
        mac.update(body.encode())
        return hmac.compare_digest(signature, urlsafe_b64encode(mac.digest()).decode())
