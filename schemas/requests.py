"""Checking a request. A bad one is a value too, because it must still be answered."""

from typing import Any

import msgspec

from adloom.schemas.attributes import Attributes, check_attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import MAX_ID_LENGTH, LogPlace, Request, parse_json

DEFAULT_SLOTS = 10
# A result echoes its request, and has to fit in one Kafka message.
MAX_REQUEST_BYTES = 512 * 1024
_MAX_DEPTH = 32
_ECHO_BYTES = 1024


class CheckedRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A request with its defaults filled in, or with `error` saying why it is invalid."""

    request_id: str
    received: Any
    error: str | None = None
    user_id: str | None = None
    slots: int = DEFAULT_SLOTS
    attributes: dict[str, Any] = msgspec.field(default_factory=dict)
    candidates: list[str] | None = None
    exclude: list[str] = msgspec.field(default_factory=list)
    floor_micros: int | None = None
    debug: bool = False
    after: LogPlace | None = None
    timeout_ms: float | None = None


def parse_request(
    data: bytes | None, default_id: str, attributes: Attributes, max_slots: int
) -> CheckedRequest:
    """Check a request's JSON. `default_id` must be the same on every replay."""
    data = data or b""
    try:
        if len(data) > MAX_REQUEST_BYTES:
            raise AdloomError(f"the request has {len(data)} bytes; the limit is {MAX_REQUEST_BYTES}.")
        value = _decode(data)
        if data.count(b"{") + data.count(b"[") > _MAX_DEPTH and _nests_deeper(value, _MAX_DEPTH):
            raise AdloomError(f"the request nests more than {_MAX_DEPTH} deep.")
    except (AdloomError, ValueError, msgspec.DecodeError, RecursionError) as error:
        reason = str(error) if isinstance(error, AdloomError) else f"the request is not JSON: {error}."
        echo = data[:_ECHO_BYTES].decode(errors="replace")
        return CheckedRequest(request_id=_id_in(data) or default_id, received=echo, error=reason)
    return check_request(value, default_id, attributes, max_slots)


def check_request(value: Any, default_id: str, attributes: Attributes, max_slots: int) -> CheckedRequest:
    """Check a request that is already parsed."""
    fields = value if isinstance(value, dict) else {}
    request_id = _id(fields.get("request_id")) or default_id
    user_id = _id(fields.get("user_id"))
    try:
        request = msgspec.convert(value, Request)
        context, _ = check_attributes(request.attributes or {}, attributes.context_types)
        if request.slots is not None and request.slots > max_slots:
            raise AdloomError(f"slots is {request.slots}; ask for at most {max_slots}.")
    except (AdloomError, msgspec.ValidationError) as error:
        return CheckedRequest(request_id=request_id, user_id=user_id, received=value, error=str(error))
    return CheckedRequest(
        request_id=request_id,
        user_id=None if request.user_id is None else str(request.user_id),
        received=value,
        slots=request.slots or min(DEFAULT_SLOTS, max_slots),
        attributes={name: item for name, item in context.items() if item is not None},
        candidates=None if request.candidates is None else [str(ad_id) for ad_id in request.candidates],
        exclude=[str(ad_id) for ad_id in request.exclude or ()],
        floor_micros=request.floor_micros,
        debug=bool(request.debug),
        after=request.after,
        timeout_ms=request.timeout_ms,
    )


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return msgspec.json.decode(msgspec.json.encode(parse_json(data)))  # which turns NaN into null


class _Named(msgspec.Struct):
    request_id: str | int | None = None


def _id_in(data: bytes) -> str | None:
    """The id of a request that is refused unread, so that its sender still hears back."""
    try:
        return _id(msgspec.json.decode(data, type=_Named).request_id)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def _id(value: object) -> str | None:
    if type(value) is int or (isinstance(value, str) and 0 < len(value) <= MAX_ID_LENGTH):
        return str(value)
    return None


def _nests_deeper(value: Any, limit: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(_nests_deeper(item, limit - 1) for item in items)
