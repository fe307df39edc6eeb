"""Making decision ids, and the verdict on those that events bring back."""

from collections.abc import Iterable, Sequence
from typing import Literal, Self, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.kernels.arrays import Mask, null_mask, number_array
from adloom.kernels.hashing import as_strings
from adloom.schemas.attributes import CONTEXT_PREFIX
from adloom.schemas.decisions.batches import MAX_DECISION_ID_LENGTH, Opened
from adloom.schemas.decisions.context import codec_of
from adloom.schemas.decisions.keys import read_keys
from adloom.schemas.decisions.payload import Decision
from adloom.schemas.decisions.version1 import Version1
from adloom.schemas.edits import Row, edited, in_json
from adloom.schemas.mentions import anonymized, digest_of
from adloom.schemas.settings import Settings
from adloom.schemas.times import DAY_MS, parse_duration

DecisionStatus = Literal["valid", "expired", "unsigned", "mismatched", "forged", "test"]
_VALID, _EXPIRED, _UNSIGNED, _MISMATCHED, _FORGED, _TEST = range(6)
_VOID = pa.scalar("void")

# Each field of a decision that the log keeps, with the event column that holds it.
_COLUMNS = {
    "time": "decision_time",
    "request_id": "request_id",
    "user_id": "decision_user_id",
    "ad_id": "decision_ad_id",
    "campaign_id": "decision_campaign_id",
    "position": "decision_position",
    "bid_type": "bid_type",
    **{name: name for name in ("price_micros", "pace_steps", "paced_ppm", "repeat_window_ms")},
}


class Signer:
    """A project's keys, of which the first signs and all verify. With none, ids are never charged."""

    def __init__(self, keys: Sequence[str] = (), lifetime_ms: int = DAY_MS, void_window_ms: int = 0) -> None:
        # Imported here, so that what signs nothing runs without `cryptography`, as `benchmarks.gpu` does.
        from adloom.schemas.decisions.version2 import Version2

        self.has_key = bool(keys)
        self._lifetime_ms, self._void_window_ms = lifetime_ms, void_window_ms
        self._version1, self._version2 = Version1(keys), Version2(keys)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        spans = settings.auction.decision_lifetime, settings.auction.void_window
        return cls(read_keys(settings), *map(parse_duration, spans))

    def sign(self, decision: Decision) -> str:
        return self._version2.seal([decision])[0]

    def sign_all(self, decisions: Iterable[Decision]) -> list[str]:
        """`sign` of each. It is quickest where a request's decisions come together."""
        return self._version2.seal(decisions)

    def check(
        self, decision_id: str, received_at: int, ad_id: str | None = None
    ) -> tuple[DecisionStatus, Decision | None]:
        """The verdict on an id that arrived in an event for `ad_id`, and its fields unless it is forged."""
        decision = self._open(decision_id)
        if decision is None:
            return "forged", None
        if ad_id is not None and ad_id != decision.ad_id:
            return "mismatched", None
        if decision.test:
            return "test", decision
        if not self.has_key:
            return "unsigned", decision
        return "valid" if received_at < decision.time + self._lifetime_ms else "expired", decision

    def verify(self, events: pa.Table) -> pa.Table:
        """The events with `check` of each as columns. What an event leaves out is its decision's."""
        if events["decision_id"].null_count == len(events):
            return events
        ids = as_strings(events["decision_id"])
        found, fields = self._open_all(ids)
        if fields["personalize"].false_count:
            events = _without_users(events, pc.invert(fields["personalize"]))
        verdicts = np.full(len(events), _UNSIGNED, np.int8)
        if self.has_key:
            age = events["received_at"].to_numpy() - fields["time"].fill_null(0).to_numpy()
            verdicts[:] = np.where(age < self._lifetime_ms, _VALID, _EXPIRED)
            if (is_late := (age >= self._lifetime_ms) & (age < self._void_window_ms)).any():
                verdicts[is_late & _voids_a_click(events, ids, fields["bid_type"])] = _VALID
        if fields["test"].true_count:
            verdicts[fields["test"].to_numpy(zero_copy_only=False)] = _TEST
        verdicts[~found] = _FORGED
        other_ad = pc.not_equal(as_strings(events["ad_id"]), fields["ad_id"])
        if other_ad.true_count:
            verdicts[other_ad.fill_null(False).to_numpy(zero_copy_only=False)] = _MISMATCHED
            tied = pa.array(np.arange(len(events)), mask=verdicts == _MISMATCHED)
            fields = {name: field.take(tied) for name, field in fields.items()}

        columns = {column: fields[name] for name, column in _COLUMNS.items()}
        statuses = pa.array(get_args(DecisionStatus))
        columns["decision_status"] = statuses.take(number_array(pa.int8(), verdicts, ~null_mask(ids)))
        for name in ("user_id", "ad_id", "position"):
            if events[name].null_count:
                columns[name] = pc.coalesce(events[name], fields[name])
        columns |= codec_of(events.schema).inherited(events, fields["context"])
        return pa.table([columns.get(name, events[name]) for name in events.schema.names], events.schema)

    def open_sealed(self, ids: pa.Array) -> Opened:
        """The fields of those ids that are of version 2 and genuine."""
        return self._version2.open_all(ids)

    def _open(self, decision_id: str) -> Decision | None:
        if len(decision_id) > MAX_DECISION_ID_LENGTH or not decision_id.isascii():
            return None
        return (self._version1 if decision_id.startswith("1.") else self._version2).open(decision_id)

    def _open_all(self, ids: pa.Array) -> Opened:
        found, fields = opened = self.open_sealed(ids)
        left = np.flatnonzero(~found & ~null_mask(ids))
        others = {row: self._open(id_) for row, id_ in zip(left, ids.take(left).to_pylist(), strict=True)}
        if not (decisions := {row: decision for row, decision in others.items() if decision}):
            return opened
        order = np.arange(len(ids))
        order[list(decisions)] = len(ids) + np.arange(len(decisions))
        for name, field in fields.items():
            more = pa.array([getattr(decision, name) for decision in decisions.values()], field.type)
            fields[name] = pa.concat_arrays([field, more]).take(order)
        return Opened(found | (order >= len(ids)), fields)


def _without_users(events: pa.Table, chosen: pa.Array) -> pa.Table:
    """For decisions under `personalize: false`: a sender may name the user all the same."""
    if not len(rows := np.flatnonzero(pc.and_(chosen, events["user_id"].is_valid()).to_numpy())):
        return events
    own = [n for n in events.schema.names if n.startswith(CONTEXT_PREFIX) or n in ("query", "context_extra")]
    return edited(events, [rows], ["user_id", "event_id", *own], [], _anonymize)


def _anonymize(event: Row) -> None:
    user_id, event_id, extra = event.pop("user_id"), event.pop("event_id"), event.pop("context_extra")
    event |= {name: anonymized(value, user_id) for name, value in event.items()}
    event["event_id"] = event_id if anonymized(event_id, user_id) == event_id else digest_of(event_id)
    event["context_extra"] = in_json(extra, lambda value: anonymized(value, user_id))


def _voids_a_click(events: pa.Table, ids: pa.Array, bid_types: pa.Array) -> Mask:
    """Workers remember only such charges past a decision's lifetime. Those that made version 1 did not."""
    remembered = pc.and_(pc.equal(bid_types, "cpc"), pc.starts_with(ids, "2."))
    is_void = pc.and_(pc.equal(as_strings(events["type"]), _VOID), remembered)
    return np.asarray(is_void.fill_null(False))
