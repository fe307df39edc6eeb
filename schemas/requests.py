"""Checking a request. A bad one is a value too, because it must still be answered."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import msgspec

from adloom.schemas.attributes import Attributes, check_attributes
from adloom.schemas.errors import AdloomError, quoted, suggestion
from adloom.schemas.mentions import anonymized, is_distinctive
from adloom.schemas.messages import MAX_ID_LENGTH, Candidate, LogPlace, Request, parse_json
from adloom.schemas.targeting import Clause, check_filter
from adloom.schemas.words import split_words

DEFAULT_SLOTS = 10
# A result echoes its request, and has to fit in one Kafka message.
MAX_REQUEST_BYTES = 512 * 1024
MAX_QUERY_WORDS = 64
_FIELDS = frozenset(Request.__struct_fields__)
_MAX_WARNINGS = 10  # of each kind
_MAX_DEPTH = 32
_ECHO_BYTES = 1024
_NO_USER = -1  # in place of a numeric id in a filter, which takes no null
_DEGRADED = "no worker of the user's shard answered, so this result lacks their features and all capped ads."
_REFUSES_CONSENT = re.compile(rb"personalize\W*false", re.IGNORECASE)  # in a request that cannot be parsed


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
    query: str | None = None  # None where it has no words
    filter: Clause | None = None
    candidate_attributes: dict[str, dict[str, Any]] | None = None  # by ad id
    warnings: tuple[str, ...] = ()
    test: bool = False
    personalize: bool = True
    degraded: bool = False  # it is answered without its user's state

    def allowed_ms(self, deadline_ms: float) -> float:
        """How long it may wait, under a worker's deadline."""
        return deadline_ms if self.timeout_ms is None else min(self.timeout_ms, deadline_ms)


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
        echo = "" if _REFUSES_CONSENT.search(data) else data[:_ECHO_BYTES].decode(errors="replace")
        return CheckedRequest(request_id=_id_in(data) or default_id, received=echo, error=reason)
    return check_request(value, default_id, attributes, max_slots)


def check_request(value: Any, default_id: str, attributes: Attributes, max_slots: int) -> CheckedRequest:
    """Check a request that is already parsed."""
    fields = value if isinstance(value, dict) else {}
    if "personalize" in fields:
        value = fields = without_user(fields)
    request_id = _id(fields.get("request_id")) or default_id
    user_id = _id(fields.get("user_id"))
    warnings = () if fields.keys() <= _FIELDS else _unknown(fields, _FIELDS, "a field of a request")
    try:
        request = msgspec.convert(value, Request)
        context, _ = check_attributes(request.attributes or {}, attributes.context_types)
        if request.slots is not None and request.slots > max_slots:
            raise AdloomError(f"slots is {request.slots}; ask for at most {max_slots}.")
        query = None if request.query is None else _query(str(request.query))
        filter_ = check_filter(request.filter, attributes) if request.filter else None
        candidates, said = None, None
        if request.candidates is not None:
            candidates, said, undeclared = _candidates(request.candidates, attributes)
            warnings += _unknown(undeclared, frozenset(attributes.candidate), "in [attributes.candidate]")
    except (AdloomError, msgspec.ValidationError) as error:
        return CheckedRequest(
            request_id=request_id, user_id=user_id, received=value, error=str(error), warnings=warnings
        )
    return CheckedRequest(
        request_id=request_id,
        user_id=None if request.user_id is None else str(request.user_id),
        received=value,
        slots=request.slots or min(DEFAULT_SLOTS, max_slots),
        attributes={name: item for name, item in context.items() if item is not None},
        candidates=candidates,
        exclude=[str(ad_id) for ad_id in request.exclude or ()],
        floor_micros=request.floor_micros,
        debug=bool(request.debug),
        after=request.after,
        timeout_ms=request.timeout_ms,
        query=query,
        filter=filter_,
        candidate_attributes=said,
        test=bool(request.test),
        personalize=request.personalize is not False,
        warnings=warnings,
    )


class _Whose(msgspec.Struct):
    user_id: Any = None
    personalize: Any = None


def user_of(data: bytes | None) -> str | None:
    """The user whose state a request reads, found for less than it costs to check the request."""
    try:
        try:
            whose = msgspec.json.decode(data or b"", type=_Whose)
        except msgspec.DecodeError:
            whose = msgspec.convert(_decode(data or b""), _Whose)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    return _id(whose.user_id) if whose.personalize is None or whose.personalize is True else None


def degraded(request: CheckedRequest) -> CheckedRequest:
    """The request as a worker answers it that does not hold its user."""
    return msgspec.structs.replace(request, degraded=True, warnings=(*request.warnings, _DEGRADED))


def without_user(request: Mapping[str, Any]) -> dict[str, Any]:
    """A request as it may be stored. Unless it allows personalizing, that is without the user's id."""
    if (consent := request.get("personalize")) is None or consent is True:
        return dict(request)
    user_id, rest = _id(request.get("user_id")), {k: v for k, v in request.items() if k != "user_id"}
    if not user_id:
        return rest
    own = (name for name in rest if name in ("attributes", "query") or name not in _FIELDS)
    rest |= {name: anonymized(rest[name], user_id) for name in own}
    if is_distinctive(user_id):  # these are about ads, where a shorter one may mean anything
        if "filter" in rest:
            rest["filter"] = anonymized(rest["filter"], user_id, _NO_USER)
        if isinstance(candidates := rest.get("candidates"), list):
            rest["candidates"] = [_candidate_without(each, user_id) for each in candidates]
    return rest


def _candidate_without(candidate: Any, user_id: str) -> Any:
    if not isinstance(candidate, dict):
        return candidate
    return {name: item if name == "ad_id" else anonymized(item, user_id) for name, item in candidate.items()}


def unpersonalized(request: CheckedRequest) -> CheckedRequest:
    """The request as if it had come with `personalize: false`."""
    hide = partial(anonymized, user_id=request.user_id or "")
    if is_distinctive(request.user_id or ""):
        said = request.candidate_attributes
        request = msgspec.structs.replace(
            request,
            filter=hide(request.filter, blank=_NO_USER),
            candidate_attributes=said and {ad_id: hide(each) for ad_id, each in said.items()},
        )
    return msgspec.structs.replace(
        request,
        user_id=None,
        personalize=False,
        received=without_user(request.received | {"personalize": False}),
        attributes={
            name: kept for name, item in request.attributes.items() if (kept := hide(item)) is not None
        },
        query=hide(request.query),
        error=hide(request.error),
    )


def _query(text: str) -> str | None:
    if (count := len(split_words(text))) > MAX_QUERY_WORDS:
        raise AdloomError(f"the query has {count} words; send at most {MAX_QUERY_WORDS}.")
    return text if count else None


def _candidates(
    given: Sequence[str | int | Candidate], attributes: Attributes
) -> tuple[list[str], dict[str, dict[str, Any]] | None, dict[str, Any]]:
    """Their ids, the attributes of those that have any, and the undeclared attributes."""
    ids = [str(each.ad_id if isinstance(each, Candidate) else each) for each in given]
    said: dict[str, dict[str, Any]] = {}
    declared, undeclared = attributes.candidate_types, dict[str, Any]()
    for place, each in enumerate(given):
        if isinstance(each, Candidate) and each.attributes:
            try:
                checked, others = check_attributes(each.attributes, declared)
            except AdloomError as error:
                raise AdloomError(f"candidates[{place}]: {error}") from None
            said.setdefault(ids[place], checked)
            undeclared |= others
    return ids, said or None, undeclared


def _unknown(names: Collection[str], known: frozenset[str], where: str) -> tuple[str, ...]:
    others = islice((name for name in names if name not in known), _MAX_WARNINGS)
    return tuple(_warning(name[:64], known, where) for name in others)


@lru_cache(256)  # a caller repeats its mistake in every request
def _warning(name: str, known: frozenset[str], where: str) -> str:
    return f"{quoted(name)} is not {where}, and was ignored{suggestion(name, sorted(known)) or '.'}"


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
