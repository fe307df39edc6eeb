"""The one definition of every JSON message. Unknown fields are ignored."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

MAX_ID_LENGTH = 512
MAX_MICROS = 10**15
MAX_REQUEST_IDS = 100_000

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
Time = int | float | str
Micros = Annotated[int, Meta(ge=0, le=MAX_MICROS)]
Ids = Annotated[list[Id], Meta(max_length=MAX_REQUEST_IDS)]


class FrequencyCap(Struct):
    """The most impressions that one user may have of an ad within a window."""

    impressions: Annotated[int, Meta(ge=1, le=10**6)]
    window: str


class Ad(Struct):
    """An ad. It replaces the whole of the one held, unless its timestamp is older."""

    ad_id: Id
    campaign_id: Id | None = None
    advertiser_id: Id | None = None
    status: Literal["active", "paused", "deleted"] | None = "active"
    bid_micros: Micros | None = 1_000_000
    bid_type: Literal["cpc", "cpm"] | None = "cpc"
    starts_at: Time | None = None
    ends_at: Time | None = None
    attributes: dict[str, Any] | None = None
    targeting: dict[str, Any] | None = None
    frequency_cap: FrequencyCap | None = None
    timestamp: Time | None = None


class Campaign(Struct):
    """A campaign. It replaces the whole of the one held, unless its timestamp is older."""

    campaign_id: Id
    status: Literal["active", "paused", "deleted"] | None = "active"
    daily_budget_micros: Micros | None = None
    lifetime_budget_micros: Micros | None = None
    timezone: str | None = "UTC"
    timestamp: Time | None = None


class Event(Struct, gc=False):
    """Something a user did, or that happened to an ad. It needs a user_id or an ad_id."""

    type: Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
    user_id: Id | None = None
    ad_id: Id | None = None
    event_id: Id | None = None
    decision_id: str | None = None
    timestamp: Time | None = None
    position: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    value: float | None = None
    attributes: dict[str, Any] | None = None


InputKind = Literal["ads", "campaigns", "events"]
INPUTS: dict[InputKind, type[Struct]] = {"ads": Ad, "campaigns": Campaign, "events": Event}


class LogPlace(Struct, frozen=True):
    """A batch in the event log."""

    partition: Annotated[int, Meta(ge=0)]
    offset: Annotated[int, Meta(ge=0)]


class Request(Struct, omit_defaults=True):
    """A request for ranked ads. With `after`, the answer waits until that batch of the log is folded."""

    request_id: Id | None = None
    user_id: Id | None = None
    slots: Annotated[int, Meta(ge=1)] | None = None
    attributes: dict[str, Any] | None = None
    candidates: Ids | None = None
    exclude: Ids | None = None
    floor_micros: Micros | None = None
    debug: bool | None = None
    after: LogPlace | None = None
    timeout_ms: Annotated[float, Meta(ge=0)] | None = None


class Positions(Struct, frozen=True):
    """How much history was seen: the next offset of each log partition, and the import segments."""

    catalog: int = 0
    events: tuple[int, ...] = ()
    imports: tuple[int, ...] = ()


class ReleaseNumbers(Struct, frozen=True):
    """The release in force of each kind; 0 is none."""

    features: int = 0
    model: int = 0
    settings: int = 0


class Counts(Struct, frozen=True):
    """How many ads were in the index, were eligible and were retrieved."""

    indexed: int = 0
    eligible: int = 0
    retrieved: int = 0


class RankedAd(Struct, omit_defaults=True):
    """An ad of a result, with its scores and its price."""

    rank: int
    ad_id: str
    campaign_id: str | None
    decision_id: str
    retrieval_score: float
    p_click: float
    ecpm_micros: int
    price_micros: int
    p_conversion: float | None = None
    features: dict[str, Any] | None = None


class Result(Struct, omit_defaults=True):
    """The answer to one request, with all that is needed to compute it again."""

    request_id: str
    user_id: str | None
    timestamp: int
    status: Literal["ok", "invalid", "expired", "error"]
    model_version: str
    releases: ReleaseNumbers
    positions: Positions
    request: Any
    counts: Counts
    ads: list[RankedAd]
    error: str | None = None
    failed_features: list[str] = []
    latency_ms: float | None = None


class RetrievedAd(Struct, gc=False):
    """A candidate and its retrieval score."""

    ad_id: str
    score: float


class Retrieval(Struct):
    """The candidates of one request, best first."""

    request_id: str
    user_id: str | None
    model_version: str
    ads: list[RetrievedAd]


class DeadLetter(Struct):
    """A refused message: where it was, why, and its bytes (base64 in JSON)."""

    topic: str
    partition: int
    offset: int
    reason: str
    key: bytes | None
    value: bytes | None


def parse_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        # Python's own encoder writes NaN and Infinity, and some others a byte order mark.
        return json.loads(data.decode("utf-8-sig"))
