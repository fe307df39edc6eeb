"""Decision ids: signed tickets that tie an event to the request, the ad and the price behind it.

An id is `FORMAT.KEY_ID.PAYLOAD.SIGNATURE`, safe in a URL. The signature is keyed BLAKE2b over the text before
it, so a decision has exactly one valid spelling. The payload is readable by anyone: signed, not secret.
"""

import hashlib
import hmac
import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Micros
from adloom.schemas.settings import Settings
from adloom.schemas.settings.auction import KEY_FILE
from adloom.schemas.times import DAY_MS, MAX_TIME_MS, parse_duration

DecisionStatus = Literal["valid", "expired", "mismatched", "unsigned", "forged"]

_FORMAT = "1"
_MIN_KEY_LENGTH = 32
_MAX_ID_LENGTH = 16_384


class Decision(msgspec.Struct, array_like=True, frozen=True, gc=False):
    time: Annotated[int, msgspec.Meta(ge=0, lt=MAX_TIME_MS)]
    request_id: str
    user_id: str | None
    ad_id: str
    campaign_id: str | None
    position: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
    bid_type: Literal["cpc", "cpm"]
    price_micros: Micros


# Each field of a decision, with the event column that holds it.
_COLUMNS = {
    "time": "decision_time",
    "request_id": "request_id",
    "user_id": "decision_user_id",
    "ad_id": "decision_ad_id",
    "campaign_id": "decision_campaign_id",
    "position": "decision_position",
    "bid_type": "bid_type",
    "price_micros": "price_micros",
}
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Decision).decode


def new_key() -> str:
    return secrets.token_urlsafe(32)


class Signer:
    """Signs with the first key and accepts them all. With no key, ids are unsigned and never charged."""

    def __init__(self, keys: Sequence[str] = (), lifetime_ms: int = DAY_MS) -> None:
        self._lifetime_ms = lifetime_ms
        self._macs: dict[str, hashlib.blake2b] = {}
        for key in keys:
            secret = hashlib.blake2b(key.encode(), person=b"adloom.key").digest()
            key_id = hashlib.blake2b(secret, digest_size=4, person=b"adloom.key-id").hexdigest()
            self._macs[key_id] = hashlib.blake2b(key=secret, digest_size=18, person=b"adloom.decision")
        self._key_id = next(iter(self._macs), "")

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(_read_keys(settings), parse_duration(settings.auction.decision_lifetime))

    @property
    def has_key(self) -> bool:
        return bool(self._macs)

    def sign(self, decision: Decision) -> str:
        payload = urlsafe_b64encode(_encode(decision)).rstrip(b"=").decode()
        body = f"{_FORMAT}.{self._key_id}.{payload}"
        return f"{body}.{self._signature(self._key_id, body) if self._macs else ''}"

    def check(
        self, decision_id: str, received_at: int, ad_id: str | None = None
    ) -> tuple[DecisionStatus, Decision | None]:
        """The verdict on an id that arrived in an event for `ad_id`, and its fields unless it is forged."""
        decision = self._open(decision_id)
        if decision is None:
            return "forged", None
        if ad_id is not None and ad_id != decision.ad_id:
            return "mismatched", None
        if not self._macs:
            return "unsigned", decision
        return "valid" if received_at < decision.time + self._lifetime_ms else "expired", decision

    def verify(self, events: pa.Table) -> pa.Table:
        """The events with their decision columns. A missing user, ad or position is the decision's."""
        if events["decision_id"].null_count == len(events):
            return events
        present = events["decision_id"].is_valid().to_numpy()
        echoes = events.select(["decision_id", "received_at", "ad_id"]).filter(present)
        statuses, decisions = zip(*map(self.check, *echoes.to_pydict().values()), strict=True)
        values: dict[str, Sequence[object]] = {
            column: [decision and getattr(decision, name) for decision in decisions]
            for name, column in _COLUMNS.items()
        }
        places = pa.array(np.cumsum(present) - 1, mask=~present)
        columns = {
            name: pa.array(items, events.schema.field(name).type).take(places)
            for name, items in (values | {"decision_status": statuses}).items()
        }
        for name in ("user_id", "ad_id", "position"):
            columns[name] = pc.coalesce(events[name], columns[_COLUMNS[name]])
        return pa.table([columns.get(name, events[name]) for name in events.schema.names], events.schema)

    def _open(self, decision_id: str) -> Decision | None:
        if len(decision_id) > _MAX_ID_LENGTH or not decision_id.isascii():
            return None
        body, _, signature = decision_id.rpartition(".")
        try:
            version, key_id, payload = body.split(".")
            if version != _FORMAT or (self._macs and not self._signed(key_id, body, signature)):
                return None
            return _decode(urlsafe_b64decode(payload + "=="))
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None

    def _signed(self, key_id: str, body: str, signature: str) -> bool:
        return key_id in self._macs and hmac.compare_digest(signature, self._signature(key_id, body))

    def _signature(self, key_id: str, body: str) -> str:
        mac = self._macs[key_id].copy()
        mac.update(body.encode())
        return urlsafe_b64encode(mac.digest()).decode()


def _read_keys(settings: Settings) -> list[str]:
    auction = settings.auction
    if auction.key is not None:
        place, text = "auction.key", auction.key.get_secret_value()
    else:
        file = settings.path(auction.key_file)
        if auction.key_file == KEY_FILE and not file.exists():
            return []
        try:
            place, text = str(file), file.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise AdloomError(f"cannot read {file}: {error.strerror}; mend auction.key_file.") from None
    keys = re.findall(r"[^\s,]+", text)
    if not keys or min(map(len, keys)) < _MIN_KEY_LENGTH:
        raise AdloomError(
            f"{place} must hold keys of at least {_MIN_KEY_LENGTH} characters; "
            "make one with `openssl rand -hex 32`."
        )
    return keys
