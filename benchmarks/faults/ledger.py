"""What the traffic should be charged and billed, one charge at a time."""

from collections import Counter, defaultdict
from datetime import date, datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

from benchmarks.faults.traffic import REPEAT_WINDOW_MS, Fields, Traffic

# What an event pays, in thousandths of its ad's price.
_RATES = {("cpc", "click"): 1000, ("cpa", "click"): 1000, ("cpm", "impression"): 1}


class _Charge(NamedTuple):
    arrived_at: int
    decided_at: int
    decision_id: str
    nanos: int


class PlainLedger:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        shown = {ad["decision_id"]: (r, ad) for r in traffic.results.values() for ad in r["ads"]}
        bid_types = {ad["ad_id"]: ad["bid_type"] for ad in traffic.ads}
        events = [event for event in traffic.counted_events() if event.get("decision_id") in shown]
        repeats = _repeats(traffic, [e for e in events if e["type"] == "click"], shown)
        voided = {event["decision_id"] for event in events if event["type"] == "void"}
        self.free = Counter[str]()
        self._charges: dict[str, list[_Charge]] = defaultdict(list)
        for event in events:  # in the order of their arrival
            rate = _RATES.get((bid_types[event["ad_id"]], event["type"]))
            if rate == 1000 and event["event_id"] in repeats:
                self.free["repeated_clicks"] += 1
            elif rate and event["decision_id"] in shown:
                result, ad = shown.pop(event["decision_id"])
                place = traffic.arrivals[event["event_id"]], result["timestamp"], ad["decision_id"]
                self.free["voided_charges"] += (is_voided := event["decision_id"] in voided)
                self._charges[ad["campaign_id"]].append(
                    _Charge(*place, rate * ad["price_micros"] * (not is_voided))
                )

    def days(self) -> tuple[Counter[tuple[str, date]], Counter[tuple[str, date]]]:
        """The micros charged and billed, by campaign and day."""
        charged, billed = Counter(), Counter()
        for campaign, charges in self._charges.items():
            carried = lifetime = 0
            for charge in sorted(charges):
                terms = self._terms(campaign, charge.arrived_at)
                key = campaign, _day(charge.decided_at, terms)
                micros, carried = divmod(carried + charge.nanos, 1000)
                used = {"daily_budget_micros": billed[key], "lifetime_budget_micros": lifetime}
                bill = min([micros, *(max(0, terms[name] - used[name]) for name in used if name in terms)])
                charged[key] += micros
                billed[key] += bill
                lifetime += bill
        return charged, billed

    def is_open(self, campaign: str, now: int) -> bool:
        terms, charges = self._terms(campaign, now), self._charges[campaign]
        today = [charge for charge in charges if _day(charge.decided_at, terms) == _day(now, terms)]
        counted = {"daily_budget_micros": today, "lifetime_budget_micros": charges}
        return terms.get("status", "active") == "active" and all(
            sum(charge.nanos for charge in counted[name]) < 1000 * terms[name]
            for name in counted
            if name in terms
        )

    def _terms(self, campaign: str, time: int) -> Fields:
        """A pause or a deletion keeps the budgets."""
        terms: Fields = {}
        for arrived_at, edit in self._traffic.campaigns:
            if edit["campaign_id"] == campaign and arrived_at <= time:
                terms = edit if edit.get("status", "active") == "active" else terms | edit
        return terms


def _repeats(traffic: Traffic, clicks: list[Fields], shown: dict[str, tuple[Fields, Fields]]) -> set[str]:
    """The ids of the clicks that follow another by their user on their ad within the window."""

    def place(click: Fields) -> tuple[int, int, str]:
        decided_at = shown[click["decision_id"]][0]["timestamp"]
        clicked_at = max(min(click["timestamp"], traffic.arrivals[click["event_id"]]), decided_at)
        return clicked_at, decided_at, click["decision_id"]

    last, repeats = {}, set()
    for click in sorted((click for click in clicks if click["user_id"]), key=place):
        pair, time = (click["user_id"], click["ad_id"]), place(click)[0]
        if time < last.get(pair, 0) + REPEAT_WINDOW_MS:
            repeats.add(click["event_id"])
        last[pair] = time
    return repeats


def _day(time: int, terms: Fields) -> date:
    return datetime.fromtimestamp(time // 1000, ZoneInfo(terms["timezone"])).date()
