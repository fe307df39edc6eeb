"""What events mean for money, as integers. Finding that takes no state, so intake can do it for shards."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adloom.kernels.hashing import as_strings, string_buffers
from adloom.operators.market.days import QUARTER_MS
from adloom.operators.market.repeats import CAMPAIGN, CLICK_WORDS, clicks_of, with_stand_ins
from adloom.operators.market.traffic import NOT_TRAFFIC, by_quarter
from adloom.operators.tables.sorted_runs import IntRows, key_of, keys_of, numbers_of
from adloom.schemas.erasure.record import KEY_DIGITS, KEY_MARK
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.rows import Words

# Charges are summed in thousandths of a micro: one impression of a `cpm` ad costs its price in these.
NANOS = 1000
NO_CAMPAIGN = ""

_MOST_MICROS = 10**12  # so that no sum of the pacer's overflows
_CLICK, _IMPRESSION, _CPC, _VALID = map(key_of, ("click", "impression", "cpc", "valid"))
_VOID, _CONVERSION = map(key_of, NOT_TRAFFIC)


class Sales(NamedTuple):
    """A decision is its key, its time, its cost in nanos and its campaign's key."""

    impressions: IntRows = np.zeros((4, 0), np.int64)  # the decisions that these pay for
    clicks: IntRows = np.zeros((4, 0), np.int64)  # likewise, of clicks that no window can make a repeat
    repeatable: IntRows = np.zeros((CLICK_WORDS, 0), np.int64)  # the other clicks
    voids: IntRows = np.zeros((4, 0), np.int64)
    paced: IntRows = np.zeros((5, 0), np.int64)  # campaign, quarter, steps, cost and expected cost in micros
    traffic: IntRows = np.zeros((2, 0), np.int64)  # quarter and number of events
    latest: int = 0  # the arrival of the newest event that pays
    campaigns: pa.Array = pa.array([], pa.string())  # at least those that the rows have keys of

    @property
    def rows(self) -> tuple[IntRows, ...]:
        return self[:-2]

    def names(self, keys: Words | None = None) -> pa.Array:
        """The distinct campaigns with these keys, by default all that the rows have."""
        if keys is None:
            decided = (decisions[-1] for decisions in (self.impressions, self.clicks, self.voids))
            keys = np.concatenate([*decided, self.repeatable[CAMPAIGN], self.paced[0]])
        distinct = self.campaigns.fill_null(NO_CAMPAIGN).unique()
        return distinct.filter(np.isin(keys_of(distinct), keys))

    def without(self, erased: ErasedUsers) -> Self:
        """As if the events had come with these users' stand-ins."""
        return self._replace(repeatable=with_stand_ins(self.repeatable, erased))


def sales_of(events: pa.Table) -> Sales:
    """Those of test requests must have been left out."""
    types = keys_of(events["type"])
    sales = Sales(
        traffic=by_quarter(numbers_of(events["timestamp"])[(types != _VOID) & (types != _CONVERSION)])
    )
    if events["decision_status"].null_count == len(events):
        return sales
    sales = sales._replace(campaigns=as_strings(events["decision_campaign_id"]))
    per_click = keys_of(events["bid_type"]) == _CPC
    if events["paced_ppm"].null_count < len(events):
        sales = sales._replace(paced=_paced(events, types, per_click))
    rows = _valid(events, (types == np.where(per_click, _CLICK, _IMPRESSION)) | (types == _VOID))
    if not len(rows):
        return sales
    pays, per_click = types[rows] != _VOID, per_click[rows]
    prices = events["price_micros"].combine_chunks().take(rows).to_numpy()  # which refuses a null
    decisions = np.stack(
        [
            _decision_keys(as_strings(events["decision_id"]), rows),
            numbers_of(events["decision_time"])[rows],
            prices * np.where(per_click, NANOS, 1),
            _campaign_keys(events["decision_campaign_id"], rows),
        ]
    )
    may_repeat = pays & per_click & (numbers_of(events["repeat_window_ms"])[rows] > 0)
    if may_repeat.any():
        may_repeat &= events["decision_user_id"].is_valid().to_numpy()[rows]
        sales = sales._replace(
            repeatable=clicks_of(events, rows[may_repeat], decisions.compress(may_repeat, 1))
        )
    return sales._replace(
        impressions=decisions.compress(pays & ~per_click, 1),
        clicks=decisions.compress(pays & per_click & ~may_repeat, 1),
        voids=decisions.compress(~pays, 1),
        latest=int(numbers_of(events["received_at"])[rows[pays]].max(initial=0)),
    )


def _paced(events: pa.Table, types: Words, per_click: NDArray[np.bool_]) -> IntRows:
    """The impressions and clicks of decisions that were paced."""
    chances = numbers_of(events["paced_ppm"])
    if not len(rows := _valid(events, (chances != 0) & ((types == _IMPRESSION) | (types == _CLICK)))):
        return Sales().paced
    prices, per_click = np.minimum(numbers_of(events["price_micros"])[rows], _MOST_MICROS), per_click[rows]
    return np.stack(
        [
            _campaign_keys(events["decision_campaign_id"], rows),
            numbers_of(events["decision_time"])[rows] // QUARTER_MS,
            numbers_of(events["pace_steps"])[rows],
            np.where(per_click, prices, prices // NANOS),
            prices * chances[rows] // 10**6 * (per_click & (types[rows] == _IMPRESSION)),
        ]
    )


def _valid(events: pa.Table, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The chosen rows whose decision intake has verified."""
    rows = np.flatnonzero(chosen)
    return rows.compress(keys_of(events["decision_status"], rows) == _VALID) if len(rows) else rows


def _campaign_keys(names: pa.Array | pa.ChunkedArray, rows: NDArray[np.int64] | None = None) -> Words:
    keys = keys_of(names, rows)
    keys[keys == 0] = key_of(NO_CAMPAIGN)
    return keys


def _decision_keys(ids: pa.Array, rows: NDArray[np.int64]) -> Words:
    """An erased id ends with its original's key, so a void or a second click still finds its charge."""
    keys, (bounds, text) = keys_of(ids, rows), string_buffers(ids)
    for at in np.flatnonzero(text[bounds[rows + 1] - 1] == ord(KEY_MARK)).tolist():
        keys.view(np.uint64)[at] = int(ids[rows[at]].as_py()[-1 - KEY_DIGITS : -1], 16)
    return keys
