from collections import Counter, defaultdict
from datetime import date, datetime
from zoneinfo import ZoneInfo

import duckdb
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from adloom.offline.analysis.spend import create_spend_view
from adloom.operators.market.ledger import Ledger
from adloom.schemas.attributes import Attributes
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.tables import CAMPAIGN_SCHEMA, event_schema

T, HOUR = 1_767_268_800_000, 3_600_000
PLACE = [("partition", pa.int32()), ("offset", pa.int64()), ("row", pa.int32())]
EVENTS, CAMPAIGNS = (pa.schema([*schema, *PLACE]) for schema in (event_schema(Attributes()), CAMPAIGN_SCHEMA))


def spend(events, campaigns):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("events", pa.Table.from_pylist(events, EVENTS))
        connection.register("campaign_log", pa.Table.from_pylist(campaigns, CAMPAIGNS))
        create_spend_view(connection)
        return connection.sql("FROM spend ORDER BY ALL").fetchall()


def terms(offset, name="c", daily=None, lifetime=None, zone="UTC", time=T, row=0):
    budgets = {"daily_budget_micros": daily, "lifetime_budget_micros": lifetime}
    return {"campaign_id": name, "timezone": zone, "timestamp": time, "offset": offset, "row": row} | budgets


def event(
    offset, decision, price, catalog=1, name="c", time=T, bid_type="cpc", type_="click", status="valid"
):
    return {
        "type": type_,
        "decision_id": decision,
        "decision_status": status,
        "decision_campaign_id": name,
        "decision_time": time,
        "bid_type": bid_type,
        "price_micros": price,
        "catalog_offset": catalog,
        "received_at": T,
        "logged_at": T + offset // 3,
        "partition": offset % 3,
        "offset": offset,
        "row": 0,
    }


def test_raising_a_budget_does_not_bill_what_was_over_delivered_before():
    events = [event(0, "a", 80), event(1, "b", 80), event(2, "b", 80), event(3, "c", 30, catalog=2)]
    campaigns = [terms(0, daily=100), terms(1, daily=1000)]
    assert spend(events, campaigns) == [("c", date(2026, 1, 1), 3, 0, 190, 130)]


def test_no_charges_no_rows():
    assert spend([event(0, "a", 80, status="expired")], []) == []


BUDGET = st.none() | st.integers(0, 40)
TERMS = st.tuples(
    st.sampled_from("cd"), BUDGET, BUDGET, st.sampled_from(["UTC", "Asia/Kolkata"]), st.integers(T, T + 2)
)
DECISION = st.tuples(
    st.sampled_from(["c", "c", "d", None]), st.integers(0, 9), st.integers(0, 40), st.booleans()
)
ECHO = st.tuples(
    st.integers(0, 19),
    st.integers(0, 3),
    st.sampled_from(["click", "impression"]),
    st.sampled_from(["valid"] * 4 + ["expired"]),
)


@given(
    st.lists(TERMS, max_size=6),
    st.lists(DECISION, min_size=20, max_size=20),
    st.lists(ECHO, min_size=20, max_size=60),
)
def test_equals_billing_row_by_row_and_the_ledger(edits, decisions, echoes):
    campaigns = [terms(n // 2, *edit, row=n % 2) for n, edit in enumerate(edits)]
    events = []
    for offset, (number, catalog, type_, status) in enumerate(echoes):
        name, price, hours, cpm = decisions[number]
        price, bid_type = (price * 777, "cpm") if cpm else (price, "cpc")
        events.append(
            event(offset, f"d{number}", price, catalog, name, T + hours * HOUR, bid_type, type_, status)
        )

    rows = spend(events[::-1], campaigns)
    assert {row[:2]: list(row[2:]) for row in rows} == reference(events, campaigns)

    ledger, charged = Ledger(AuctionSettings()), Counter()
    ledger.fold_events(pa.Table.from_pylist(events, EVENTS))
    for name, *_, micros, _ in rows:
        charged[name or ""] += micros
    assert ledger.charged_micros() == dict(charged)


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
        known = [c for c in campaigns if c["campaign_id"] == name and c["offset"] < row["catalog_offset"]]
        held = max(reversed(known), key=lambda c: c["timestamp"], default=terms(0))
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
