"""The pacer against a log of real auctions, in which a win pays the market's price."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from adloom.operators.market.ledger import Ledger
from adloom.operators.market.pacing import MULTIPLIERS
from adloom.operators.tables.sorted_runs import key_of
from adloom.schemas.attributes import Attributes
from adloom.schemas.settings.auction import AuctionSettings
from adloom.schemas.tables import CAMPAIGN_SCHEMA, conform, event_schema
from adloom.schemas.times import DAY_MS
from benchmarks.marketplace.market import START

_STEP_MS = 10_000
_UNIT = 1000  # micros for one of the log's price


def value_won(file: Path, budget_an_auction: float, click_value: float) -> dict[str, float]:
    """The auctions are spread over one day, which is the campaign's first. Its bid is a win's value."""
    log = pq.read_table(file)
    prices, rates, clicks = (log[name].to_numpy() for name in ("market_price", "pctr", "click"))
    prices, budget = prices.astype(np.int64) * _UNIT, round(budget_an_auction * len(log) * _UNIT)
    ledger, campaign = Ledger(AuctionSettings()), np.array([key_of("c")])
    terms = {
        "campaign_id": "c",
        "daily_budget_micros": budget,
        "pacing": "even",
        "timestamp": 0,
        "received_at": 0,
    }
    ledger.fold_campaigns(conform(pa.Table.from_pylist([terms]), CAMPAIGN_SCHEMA))

    won, spent = np.zeros(len(log), np.bool_), 0
    for step, rows in enumerate(np.array_split(np.arange(len(log)), DAY_MS // _STEP_MS)):
        now = START + step * _STEP_MS
        (steps,) = ledger.campaigns.pacer.paces(campaign, now).steps
        rows = rows[rates[rows] * click_value * _UNIT * MULTIPLIERS[steps] >= prices[rows]]
        rows = rows[spent + prices[rows].cumsum() <= budget]  # what is over budget counts for nothing
        won[rows], spent = True, spent + prices[rows].sum()
        if len(rows):
            ledger.fold_events(_impressions(rows, prices[rows], int(steps), now))

    order = np.argsort(-rates / np.maximum(prices, 1e-9))
    best = rates[order][prices[order].cumsum() <= budget].sum()
    return {
        "value": float(rates[won].sum() / best),
        "budget_used": int(spent) / budget,
        "clicks": int(clicks[won].sum()),
    }


def _impressions(rows: np.ndarray, micros: np.ndarray, steps: int, now: int) -> pa.Table:
    same = {"type": "impression", "decision_status": "valid", "bid_type": "cpm", "decision_campaign_id": "c"}
    same |= {"pace_steps": steps, "paced_ppm": 1000} | dict.fromkeys(
        ("timestamp", "received_at", "decision_time"), now
    )
    columns = {name: [value] * len(rows) for name, value in same.items()}
    return conform(
        pa.table(columns | {"decision_id": rows, "price_micros": micros * 1000}), event_schema(Attributes())
    )
