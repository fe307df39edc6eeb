"""Over-delivery: simulated users spend small budgets through Kafka, one intake and two workers."""

import heapq
import itertools
import statistics
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from adloom.offline.analysis.sql import connect
from adloom.offline.simulator import Simulator, make_project, messages
from adloom.schemas.settings import Settings
from adloom.storage.clock import now_ms
from adloom.streams.client import Client
from adloom.streams.local.broker import temporary_broker
from adloom.streams.local.pipeline import Pipeline
from benchmarks import harness

REQUESTS_PER_SECOND, SLOTS = 50, 5
BUDGET_MICROS = 20_000_000
_PATIENCE_S = 120

# From the arrival in Kafka of the charge that spent a budget, to the last result that showed the campaign.
_SERVED_AFTER = f"""
WITH charges AS (
    SELECT decision_campaign_id AS campaign_id, received_at,
        sum(price_micros * if(bid_type = 'cpc', 1, 0.001))
            OVER (PARTITION BY decision_campaign_id ORDER BY received_at) AS total
    FROM events WHERE decision_status = 'valid' AND type = if(bid_type = 'cpc', 'click', 'impression')
),
spent AS (
    SELECT campaign_id, min(received_at) AS spent_at FROM charges WHERE total >= {BUDGET_MICROS} GROUP BY 1
)
SELECT spent.campaign_id, greatest(max(decision_time) - spent_at, 0) FROM events
JOIN spent ON decision_campaign_id = spent.campaign_id GROUP BY spent.campaign_id, spent_at
"""


class _Campaign(NamedTuple):
    id: str
    charged: int
    billed: int
    served_after_spent_ms: int


def measure_over_delivery(brokers: str | None, seconds: int) -> dict[str, dict[str, Any]]:
    """Half of the campaigns are clicked at once, which shows the pipeline's own lag. The others' clicks come
    after the users' delay, which no system can see.
    """
    with ExitStack() as stack:
        brokers = brokers or stack.enter_context(temporary_broker(fallback=False)).address
        spend = _run(brokers, seconds)
    return {
        name: _summary([campaign for campaign in spend if _is_delayed(campaign.id) == delayed])
        for name, delayed in (("instant_clicks", False), ("delayed_clicks", True))
    }


def _is_delayed(campaign_id: str) -> bool:
    return int(campaign_id[-1]) % 2 == 1


def _run(brokers: str, seconds: int) -> list[_Campaign]:
    harness.note(f"{seconds} s of traffic, then the clicks that are still to come")
    sim = Simulator(users=20_000, end=now_ms() - 1000)
    kafka = {"kafka.brokers": brokers, "kafka.prefix": f"adloom-bench-{uuid.uuid4().hex[:8]}."}
    with tempfile.TemporaryDirectory(prefix="adloom-decisions-") as folder:
        settings = make_project(folder, sim, 0, kafka)
        with (
            Pipeline(settings, "intake"),
            Pipeline(settings, "worker") as first,
            Pipeline(settings, "worker") as second,
            Client(settings) as client,
        ):
            budget = {"lifetime_budget_micros": BUDGET_MICROS}
            client.send_campaigns(campaign | budget for campaign in messages(sim.campaigns()))
            client.send_ads(messages(sim.ads()))
            _wait(lambda: all(worker.state()["ads"] == sim.ad_count for worker in (first, second)))
            sent = _drive(settings, client, sim, seconds)
            _wait(lambda: _query(settings, "SELECT count(*) FROM events") == [(sent,)])
            spend = _query(
                settings, "SELECT campaign_id, sum(charged_micros), sum(billed_micros) FROM spend GROUP BY 1"
            )
            charged = {campaign: micros for campaign, micros, _ in spend}
            _wait(lambda: first.state()["spend"] == second.state()["spend"] == charged)
        served_after = dict(_query(settings, _SERVED_AFTER))
    return [_Campaign(name, micros, billed, served_after.get(name, 0)) for name, micros, billed in spend]


def _summary(campaigns: list[_Campaign]) -> dict[str, Any]:
    over = [each.charged - each.billed for each in campaigns if each.billed == BUDGET_MICROS]
    return {
        "campaigns_spent": len(over),
        "campaigns_billed_over_budget": sum(each.billed > BUDGET_MICROS for each in campaigns),
        "billed_micros": sum(each.billed for each in campaigns),
        "unbilled_micros": sum(over),
        "median_over_budget": statistics.median(over or [0]) / BUDGET_MICROS,
        "worst_over_budget": max(over, default=0) / BUDGET_MICROS,
        "worst_served_after_spent_ms": max(each.served_after_spent_ms for each in campaigns),
    }


def _drive(settings: Settings, client: Client, sim: Simulator, seconds: int) -> int:
    """Open-loop requests. Each reaction is sent when it is due. Returns the number of events sent."""
    requests = sim.requests(seconds * REQUESTS_PER_SECOND, SLOTS)
    due: list[tuple[int, int, dict[str, Any]]] = []
    lock, order = threading.Lock(), itertools.count()

    def react(listener: Client) -> None:
        for result in itertools.islice(listener.results(timeout=_PATIENCE_S), len(requests)):
            instant = {ad["ad_id"] for ad in result["ads"] if not _is_delayed(ad["campaign_id"])}
            for event in sim.react(result, delayed=True):
                if event["ad_id"] in instant:
                    event["timestamp"] = result["timestamp"]
                if event["type"] != "conversion":
                    with lock:
                        heapq.heappush(due, (event["timestamp"], next(order), event))

    with Client(settings) as listener:
        users = threading.Thread(target=react, args=(listener,), daemon=True)
        users.start()
        start, asked = time.monotonic(), 0
        while users.is_alive() or due:
            upto = int((time.monotonic() - start) * REQUESTS_PER_SECOND)
            asked += client.send_requests(requests[asked:upto])
            events = []
            with lock:
                while due and due[0][0] <= now_ms():
                    events.append(heapq.heappop(due)[2])
            client.send_events(events)
            time.sleep(0.005)
    return next(order)


def _query(settings: Settings, sql: str) -> list[tuple[Any, ...]]:
    with connect(settings) as connection:
        return connection.sql(sql).fetchall()


def _wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the pipeline did not settle within {_PATIENCE_S} s")
        time.sleep(1)
