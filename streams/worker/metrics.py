"""The worker's Prometheus metrics."""

from collections.abc import Collection, Mapping
from functools import cache

import pyarrow as pa
from prometheus_client import Counter, Gauge, Histogram

from adloom.operators.market.campaigns import Campaigns
from adloom.operators.state import State
from adloom.operators.tables.sorted_runs import key_of, keys_of
from adloom.operators.tables.users import held_rows
from adloom.schemas.messages import Result
from adloom.schemas.shards import WHOLE, Shard

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_REMEMBERED = 200_000  # decisions in a generation, for the live calibration

ready = Gauge("adloom_worker_ready", "1 once the worker has caught up and takes requests")
_results = cache(Counter("adloom_results", "Requests answered", ["status"]).labels)
_refusals = Counter("adloom_refusals", "Requests turned away unscored for want of time or room", ["reason"])
refusals = {
    reason: _refusals.labels(reason)
    for reason in ("deadline", "overload", "queue_full", "not_ready", "too_large", "unfinished")
}
degraded = Counter(
    "adloom_degraded_results", "Results made without their user's state, for want of its shard"
)
_passed = Counter("adloom_passed_requests", "Requests over HTTP for another shard's user", ["outcome"])
passed = {outcome: _passed.labels(outcome) for outcome in ("answered", "unanswered")}
shard_workers = Gauge(
    "adloom_shard_workers", "Each shard's workers, as its consumer group has them", ["shard"]
)
user_state_bytes = Gauge("adloom_user_state_bytes", "The part of the state that shards divide among them")
request_seconds = Histogram(
    "adloom_request_seconds", "From a request's arrival to its result", buckets=_SECONDS
)
stage_seconds = Histogram("adloom_stage_seconds", "Time in a stage, per request", ["stage"], buckets=_SECONDS)
pending = Gauge("adloom_pending_requests", "Requests taken in whose results are not yet delivered")
delivery_failures = Counter("adloom_delivery_failures", "Attempts to publish a result that failed")
posted = Counter("adloom_posted_messages", "Messages that came over HTTP and that Kafka has", ["topic"])
tracked = Counter("adloom_tracked", "Calls of the tracking addresses", ["type", "outcome"])
tracking_pending = Gauge("adloom_tracking_pending_events", "Tracked events that Kafka does not have yet")
request_lag = Gauge("adloom_request_lag_messages", "Requests that wait in this worker's partitions")
log_lag = Gauge("adloom_log_lag_records", "Records of the log not yet folded")
events_folded = Counter("adloom_events_folded", "Events folded from the log")
events_digested = Counter("adloom_events_digested", "Those of them that a shard took from digests")
event_delay = Histogram(
    "adloom_event_to_feature_seconds",
    "From the arrival of a batch's oldest event to its fold",
    buckets=_SECONDS,
)
ad_delay = Histogram(
    "adloom_ad_to_servable_seconds", "From the arrival of a batch's oldest ad to the index", buckets=_SECONDS
)
state_bytes = Gauge("adloom_state_bytes", "Memory held by state", ["part"])
ads_indexed = Gauge("adloom_ads_indexed", "Ads in the index")
ads_searched = Counter("adloom_ads_searched", "Sum over requests of the ads in the index")
ads_read = Counter("adloom_ads_read", "Sum over requests of the ads whose vectors the scan read")
slots_requested = Counter("adloom_slots_requested", "Slots asked for by requests that were scored")
slots_filled = Counter("adloom_slots_filled", "Slots that got an ad")
slots_explored = Counter("adloom_slots_explored", "Slots that went to an ad with little history")
exploration_share = Gauge("adloom_exploration_share", "The setting exploration.share")
paced_campaigns = Gauge(
    "adloom_paced_campaigns",
    "Paced campaigns, by whether they are within a tenth of a budget of plan",
    ["state"],
)
planned = Gauge("adloom_planned_micros", "What paced campaigns were to spend so far today")
under_delivery = Gauge("adloom_under_delivery_micros", "The part of that which they have not been charged")
charged_today = Gauge("adloom_charged_today_micros", "Today's charges of campaigns with a daily budget")
over_delivery = Gauge("adloom_over_delivery_micros", "The part of those that is over budget, and not billed")
_ARMS = "control", "treatment"  # with no experiment, everybody is in the first
_predicted = Counter(
    "adloom_predicted_clicks", "Sum of p_click over this worker's ads that were then shown", ["arm"]
)
_observed = Counter("adloom_observed_clicks", "Those of the same ads that were clicked", ["arm"])
predicted_clicks, observed_clicks = ([each.labels(arm) for arm in _ARMS] for each in (_predicted, _observed))
_model_age = Gauge(
    "adloom_model_age_seconds", "Since the model in use was trained; none for the baseline", ["arm"]
)
_shadowed = Counter(
    "adloom_shadow_requests", "Answered requests that were for the shadow to score", ["outcome"]
)
shadowed = {outcome: _shadowed.labels(outcome) for outcome in ("scored", "dropped", "failed")}
shadow_write_failures = Counter("adloom_shadow_write_failures", "Attempts to write its scores that failed")
feature_failures = Counter("adloom_feature_failures", "Results in which a feature had failed", ["feature"])
release = Gauge("adloom_release", "The number of the release in force", ["kind"])
release_failures = Counter("adloom_release_failures", "Attempts to take in a release that failed", ["kind"])
backfills = Counter("adloom_backfills", "Passes over history for new features or imports")
erasures_pending = Gauge("adloom_erasures_pending", "Erasures that the state has yet to be purged of")
snapshot_time = Gauge("adloom_snapshot_timestamp_seconds", "When this worker last wrote a snapshot")
snapshot_failures = Counter("adloom_snapshot_failures", "Snapshots that could not be written")


def count_stages(seconds: Mapping[str, float], requests: int) -> None:
    for stage, spent in seconds.items():
        observe = stage_seconds.labels(stage).observe
        for _ in range(requests):
            observe(spent / requests)


def count_result(result: Result, slots: int) -> None:
    request_seconds.observe((result.latency_ms or 0) / 1000)
    _results(result.status).inc()
    if result.status == "ok":
        slots_requested.inc(slots)
        slots_filled.inc(len(result.ads))
        if result.ads and result.ads[-1].explored:
            slots_explored.inc(sum(bool(ad.explored) for ad in result.ads))
        calibration.remember(result)
    if result.degraded:
        degraded.inc()
    for name in result.failed_features:
        feature_failures.labels(name).inc()


def measure_delivery(campaigns: Campaigns, now: int) -> None:
    budgets, plans, charges = campaigns.pacer.delivery(now)
    leads = (charges - plans) / budgets
    for state, flags in (("behind", leads < -0.1), ("on_plan", abs(leads) <= 0.1), ("ahead", leads > 0.1)):
        paced_campaigns.labels(state).set(flags.sum())
    planned.set(plans.sum(dtype=float))
    under_delivery.set((plans - charges).clip(0).sum(dtype=float))
    for gauge, micros in zip((charged_today, over_delivery), campaigns.daily_delivery(now), strict=True):
        gauge.set(micros)


def measure_ages(state: State, trained_at: Mapping[str, int], now: int) -> None:
    for arm, model in zip(_ARMS, (state.model, state.arms.model), strict=True):
        if model and model.version in trained_at:
            _model_age.labels(arm).set((now - trained_at[model.version]) / 1000)
        else:
            _model_age.remove(arm)


class _Recent:
    """The newest entries. Two generations bound memory with no bookkeeping for each."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._newer: dict[int, tuple[float, bool]] = {}
        self._older: dict[int, tuple[float, bool]] = {}

    def __bool__(self) -> bool:
        return bool(self._newer or self._older)

    def add(self, key: int, entry: tuple[float, bool]) -> None:
        if len(self._newer) >= self._capacity:
            self._newer, self._older = {}, self._newer
        self._newer[key] = entry

    def among(self, keys: Collection[int]) -> set[int]:
        return {key for held in (self._newer, self._older) if held for key in filter(held.__contains__, keys)}

    def pop(self, key: int) -> tuple[float, bool] | None:
        return self._newer.pop(key, None) or self._older.pop(key, None)


class LiveCalibration:
    """Counts predicted against observed clicks, over the ads that this worker chose and that were shown.

    Only its maker knows a decision, and forgets it with a restart, so sums over workers count each once.
    """

    def __init__(self) -> None:
        # By the hash of a decision id: its p_click, and whether it is of the treatment.
        self._unshown, self._unclicked, self._clicked_first = (_Recent(_REMEMBERED) for _ in range(3))

    def remember(self, result: Result) -> None:
        if result.degraded:  # it says little of the model, and is of another shard's user
            return
        is_treated = result.arm == "treatment"
        for ad in result.ads:
            self._unshown.add(key_of(ad.decision_id), (ad.p_click, is_treated))

    def observe(self, events: pa.Table, shard: Shard = WHOLE) -> None:
        if not (self._unshown or self._unclicked or self._clicked_first):
            return
        if events["decision_id"].null_count == len(events):
            return
        types, own = keys_of(events["type"]), None
        if shard != WHOLE:
            types = types[own := held_rows(events["decision_user_id"], shard)]
        ids = keys_of(events["decision_id"], own)
        predicted, observed = [0.0, 0.0], [0, 0]
        shown, clicked = (ids[types == key_of(name)].tolist() for name in ("impression", "click"))
        # Most events are of other workers' decisions, and are passed over with no call for each.
        for key in self._unshown.among(shown) | self._clicked_first.among(shown):
            if entry := self._unshown.pop(key):
                self._unclicked.add(key, entry)
                predicted[entry[1]] += entry[0]
            elif entry := self._clicked_first.pop(key):
                predicted[entry[1]] += entry[0]
                observed[entry[1]] += 1
        for key in self._unclicked.among(clicked) | self._unshown.among(clicked):
            if entry := self._unclicked.pop(key):
                observed[entry[1]] += 1
            elif entry := self._unshown.pop(key):
                self._clicked_first.add(key, entry)
        for counter, amount in zip(predicted_clicks + observed_clicks, (*predicted, *observed), strict=True):
            counter.inc(amount)


calibration = LiveCalibration()
