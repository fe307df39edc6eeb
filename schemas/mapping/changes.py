"""Change data capture: Debezium's envelopes and the keys of its tombstones, as rows of ads or campaigns."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from adloom.schemas.messages import parse_json

Row = dict[str, Any]

ID_FIELDS = {"ads": "ad_id", "campaigns": "campaign_id"}
# Debezium's own mark on a deleted row that it has taken out of its envelope.
DELETED = "__deleted"
TRUE_MARKS = ["true", "t", "1"]
ENVELOPE_KEYS = ("before", "after", "payload")

_STRUCTURED_KEY = re.compile(r'\s*(["\[]|\{\s*["}]|(Struct)?\{.*[:=])', re.DOTALL)


def is_envelope(keys: Collection[str]) -> bool:
    return _has_payload(keys) or ("op" in keys and ("before" in keys or "after" in keys))


def reaches_inside(paths: Iterable[str]) -> bool:
    """Whether a mapping with these paths to its id finds its own way into an envelope."""
    return any("." in path and path.partition(".")[0] in ENVELOPE_KEYS for path in paths)


def opened(message: Row, lift: bool) -> Row:
    """An envelope whose `after` is its row, deleted or not. `lift` also puts the row's columns at the top."""
    if _has_payload(message) and isinstance(message["payload"], dict):
        payload = opened(message["payload"], lift)
        return (payload if lift else {DELETED: payload.get(DELETED)}) | {"payload": payload}
    if not is_envelope(message):
        return message
    if message.get("op") == "d":
        message = message | {"after": message.get("before"), DELETED: True}
    return message | row if lift and isinstance(row := message.get("after"), dict) else message


def is_deleted(row: Row) -> bool:
    return str(row.get(DELETED)).lower() in TRUE_MARKS


def tombstone_key(key: Any) -> Row | str | int | None:
    """An id, or a row with the key's columns wherever a mapping may seek them. None if it is neither."""
    if isinstance(key, bytes):
        key = _parsed(key)
    if isinstance(key, dict) and _has_payload(key):
        key = key["payload"]
    if isinstance(key, dict):
        row = key | {"before": key, "after": key}
        return row | {"payload": row}
    return key if type(key) in (str, int) else None


def _has_payload(keys: Collection[str]) -> bool:
    """Kafka Connect's JSON, with its schema."""
    return len(keys) == 2 and "schema" in keys and "payload" in keys


def _parsed(key: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        if _STRUCTURED_KEY.match(text := key.decode()):
            return parse_json(key)
        # Control characters are a number or a record in binary.
        return None if re.search(r"[\0-\x1f]", text) else text
    return None
