from collections import Counter, defaultdict
from datetime import date, datetime
from random import Random
from zoneinfo import ZoneInfo

import duckdb
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adloom.offline.analysis.spend import create_spend_views
from adloom.operators.market.ledger import Ledger
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import Attributes
from adloom.schemas.messages import MAX_MICROS
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.tables import CAMPAIGN_SCHEMA, event_schema

T, HOUR = 1_767_268_800_000, 3_600_000
PLACE = [("partition", pa.int32()), ("offset", pa.int64()), ("row", pa.int32())]
EVENTS, CAMPAIGNS = (pa.schema([*schema, *PLACE]) for schema in (event_schema(Attributes()), CAMPAIGN_SCHEMA))


def spend(events, campaigns):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("events", pa.Table.from_pylist(events, EVENTS))
        connection.register("campaign_log", pa.Table.from_pylist(campaigns, CAMPAIGNS))
        connection.execute("CREATE SCHEMA stored")
        create_spend_views(connection)
        return connection.sql("FROM spend ORDER BY ALL").fetchall()


def terms(arrival, name="c", daily=None, lifetime=None, zone="UTC", time=T, status="active"):
    budgets = {"daily_budget_micros": daily, "lifetime_budget_micros": lifetime}
    times = {"timestamp": time, "received_at": T + arrival}
    return {"campaign_id": name, "status": status, "timezone": zone} | budgets | times


def event(arrival, decision, price, name="c", time=T, bid_type="cpc", type_="click", status="valid"):
    return {
        "type": type_,
        "decision_id": decision,
        "decision_status": status,
        "decision_campaign_id": name,
        "decision_time": time,
        "bid_type": bid_type,
        "price_micros": price,
        "received_at": T + arrival,
    }


def logged(rows, random):
    """As intake may log them after an outage: in any order and batches, long after their arrival."""
    rows = random.sample(rows, len(rows))
    return [
        row
        | {"partition": n % 3, "offset": n // 2, "row": n % 2, "logged_at": T + HOUR + n, "catalog_offset": 9}
        for n, row in enumerate(rows)
    ]


TEN_CLICKS = [event(10 + n, f"d{n}", 1_000_000) for n in range(10)]


@pytest.mark.parametrize(
    ("before", "edit", "billed"),
    [
        (3, terms(13, status="deleted"), 3),
        (3, terms(13, status="paused"), 3),
        (3, terms(13, status="paused", daily=5_000_000), 5),
        (3, terms(13, status="paused", lifetime=50_000_000), 3),
        (3, terms(13), 10),
        (100, terms(5_000, daily=0), 10),
        (3, terms(5_000, daily=100_000_000), 3),
        (3, terms(18, daily=100_000_000), 5),
    ],
)
def test_a_click_is_billed_against_the_budget_that_kafka_had_when_it_came(before, edit, billed):
    random, campaigns = Random(0), [terms(0, daily=before * 1_000_000), edit]
    rows = spend(logged(TEN_CLICKS, random), logged(campaigns, random))
    assert rows == [("c", date(2026, 1, 1), 10, 0, 10_000_000, billed * 1_000_000)]


def test_a_sum_past_64_bits():
    events = [event(0, f"d{n}", MAX_MICROS) for n in range(9_400)]
    assert spend(events, [])[0][2:] == (9_400, 0, 9_400 * MAX_MICROS, 9_400 * MAX_MICROS)


def test_no_charges_no_rows():
    assert spend([event(0, "a", 80, status="expired")], []) == []


BUDGET = st.none() | st.integers(0, 40)
TERMS = st.tuples(
    st.sampled_from("cd"),
    BUDGET,
    BUDGET,
    st.sampled_from(["UTC", "Asia/Kolkata"]),
    st.integers(T, T + 2),
    st.sampled_from(["active", "active", "paused", "deleted"]),
)
DECISION = st.tuples(
    st.sampled_from(["c", "c", "d", None]), st.integers(0, 9), st.integers(0, 40), st.booleans()
)
ECHO = st.tuples(
    st.integers(0, 19),
    st.sampled_from(["click", "impression"]),
    st.sampled_from(["valid"] * 4 + ["expired"]),
)


@given(
    st.lists(TERMS, max_size=6),
    st.lists(DECISION, min_size=20, max_size=20),
    st.lists(ECHO, min_size=20, max_size=60),
    st.randoms(),
)
def test_equals_billing_in_order_of_arrival_and_the_ledger_however_it_was_logged(
    edits, decisions, echoes, random
):
    campaigns = [terms(7 * n, *edit) for n, edit in enumerate(edits)]
    events = []
    for arrival, (number, type_, status) in enumerate(echoes):
        name, price, hours, cpm = decisions[number]
        price, bid_type = (price * 777, "cpm") if cpm else (price, "cpc")
        events.append(event(arrival, f"d{number}", price, name, T + hours * HOUR, bid_type, type_, status))

    rows = spend(logged(events, random), logged(campaigns, random))
    assert {row[:2]: list(row[2:]) for row in rows} == reference(events, campaigns)

    ledger, charged = Ledger(AuctionSettings()), Counter()
    ledger.fold_campaigns(pa.Table.from_pylist(campaigns, CAMPAIGNS))
    for batch in pa.Table.from_pylist(logged(events, random), EVENTS).to_batches(random.randint(1, 30)):
        ledger.fold_events(pa.table(batch))
    for name, *_, micros, _ in rows:
        charged[name or ""] += micros
    assert ledger.charged_micros() == dict(charged)


SALE = st.tuples(
    st.sampled_from(["u", "u", "v", None]), st.sampled_from("ab"), st.sampled_from([0, 5, 5, 12])
)
CLICK = st.tuples(st.integers(0, 11), st.sampled_from(["click"] * 4 + ["void"]), st.integers(-3, 40))


@given(st.lists(SALE, min_size=12, max_size=12), st.lists(CLICK, min_size=5, max_size=30), st.randoms())
def test_repeats_and_voids_are_the_same_in_the_view_and_the_ledger_in_any_order(sales, echoes, random):
    events = []
    for number, type_, time in echoes:
        (user, ad, window), name = sales[number], f"2.keys.{number * 7 % 12:08}"
        own = {
            "decision_user_id": user,
            "decision_ad_id": ad,
            "repeat_window_ms": window,
            "timestamp": T + time,
        }
        events.append(event(30, name, 1 << number, ad, T + number % 2, type_=type_) | own)

    def place(click):
        return (
            max(min(click["timestamp"], T + 30), click["decision_time"]),
            click["decision_time"],
            click["decision_id"],
        )

    def is_repeat(click):
        return click["repeat_window_ms"] and any(
            click["decision_user_id"] is not None
            and all(other[name] == click[name] for name in ("decision_user_id", "decision_ad_id"))
            and place(other) < place(click)
            and place(click)[0] < place(other)[0] + other["repeat_window_ms"]
            for other in clicks
        )

    clicks, voided = (
        [e for e in events if e["type"] == "click"],
        {e["decision_id"] for e in events if e["type"] == "void"},
    )
    expected = Counter()
    for click in {
        c["decision_id"]: c for c in clicks if not is_repeat(c) and c["decision_id"] not in voided
    }.values():
        expected[click["decision_campaign_id"]] += click["price_micros"]

    assert Counter({row[0]: row[4] for row in spend(logged(events, random), [])}) == expected
    ledger = Ledger(AuctionSettings())
    for batch in pa.Table.from_pylist(logged(events, random), EVENTS).to_batches(random.randint(1, 9)):
        ledger.fold_events(pa.table(batch))
        arrays, ledger = run_now(ledger.snapshot()), Ledger(AuctionSettings())
        ledger.restore(arrays)
    assert Counter(ledger.charged_micros()) == expected


def reference(events, campaigns):
    days, nanos, billed, paid = defaultdict(lambda: [0, 0, 0, 0]), Counter(), Counter(), set()
    for row in events:
        name, per_click = row["decision_campaign_id"], row["bid_type"] == "cpc"
        if (
            row["decision_status"] != "valid"
            or per_click != (row["type"] == "click")
            or row["decision_id"] in paid
        ):
            continue
        paid.add(row["decision_id"])
        known = [c for c in campaigns if c["campaign_id"] == name and c["received_at"] <= row["received_at"]]
        held = terms(0)
        for each in sorted(known, key=lambda c: c["timestamp"]):
            named = {key: value for key, value in each.items() if value not in (None, "UTC")}
            held |= each if each["status"] == "active" else named
        day = days[
            name, datetime.fromtimestamp(row["decision_time"] / 1000, ZoneInfo(held["timezone"])).date()
        ]
        before = nanos[name] // 1000
        nanos[name] += row["price_micros"] * (1000 if per_click else 1)
        day[0 if per_click else 1] += 1
        for _ in range(nanos[name] // 1000 - before):
            day[2] += 1
            budgets = [(held["daily_budget_micros"], day[3]), (held["lifetime_budget_micros"], billed[name])]
            if all(budget is None or used < budget for budget, used in budgets):
                day[3] += 1
                billed[name] += 1
    return days
