"""The one definition of every JSON message."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

MAX_ID_LENGTH = 512
MAX_MICROS = 10**15
MAX_REQUEST_IDS = 100_000
MAX_QUERY_LENGTH = 512
MAX_KEYWORDS = 1000
MAX_URL_LENGTH = 4096

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
Time = int | float | str
Micros = Annotated[int, Meta(ge=0, le=MAX_MICROS)]
Ids = Annotated[list[Id], Meta(max_length=MAX_REQUEST_IDS)]
QueryText = Annotated[str, Meta(max_length=MAX_QUERY_LENGTH)] | int


class Keyword(Struct, forbid_unknown_fields=True):
    """Words that a query must be (`exact`), hold together (`phrase`), or hold in any order (`broad`)."""

    text: QueryText
    match: Literal["exact", "phrase", "broad"] | None = "broad"


Keywords = Annotated[list[QueryText | Keyword], Meta(max_length=MAX_KEYWORDS)]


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
    bid_type: Literal["cpc", "cpm", "cpa"] | None = "cpc"
    starts_at: Time | None = None
    ends_at: Time | None = None
    attributes: dict[str, Any] | None = None
    targeting: dict[str, Any] | None = None
    frequency_cap: FrequencyCap | None = None
    timestamp: Time | None = None
    product_id: Id | None = None
    landing_url: Annotated[str, Meta(max_length=MAX_URL_LENGTH)] | None = None
    keywords: Keywords | None = None
    negative_keywords: Keywords | None = None


class Campaign(Struct):
    """A campaign. It replaces the whole of the one held, unless its timestamp is older."""

    campaign_id: Id
    status: Literal["active", "paused", "deleted"] | None = "active"
    daily_budget_micros: Micros | None = None
    lifetime_budget_micros: Micros | None = None
    timezone: str | None = "UTC"
    timestamp: Time | None = None
    pacing: Literal["asap", "even"] | None = "asap"


class Event(Struct, gc=False):
    """Something a user did, or that happened to an ad. It needs a user_id, an ad_id or a decision_id."""

    type: Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
    user_id: Id | None = None
    ad_id: Id | None = None
    event_id: Id | None = None
    decision_id: str | None = None
    timestamp: Time | None = None
    position: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    value: float | None = None
    attributes: dict[str, Any] | None = None
    query: QueryText | None = None
    product_id: Id | None = None


EVENT_SUBJECTS = ("user_id", "ad_id", "decision_id")  # an event needs one of them

InputKind = Literal["ads", "campaigns", "events"]
INPUTS: dict[InputKind, type[Struct]] = {"ads": Ad, "campaigns": Campaign, "events": Event}


class LogPlace(Struct, frozen=True):
    """A batch in the event log."""

    partition: Annotated[int, Meta(ge=0)]
    offset: Annotated[int, Meta(ge=0)]


class Candidate(Struct):
    """An ad that a request may get, with what the caller says about it."""

    ad_id: Id
    attributes: dict[str, Any] | None = None


class Request(Struct, omit_defaults=True):
    """A request for ranked ads. With `after`, the answer waits until that batch of the log is folded."""

    request_id: Id | None = None
    user_id: Id | None = None
    slots: Annotated[int, Meta(ge=1)] | None = None
    attributes: dict[str, Any] | None = None
    candidates: Annotated[list[Id | Candidate], Meta(max_length=MAX_REQUEST_IDS)] | None = None
    exclude: Ids | None = None
    floor_micros: Micros | None = None
    debug: bool | None = None
    after: LogPlace | None = None
    timeout_ms: Annotated[float, Meta(ge=0)] | None = None
    query: QueryText | None = None
    filter: dict[str, Any] | None = None
    test: bool | None = None
    personalize: bool | None = None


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
    experiments: int = 0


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
    product_id: str | None = None
    relevance: float | None = None
    impression_url: str | None = None
    click_url: str | None = None
    explored: bool | None = None
    propensity: float | None = None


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
    warnings: list[str] = []
    arm: Literal["control", "treatment"] | None = None
    treatments: list[str] = []
    degraded: bool = False  # its user's shard had no worker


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


class Accepted(Struct):
    """The reply to messages that were sent over HTTP."""

    accepted: int


class Fault(Struct):
    """A bad message, by its place in the list, counted from 0."""

    index: int
    reason: str


class Problem(Struct, omit_defaults=True):
    """The reply to a call that was refused."""

    error: str
    errors: list[Fault] = []


class Health(Struct):
    """The reply to a probe."""

    status: Literal["ok", "ready", "not ready"]


class WorkerState(Struct):
    """What a worker has folded, and each campaign's charges in micros."""

    positions: Positions
    releases: ReleaseNumbers
    model_version: str
    kernel: str
    ads: int
    spend: dict[str, int]


def parse_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        # Python's own encoder writes NaN and Infinity, and some others a byte order mark.
        return json.loads(data.decode("utf-8-sig"))
