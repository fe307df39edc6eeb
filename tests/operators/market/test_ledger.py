import pickle
from collections import Counter
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adloom.operators.market.ledger import Ledger
from adloom.operators.tables import sorted_runs
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import Attributes
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import MAX_MICROS
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.tables import CAMPAIGN_SCHEMA, ad_schema, event_schema
from adloom.schemas.times import parse_time

T, HOUR, DAY = 1_767_268_800_000, 3_600_000, 86_400_000
ZONES = ["UTC", "Asia/Kathmandu", "America/Los_Angeles"]


class Books:
    """A ledger fed with rows as dicts."""

    def __init__(self):
        self.ledger, self.catalog = Ledger(AuctionSettings()), Catalog(Attributes())

    def events(self, *rows):
        self.ledger.fold_events(pa.Table.from_pylist(list(rows), event_schema(Attributes())))

    def campaigns(self, *rows):
        self.ledger.fold_campaigns(pa.Table.from_pylist(list(rows), CAMPAIGN_SCHEMA))

    def ads(self, *rows):
        ads = pa.Table.from_pylist(list(rows), ad_schema(Attributes()))
        self.ledger.fold_ads(ads, self.catalog.apply(ads).accepted)

    def restart(self):
        arrays, self.ledger = run_now(self.ledger.snapshot()), Ledger(AuctionSettings())
        self.ledger.restore(arrays)

    def stopped(self, now):
        return self.ledger.blocked(None, now).campaigns

    def capped(self, now, user="u"):
        return sorted(self.ledger.blocked(user, now).ads)


def at(time):
    return dict.fromkeys(("timestamp", "received_at", "logged_at"), time)


def campaign(name="c", daily=None, lifetime=None, zone="UTC", status="active", time=T):
    budgets = {"daily_budget_micros": daily, "lifetime_budget_micros": lifetime}
    return {"campaign_id": name, "status": status, "timezone": zone} | budgets | at(time)


def ad(name="a", limit=None, window=None, time=T):
    fields = {"ad_id": name, "status": "active", "bid_micros": 1, "bid_type": "cpc"}
    return fields | {"cap_impressions": limit, "cap_window_ms": window if limit else None} | at(time)


def impression(time, name="a", user="u"):
    return {"type": "impression", "user_id": user, "ad_id": name} | at(time)


def charge(decision, price, time=T, bid_type="cpc", type_="click", status="valid", name="c"):
    fields = {
        "decision_id": decision,
        "decision_status": status,
        "decision_campaign_id": name,
        "decision_time": time,
    }
    return fields | {"type": type_, "bid_type": bid_type, "price_micros": price} | at(time)


@pytest.fixture
def books():
    return Books()


def test_a_decision_is_charged_once_and_only_on_its_own_kind_of_event(books):
    books.events(
        charge("d", 70),
        charge("d", 70),
        charge("e", 5, type_="impression"),
        charge("m", 9000, bid_type="cpm"),
    )
    books.restart()
    books.ledger.evict(T + DAY - 1)
    books.events(
        charge("d", 70), *(charge(s, 1, status=s) for s in ("forged", "expired", "unsigned", "mismatched"))
    )
    assert books.ledger.charged_micros() == {"c": 70}


def test_impressions_are_summed_before_rounding(books):
    books.events(*(charge(f"d{n}", 999, bid_type="cpm", type_="impression") for n in range(10)))
    assert books.ledger.charged_micros() == {"c": 9}


def test_one_batch_of_many_campaigns_sums_past_64_bits(books):
    random, expected = np.random.default_rng(0), Counter()
    prices = random.integers(MAX_MICROS // 2, MAX_MICROS, 3000).tolist()
    names = [f"c{each}" for each in random.zipf(1.3, len(prices))]
    rows = [
        charge(f"d{n}", price, T - n % 3 * HOUR, name=name)
        for n, (name, price) in enumerate(zip(names, prices, strict=True))
    ]
    books.events(*rows)
    books.events(*(row | {"type": "void"} for row in rows[:1000]))
    for n, (name, price) in enumerate(zip(names, prices, strict=True)):
        expected[name] += price * (n >= 1000)
    assert books.ledger.charged_micros() == expected and max(expected.values()) * 1000 > 2**64


@pytest.mark.parametrize(
    ("zone", "spent", "midnight"),
    [
        ("Asia/Kathmandu", "2026-01-01T00:00:00+05:45", "2026-01-02T00:00:00+05:45"),
        ("Europe/Berlin", "2026-10-25T00:00:00+02:00", "2026-10-26T00:00:00+01:00"),
        ("America/Santiago", "2026-09-05T00:00:00-04:00", "2026-09-06T01:00:00-03:00"),
    ],
)
def test_a_daily_budget_returns_at_local_midnight(books, zone, spent, midnight):
    spent, midnight = parse_time(spent), parse_time(midnight)
    books.campaigns(campaign(daily=100, zone=zone))
    books.events(charge("yesterday", 100, spent - 1), charge("d", 99, spent))
    assert not books.stopped(spent)
    books.events(charge("e", 1, spent))
    books.ledger.evict(midnight - 1)
    assert books.stopped(spent) == {"c"}
    assert books.stopped(midnight - 1) is books.stopped(spent)
    assert not books.stopped(midnight)


def test_a_cap_slides_and_counts_what_came_before_it(books):
    books.events(impression(T), impression(T + 1), impression(T, user="other"), impression(T, user=None))
    books.ads(ad(limit=2, window=HOUR, time=T + 5))
    assert books.capped(T + HOUR - 1) == ["a"]
    assert books.capped(T + HOUR) == books.capped(T + 5, "other") == books.capped(T + 5, None) == []
    books.ads(ad(time=T + 4))
    assert books.capped(T + 6) == ["a"]
    books.ads(ad(time=T + 6))
    assert books.capped(T + 6) == []


@pytest.mark.parametrize("together", [True, False])
def test_a_long_cap_outlives_the_memory_of_uncapped_ads_however_its_edits_are_batched(books, together):
    edits = [ad(limit=1, window=7 * DAY), ad(limit=1, window=7 * DAY, time=T + 3 * DAY)]
    for batch in [edits] if together else [[edit] for edit in edits]:
        books.ads(*batch)
    books.events(impression(T), impression(T, "uncapped"))
    held = books.ledger.nbytes
    books.ledger.evict(T + 6 * DAY)
    assert books.ledger.nbytes < held
    assert books.capped(T + 6 * DAY) == ["a"]


def test_state_is_freed_once_nothing_can_need_it(books):
    books.events(impression(T), charge("d", 1))
    books.events(charge("e", 1, T + 2 * DAY))
    books.ledger.evict(T + 2 * DAY)
    assert books.ledger.nbytes == 32  # either click may still be voided
    books.events(charge("f", 1, T + 63 * DAY))
    books.ledger.evict(T + 63 * DAY)
    assert books.ledger.nbytes == 16
    assert books.ledger.charged_micros() == {"c": 3}


def test_a_failed_fold_blocks_what_it_guards(books):
    books.campaigns(campaign(daily=10**9), campaign("unlimited"))
    books.ads(ad(limit=5, window=DAY), ad("uncapped"))
    books.events(charge("d", None))
    assert books.ledger.blocked("u", T) == ({"c"}, [])
    books.ledger.fold_events(pa.table({"type": ["impression"]}))
    assert books.ledger.blocked("u", T) == ({"c"}, ["a"])
    with pytest.raises(AdloomError, match="restart"):
        run_now(books.ledger.snapshot())


NAMES, BUDGETS = st.sampled_from("ab"), st.none() | st.integers(0, 30)
STEP = st.one_of(
    st.tuples(st.just("wait"), st.sampled_from([1, HOUR, 7 * HOUR, DAY])),
    st.tuples(
        st.just("campaign"),
        NAMES,
        BUDGETS,
        BUDGETS,
        st.sampled_from(ZONES),
        st.sampled_from(["active"] * 3 + ["paused"]),
        st.integers(0, 3),
    ),
    st.tuples(st.just("ad"), NAMES, st.none() | st.integers(1, 3), st.sampled_from([HOUR, DAY, 3 * DAY])),
    st.tuples(
        st.just("impressions"), st.lists(st.tuples(NAMES, st.sampled_from([0, HOUR, 2 * DAY])), max_size=4)
    ),
    st.tuples(st.just("charges"), st.lists(st.tuples(NAMES, st.integers(0, 9), st.booleans()), max_size=4)),
    st.sampled_from([("repeat",), ("restart",), ("evict",)]),
)


@settings(max_examples=100)
@given(st.lists(STEP, min_size=15, max_size=40))
def test_equals_brute_force_through_evictions_and_restarts(steps):
    books, never_evicted = Books(), Books()
    now, terms, caps, seen, charges = T, {}, {}, [], {}
    for kind, *values in steps:
        method, rows = "events", []
        match kind:
            case "wait":
                now += values[0]
            case "campaign":
                method, rows = "campaigns", [campaign(*values[:-1], time=T + values[-1])]
                terms[values[0]] = max(
                    [*rows, terms.get(values[0], rows[0])], key=lambda row: row["timestamp"]
                )
            case "ad":
                method, rows = "ads", [ad(*values, time=now)]
                caps[values[0]] = values[1:]
            case "impressions":
                rows = [impression(now, name) | {"timestamp": now - late} for name, late in values[0]]
                seen += rows
            case "charges":
                for name, price, cpm in values[0]:
                    terms_ = (price * 333, now, "cpm", "impression") if cpm else (price, now)
                    rows.append(charge(f"d{len(charges)}", *terms_, name=name))
                    charges[rows[-1]["decision_id"]] = rows[-1]
            case "repeat":
                rows = [row | at(now) for row in charges.values() if now < row["decision_time"] + DAY]
            case "restart":
                books.restart()
            case "evict":
                books.ledger.evict(now)
        getattr(books, method)(*rows)
        getattr(never_evicted, method)(*rows)

        assert books.stopped(now) == {
            name for name in terms if is_stopped(terms[name], charges.values(), now)
        }
        assert books.capped(now) == never_evicted.capped(now)
        for name, (limit, window) in caps.items():
            reached = (
                bool(limit)
                and sum(r["ad_id"] == name and r["timestamp"] > now - window for r in seen) >= limit
            )
            # A window longer than the memory may have come too late for some impressions.
            assert reached == (name in books.capped(now)) or (reached and window > DAY)


@pytest.mark.parametrize("users", [1, 40, 3000])
def test_caps_equal_a_plain_count_however_many_impressions_a_user_has(books, users, monkeypatch):
    monkeypatch.setattr(sorted_runs, "_LARGEST_RUN", 2048)
    draw, names = np.random.default_rng(users), [f"a{number}" for number in range(30)]
    rows = [
        impression(T + int(draw.integers(1000)), names[draw.integers(30)], f"u{draw.integers(users)}")
        for _ in range(6000)
    ]
    limit = max(1, 100 // users)
    books.ads(*(ad(name, limit, 500) for name in names))
    for start in range(0, len(rows), 500):
        books.events(*rows[start : start + 500])
    counts = Counter((row["user_id"], row["ad_id"]) for row in rows if row["timestamp"] > T + 500)
    expected = [sorted(name for name in names if counts[f"u{user}", name] >= limit) for user in range(40)]
    assert any(expected) and expected[0] != sorted(names)
    assert [books.capped(T + 1000, f"u{user}") for user in range(40)] == expected

    # Earlier releases sorted a run by user alone.
    arrays = run_now(books.ledger.snapshot())
    for name in [name for name in arrays if name.startswith("impressions/")]:
        arrays[name] = arrays[name][:, np.lexsort((draw.random(arrays[name].shape[1]), arrays[name][0]))]
    books.ledger.restore(arrays)
    assert [books.capped(T + 1000, f"u{user}") for user in range(40)] == expected


def test_a_user_with_endless_impressions_of_an_ad_costs_one_span_a_run():
    runs, times = sorted_runs.SortedRuns(3, ordered=3), np.random.default_rng(0).permutation(200_000)
    for part in np.split(times, 20):
        runs.add(np.stack([np.full(len(part), 7), np.full(len(part), 9), part]))
    spans = runs.spans(7)
    assert (len(spans), spans[:, 1].sum()) == (len(runs.snapshot()), 200_000)


def is_stopped(terms, charges, now):
    def day(time):
        return datetime.fromtimestamp(time // 1000, ZoneInfo(terms["timezone"])).date()

    nanos = Counter()
    for row in charges:
        if row["decision_campaign_id"] == terms["campaign_id"]:
            nanos[day(row["decision_time"])] += row["price_micros"] * (
                1000 if row["bid_type"] == "cpc" else 1
            )
    budgets = [
        (terms["daily_budget_micros"], nanos[day(now)]),
        (terms["lifetime_budget_micros"], nanos.total()),
    ]
    return terms["status"] != "active" or any(
        budget is not None and spent >= budget * 1000 for budget, spent in budgets
    )


def test_sorted_runs_equal_a_list_past_the_size_at_which_merging_stops(monkeypatch):
    monkeypatch.setattr(sorted_runs, "_LARGEST_RUN", 32)
    random, runs, rows = np.random.default_rng(0), sorted_runs.SortedRuns(2), []
    for step in range(200):
        keys = random.integers(-20, 20, random.integers(0, 12))
        runs.add(np.stack([keys, np.full(len(keys), step)]))
        rows += [(key, step) for key in keys.tolist()]
        runs.sweep(lambda run, step=step: run[1] > step - 50)
        if step % 30 == 0:
            runs.restore(runs.snapshot())
    for _ in range(50):
        runs.sweep(lambda run: run[1] >= 190)
    expected = [
        sorted(step for other, step in rows if other == key and step >= 190) for key in range(-21, 21)
    ]
    assert [sorted(runs.find(key)[1]) for key in range(-21, 21)] == expected
    times = np.array([max(steps, default=0) for steps in expected])
    assert runs.holds(np.arange(-21, 21), times).tolist() == [bool(steps) for steps in expected]


def test_a_sweep_keeps_pace_with_what_is_added(monkeypatch):
    monkeypatch.setattr(sorted_runs, "_LARGEST_RUN", 64)
    runs, step = sorted_runs.SortedRuns(2), 0
    runs.sweep(lambda run: run[1] > step - 100)
    for step in range(1000):
        runs.add(np.stack([np.arange(5), np.full(5, step)]))
    assert 500 <= runs.rows().shape[1] < 800


def test_asking_what_is_blocked_changes_nothing(books):
    books.campaigns(campaign(daily=1), campaign("paused", status="paused"))
    books.ads(ad(limit=1, window=HOUR))
    books.events(charge("d", 1), impression(T))
    before = pickle.dumps(books.ledger)
    assert books.ledger.blocked("u", T + DAY) == ({"paused"}, [])
    assert books.ledger.blocked("u", T) == ({"c", "paused"}, ["a"])
    assert pickle.dumps(books.ledger) == before
