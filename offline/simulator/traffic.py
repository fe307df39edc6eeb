"""The simulator: a catalogue, a logged history, and live users who react to results."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from adloom.offline.simulator.audiences import EVERYONE, POOL, Audiences
from adloom.offline.simulator.inventory import Inventory, campaign_of
from adloom.offline.simulator.people import People
from adloom.offline.simulator.titles import NONE, Searches, Titles
from adloom.offline.simulator.traits import Doubles, Ints, Traits, numbered, skewed, words
from adloom.offline.simulator.trends import Flares, drifting
from adloom.offline.simulator.vocabulary import ATTRIBUTES, CATEGORIES, PLACEMENTS
from adloom.schemas.attributes import CONTEXT_PREFIX, Attributes
from adloom.schemas.errors import UsageError
from adloom.schemas.messages import Result
from adloom.schemas.tables import CAMPAIGN_SCHEMA, ad_schema, conform, event_schema
from adloom.schemas.times import DAY_MS

_TYPES = ("impression", "click", "conversion")
_ZONES = ("UTC", "Europe/Berlin", "America/New_York", "Asia/Kolkata")
_FOUNDING_SHARE = 0.7  # of ads, there before the history starts
_RELEVANT_SHARE = 0.4  # of logged impressions, chosen from the user's interests
_OFF_TOPIC_SHARE = 0.3  # of logged impressions in searches
_FLARE_LOG_ODDS = 2.0  # of a click, added at a flare's height
_USER_SKEW = _AD_SKEW = 1.6
_CLICK_DELAY_MS, _CONVERSION_DELAY_MS = 8_000, 600_000
_ROWS_AT_ONCE = 1 << 17


class Simulator:
    """A marketplace of `users` and `ads`, with `days` of history before `end`. The seed fixes all of it.

    `targeted` and `capped` are the shares of ads with targeting and with a frequency cap, and `budgeted`
    the share of campaigns with budgets. With `searches`, ads have titles and that share of the traffic has
    a query. With `flares`, some ads are hot for a few hours, and get that share of the logged impressions.
    `drift` is the standard deviation of a change over days in the log-odds of a click.

    Ids are "user-N" and "ad-N", where N is the index used here.
    """

    def __init__(
        self,
        seed: int = 0,
        users: int = 2_000,
        ads: int = 2_000,
        *,
        end: int = 1_767_268_800_000,
        days: float = 7,
        targeted: float = 0.6,
        capped: float = 0.1,
        budgeted: float = 0.0,
        searches: float = 0.0,
        flares: float = 0.0,
        drift: float = 0.0,
    ) -> None:
        if min(users, ads) < 1 or days <= 0 or seed < 0:
            raise UsageError("a simulation needs a user, an ad, some days and a seed of 0 or more.")
        if not (0 <= flares <= 1 and 0 <= drift < np.inf):
            raise UsageError("a simulation's flares are a share from 0 to 1, and its drift is 0 or more.")
        self.user_count, self.ad_count = users, ads
        self.start, self.end = end - int(days * DAY_MS), end
        self._seed, self._traits = seed, Traits(seed)
        self._audiences = Audiences(self._traits)
        self._targeted, self._capped, self._budgeted = targeted, capped, budgeted
        self._searches = searches
        titles = {"title": "text"} if searches else {}
        self.attributes = Attributes(ad=ATTRIBUTES.ad | titles, context=ATTRIBUTES.context)
        self._founding = max(1, int(ads * _FOUNDING_SHARE))
        self._flares, self._flaring_share = Flares(self._traits, ads, self._existing), flares
        self._drift = drift
        self._live = np.random.default_rng([seed, 1])
        self._requests = 0

    def ads(self, start: int = 0, stop: int | None = None) -> pa.Table:
        """Ads in order of creation. Those past the catalogue's size are brand new, created at `end`."""
        stop = self.ad_count if stop is None else stop
        firsts = range(start, max(stop, start + 1), _ROWS_AT_ONCE)
        return pa.concat_tables(self._ads(np.arange(at, min(at + _ROWS_AT_ONCE, stop))) for at in firsts)

    def campaigns(self) -> pa.Table:
        campaigns = np.unique(campaign_of(np.arange(self.ad_count)))
        unlimited = self._traits.uniform("budgeted", campaigns) >= self._budgeted
        daily = (5 + self._traits.pick("budget", campaigns, 50, skew=2)) * 1_000_000
        columns = {
            "campaign_id": numbered("campaign", campaigns),
            "status": pa.repeat("active", len(campaigns)),
            "daily_budget_micros": pa.array(daily, mask=unlimited),
            "lifetime_budget_micros": pa.array(daily * 20, mask=unlimited),
            "pacing": pa.repeat("asap", len(campaigns)),
            "timezone": words(_ZONES, self._traits.pick("zone", campaigns, len(_ZONES))),
        }
        return conform(pa.table(columns | _times(np.full(len(campaigns), self.start))), CAMPAIGN_SCHEMA)

    def history(self, impressions: int, batch: int = 200_000) -> Iterator[pa.Table]:
        """Impressions with their clicks and conversions, as the log holds them, in time order."""
        random = np.random.default_rng([self._seed, 0])
        span = self.end - self.start
        waiting = event_schema(self.attributes).empty_table()
        for first in range(0, impressions, batch):
            last = min(first + batch, impressions)
            start, stop = (self.start + span * count // impressions for count in (first, last))
            times = np.sort(random.integers(start, max(stop, start + 1), last - first))
            events = pa.concat_tables([waiting, self._logged(random, first, times)]).sort_by("timestamp")
            due = int(events["timestamp"].to_numpy().searchsorted(stop))
            waiting = events.slice(due)
            yield events.slice(0, due)

    def events(self, impressions: int) -> pa.Table:
        """The whole history as one table."""
        return pa.concat_tables(
            list(self.history(impressions)) or [event_schema(self.attributes).empty_table()]
        )

    def requests(self, count: int, slots: int = 10) -> list[dict[str, Any]]:
        """The next requests. Some users come far more often than others."""
        return self._requests_of(skewed(self._live.random(count), self.user_count, _USER_SKEW), slots)

    def request(self, user: int, **fields: Any) -> dict[str, Any]:
        return self._requests_of(np.array([user]), 10)[0] | fields

    def react(self, result: Result | Mapping[str, Any], delayed: bool = False) -> list[dict[str, Any]]:
        """The events that a result leads to. With `delayed`, clicks and conversions are stamped later."""
        fields = msgspec.to_builtins(result)
        shown, time = fields["ads"], fields["timestamp"]
        if not shown:
            return []
        request = fields.get("request") or {}
        context, query = request.get("attributes") or {}, request.get("query") and str(request["query"])
        placement = PLACEMENTS.index(context["placement"]) if context.get("placement") in PLACEMENTS else 0
        people = People(self._traits, np.array([_index(fields["user_id"] or "")]))
        numbers, ranks = np.array([(_index(ad["ad_id"]), ad["rank"]) for ad in shown]).T
        ads, relevance = Inventory(self._traits, numbers), self.relevance(query, numbers) if query else None
        clicking = self._clicking(ads, people, time, ranks, placement, relevance)
        rows, types, delays = _outcomes(self._live, clicking, ads.conversion_probability(people))
        return [
            {
                "event_id": f"{fields['request_id']}-{shown[row]['rank']}-{_TYPES[kind]}",
                "type": _TYPES[kind],
                "user_id": fields["user_id"],
                "ad_id": shown[row]["ad_id"],
                "decision_id": shown[row]["decision_id"],
                "position": shown[row]["rank"],
                "timestamp": time + 1 + (delay if delayed else kind),
                "attributes": context,
            }
            | ({"value": float(ads.price[row])} if _TYPES[kind] == "conversion" else {})
            for row, kind, delay in zip(rows.tolist(), types.tolist(), delays.tolist(), strict=True)
        ]

    def click_probability(
        self,
        users: ArrayLike,
        ads: ArrayLike,
        time: int | Ints,
        position: int | Ints = 1,
        placement: str = "home",
        query: str | None = None,
    ) -> Doubles:
        """The truth, for pairs of indices, or for one user and many ads."""
        people = People(self._traits, np.atleast_1d(np.asarray(users, np.int64)))
        inventory = Inventory(self._traits, np.atleast_1d(np.asarray(ads, np.int64)))
        relevance = self.relevance(query, ads) if query else None
        return self._clicking(inventory, people, time, position, PLACEMENTS.index(placement), relevance)

    def heat(self, ads: ArrayLike, time: int | Ints) -> Doubles:
        """The truth: 0 for an ad that is not flaring then, up to 1 at a flare's height."""
        return self._flares.heat(np.atleast_1d(np.asarray(ads, np.int64)), time) * bool(self._flaring_share)

    def relevance(self, query: str, ads: ArrayLike) -> Doubles:
        """The truth: 0 for an ad that is off topic, up to 1. NaN if the query names no kind of product."""
        return Searches.read(query).relevance(Titles(self._traits, np.atleast_1d(np.asarray(ads, np.int64))))

    def interests(self, user: int, time: int) -> list[str]:
        """The categories that a user cares about then, from the most fleeting to the lasting one."""
        return [CATEGORIES[index] for index in People(self._traits, np.array([user])).interests(time)[:, 0]]

    def _clicking(
        self,
        ads: Inventory,
        people: People,
        time: int | Ints,
        position: int | Ints,
        placement: int | Ints,
        relevance: Doubles | None,
    ) -> Doubles:
        trend = _FLARE_LOG_ODDS * self._flares.heat(ads.numbers, time) if self._flaring_share else 0.0
        if self._drift:
            appeal = drifting(self._traits, "brand drift", ads.brand, time)
            taste = drifting(self._traits, "taste", people.country * len(CATEGORIES) + ads.category, time)
            trend = trend + self._drift * (appeal + taste) / np.sqrt(2)
        return ads.click_probability(people, time, position, placement, relevance, trend)

    def _existing(self, times: Ints) -> Ints:
        elapsed = np.clip((times - self.start) / (self.end - self.start), 0, 1)
        return self._founding + (elapsed * (self.ad_count - self._founding)).astype(np.int64)

    def _ads(self, ads: Ints) -> pa.Table:
        traits, campaigns = self._traits, campaign_of(ads)
        later = np.clip((ads - self._founding + 1) / (self.ad_count - self._founding + 1), 0, 1)
        created = self.start + (later * (self.end - self.start)).astype(np.int64)
        per_thousand = traits.uniform("cpm", campaigns) < 0.1
        bids = np.where(per_thousand, 40e6, 0.5e6) * np.exp(0.2 * traits.logistic("bid", ads))
        unscheduled = traits.uniform("scheduled", campaigns) >= 0.1
        uncapped = traits.uniform("capped", ads) >= self._capped
        columns = {
            "status": pa.repeat("active", len(ads)),
            "bid_micros": np.round(bids, -3).astype(np.int64),
            "bid_type": pc.if_else(per_thousand, "cpm", "cpc"),
            "starts_at": pa.array(created, mask=unscheduled),
            "ends_at": pa.array(np.full(len(ads), self.end + 90 * DAY_MS), mask=unscheduled),
            "targeting": self._audiences.targeting(self._audience_of(ads)),
            "cap_impressions": pa.array(2 + traits.pick("cap", ads, 4), mask=uncapped),
            "cap_window_ms": pa.array(np.full(len(ads), DAY_MS), mask=uncapped),
        }
        if self._searches:
            columns["ad__title"] = Titles(traits, ads).texts()
        return conform(
            pa.table(Inventory(traits, ads).columns() | columns | _times(created)), ad_schema(self.attributes)
        )

    def _audience_of(self, ads: Ints) -> Ints:
        targeted = self._traits.uniform("targeted", ads) < self._targeted
        return np.where(targeted, self._traits.pick("audience", ads, POOL), EVERYONE)

    def _logged(self, random: np.random.Generator, first: int, times: Ints) -> pa.Table:
        users = skewed(random.random(len(times)), self.user_count, _USER_SKEW)
        people = People(self._traits, users)
        shown = self._shown(random, people, times)
        ads = Inventory(self._traits, shown)
        positions, placements = (
            random.integers(1, 6, len(times)),
            random.integers(0, len(PLACEMENTS), len(times)),
        )
        searched, relevance = self._logged_searches(random, shown) if self._searches else ({}, None)
        clicking = self._clicking(ads, people, times, positions, placements, relevance)
        rows, types, delays = _outcomes(random, clicking, ads.conversion_probability(people))

        context = {CONTEXT_PREFIX + name: column for name, column in people.context(placements).items()}
        shared = pa.table(
            ads.columns() | context | searched | {"user_id": numbered("user", users), "position": positions}
        )
        columns = {
            "event_id": numbered(f"event-{self._seed}", (first + rows) * len(_TYPES) + types),
            "type": words(_TYPES, types),
            "value": pa.array(ads.price[rows], mask=types != _TYPES.index("conversion")),
            "known_ad": np.ones(len(rows), bool),
        }
        columns |= zip(shared.column_names, shared.take(rows).columns, strict=True)
        return conform(pa.table(columns | _times(times[rows] + delays)), event_schema(self.attributes))

    def _logged_searches(
        self, random: np.random.Generator, shown: Ints
    ) -> tuple[dict[str, pa.Array], Doubles]:
        """The queries for which an earlier system showed these ads, by their words alone, and the truth."""
        titles, other = Titles(self._traits, shown), Titles(self._traits, random.permutation(shown)).kind
        kinds, descriptors = Searches.like(titles, random)
        strayed = random.random(len(shown)) < np.where(titles.host == NONE, _OFF_TOPIC_SHARE, 0.5)
        kinds = np.where(strayed, np.where(titles.host == NONE, other, titles.host), kinds)
        searches = Searches(np.where(random.random(len(shown)) < self._searches, kinds, NONE), descriptors)
        return {"ad__title": titles.texts(), "query": searches.texts()}, searches.relevance(titles)

    def _queries(self, count: int) -> list[str | None]:
        if not self._searches:
            return [None] * count
        in_mind = Titles(self._traits, skewed(self._live.random(count), self.ad_count, _AD_SKEW))
        kinds, descriptors = Searches.like(in_mind, self._live)
        kinds = np.where(self._live.random(count) < self._searches, kinds, NONE)
        return list(Searches(kinds, descriptors).texts().to_pylist())

    def _shown(self, random: np.random.Generator, people: People, times: Ints) -> Ints:
        """What an earlier system showed: ads that existed, redrawn until their targeting fits."""
        existing, interests = self._existing(times), people.interests(times)
        ads, rows = np.zeros(len(times), np.int64), np.arange(len(times))
        for _ in range(100):
            drawn = skewed(random.random(len(rows)), existing[rows], _AD_SKEW)
            relevant = drawn - drawn % len(CATEGORIES) + interests[random.integers(0, 3, len(rows)), rows]
            swap = (random.random(len(rows)) < _RELEVANT_SHARE) & (relevant < existing[rows])
            ads[rows] = np.where(swap, relevant, drawn)
            rows = rows[~self._audiences.admit(self._audience_of(ads[rows]), people, rows)]
            if not len(rows):
                break
        if self._flaring_share:
            self._show_flares(random, people, times, ads)
        return ads

    def _show_flares(self, random: np.random.Generator, people: People, times: Ints, ads: Ints) -> None:
        """Replace some ads with flaring ones, by their heat, and twice as readily where they interest."""
        rows, interests = (
            np.flatnonzero(random.random(len(ads)) < self._flaring_share),
            people.interests(times),
        )
        for _ in range(100):
            drawn = self._flares.draw(random, times[rows])
            interesting = (interests[:, rows] == drawn % len(CATEGORIES)).any(0)
            taken = random.random(len(rows)) < self._flares.heat(drawn, times[rows]) * (1 + interesting) / 2
            taken[taken] = self._audiences.admit(self._audience_of(drawn[taken]), people, rows[taken])
            ads[rows[taken]], rows = drawn[taken], rows[~taken]
            if not len(rows):
                break

    def _requests_of(self, users: Ints, slots: int) -> list[dict[str, Any]]:
        placements = self._live.integers(0, len(PLACEMENTS), len(users))
        contexts = pa.table(People(self._traits, users).context(placements)).to_pylist()
        asked = zip(users.tolist(), contexts, self._queries(len(users)), strict=True)
        first, self._requests = self._requests, self._requests + len(users)
        return [
            {
                "request_id": f"request-{self._seed}-{number}",
                "user_id": f"user-{user}",
                "slots": slots,
                "attributes": context,
            }
            | ({"query": query} if query else {})
            for number, (user, context, query) in enumerate(asked, first)
        ]


def _outcomes(random: np.random.Generator, clicking: Doubles, converting: Doubles) -> tuple[Ints, Ints, Ints]:
    """The events that impressions lead to: each one's impression, its type and its delay."""
    shown = np.arange(len(clicking))
    clicked = np.flatnonzero(random.random(len(shown)) < clicking)
    to_click = 500 + random.exponential(_CLICK_DELAY_MS, len(clicked))
    buys = random.random(len(clicked)) < converting[clicked]
    to_buy = to_click[buys] + 5_000 + random.exponential(_CONVERSION_DELAY_MS, buys.sum())
    types = np.repeat(np.arange(len(_TYPES)), [len(shown), len(clicked), len(to_buy)])
    delays = np.concatenate([np.zeros(len(shown)), to_click, to_buy]).astype(np.int64)
    return np.concatenate([shown, clicked, clicked[buys]]), types, delays


def _times(times: Ints) -> dict[str, Any]:
    return dict.fromkeys(("timestamp", "received_at", "logged_at"), times)


def _index(name: str) -> int:
    """The N of "user-N" or "ad-N". Any other id stands for some fixed member of the population."""
    digits = name.rpartition("-")[2]
    return int(digits) if digits.isdecimal() and len(digits) < 12 else zlib.crc32(name.encode())
