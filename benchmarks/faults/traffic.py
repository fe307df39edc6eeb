"""Steady traffic with repeated and bad messages, and a record of all that was sent and answered."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import msgspec
from confluent_kafka import KafkaError, Message, Producer

from adloom.offline.erasure import forget
from adloom.offline.simulator import Simulator, messages
from adloom.schemas.codecs.log import decode_batch
from adloom.schemas.settings import Settings
from adloom.storage.clock import now_ms
from adloom.streams.kafka.config import producer_config
from adloom.streams.kafka.reader import Reader
from adloom.streams.kafka.topics import Topics

_EVENTS_A_TICK = 35
_LATE_CLICKS = 5  # are held back, so that some come after their campaign has stopped
REPEAT_WINDOW_MS, MIN_CPC_MICROS = 60_000, 20_000
_CONVERSION_BIDS = 50  # times a bid for a click

Fields = dict[str, Any]


class Traffic:
    """35 events and a request each tick, users' reactions to the results, and campaign edits."""

    def __init__(self, settings: Settings, sim: Simulator, seed: int, tick_s: float) -> None:
        self.events: dict[str, Fields] = {}
        self.repeats = 0
        self.erased: set[str] = set()
        self.bad: list[bytes] = []
        self.ads: list[Fields] = []
        self.campaigns: list[tuple[int, Fields]] = []  # each message, after its Kafka timestamp
        self.arrivals: dict[str, int] = {}  # each event's first Kafka timestamp
        self.requests: dict[str, bool] = {}  # whether each is valid
        self.results: dict[tuple[int, int], Fields] = {}  # by partition and offset
        self.answers: Counter[str] = Counter()
        self.log_offsets = dict.fromkeys(range(settings.kafka.partitions), -1)  # of the newest batches

        self._settings, self._sim, self._random = settings, sim, random.Random(seed)
        self._tick_s = tick_s
        self._topics = Topics.of(settings.kafka)
        self._catalog = messages(sim.ads())
        for ad in [ad for ad in self._catalog if ad["bid_type"] == "cpc"][::5]:
            ad |= {"bid_type": "cpa", "bid_micros": _CONVERSION_BIDS * ad["bid_micros"]}
        self._tests: set[str] = set()  # the decision ids of test requests
        self._clicks: list[Fields] = []
        self._campaigns = messages(sim.campaigns())
        self._sent: list[Fields] = []
        self._late: list[Fields] = []
        self._unseen: list[Fields] = []
        self._lock = threading.Lock()
        self._waiting: dict[str, float] = {}  # when each message still on its way was sent, oldest first
        self._longest_wait_s = 0.0
        self._undelivered: list[KafkaError] = []
        self._sending, self._watching = threading.Event(), threading.Event()
        own = {"on_delivery": self._check_delivery, "delivery.report.only.error": True, "log_level": 0}
        self._producer = Producer(producer_config(settings.kafka, own))

    def send_catalog(self) -> None:
        for ad in self._catalog:
            self._send_ad(ad)
        self.open_campaigns()

    def open_campaigns(self) -> None:
        """Makes each one active, with no budget."""
        for campaign in self._campaigns:
            self._send_campaign({"campaign_id": campaign["campaign_id"], "timezone": campaign["timezone"]})
        self._producer.flush()

    def __enter__(self) -> Self:
        self._sending.set()
        self._watching.set()
        self._threads = ThreadPoolExecutor(2)
        self._sender, self._watcher = self._threads.submit(self._send), self._threads.submit(self._watch)
        return self

    def finish_sending(self) -> None:
        self._sending.clear()
        self._sender.result()
        if self._producer.flush(120) or self._undelivered:
            raise RuntimeError(f"Kafka did not take all of the traffic: {self._undelivered[:1]}")

    def __exit__(self, *_: object) -> None:
        self._sending.clear()
        self._watching.clear()
        self._threads.shutdown()
        self._sender.result()
        self._watcher.result()

    def erase_user(self) -> None:
        """One who goes on sending events and requests. The bad messages name user-0, who stays."""
        users = {f"user-{number}" for number in range(1, self._sim.user_count)}
        self.erased.add(user := self._random.choice(sorted(users - self.erased)))
        if problems := forget(self._settings, [user]).problems:
            raise RuntimeError(f"An erasure left files: {problems}")

    def counted_events(self) -> list[Fields]:
        """All but those of test requests."""
        return [event for event in self.events.values() if event.get("decision_id") not in self._tests]

    def is_through(self, moment: float) -> bool:
        """Whether each event sent before then is in the log, and each request answered."""
        with self._lock:
            return next(iter(self._waiting.values()), time.monotonic()) > moment

    def take_longest_wait_s(self) -> float:
        with self._lock:
            longest, self._longest_wait_s = self._longest_wait_s, 0.0
        return longest

    def _send(self) -> None:
        while self._sending.is_set():
            for _ in range(_EVENTS_A_TICK):
                self._send_event(self._draw_event())
            while self._unseen:
                self._react(self._unseen.pop())
            self._send_request()
            if len(self._late) > _LATE_CLICKS:
                self._send_event(self._late.pop(0))
            if self._random.random() < 0.15:
                self._edit_campaign()
            for reach in (10, 1_000, len(self._sent)):
                self._produce(self._sent[-self._random.randint(1, min(reach, len(self._sent)))])
                self.repeats += 1
            if self._random.random() < 0.5:
                self._send_bad()
            if self._random.random() < 0.2:
                ad, bid = self._random.choice(self._catalog), self._random.randrange(400_000, 600_000)
                bid *= _CONVERSION_BIDS if ad["bid_type"] == "cpa" else 1
                self._send_ad(ad | {"bid_micros": bid, "timestamp": now_ms()})
            if self._clicks and self._random.random() < 0.05:  # of a click that may be late, or still to come
                void = {"event_id": f"void-{len(self.events)}", "type": "void", "timestamp": now_ms()}
                self._send_event(self._random.choice(self._clicks[-20:]) | void)
            self._producer.poll(0)
            time.sleep(self._tick_s)

    def _draw_event(self) -> Fields:
        draw = self._random
        event = {
            "event_id": f"live-{len(self.events)}",
            "type": draw.choice(["impression", "impression", "click", "conversion"]),
            "user_id": f"user-{draw.randrange(self._sim.user_count)}",
            "ad_id": draw.choice(self._catalog)["ad_id"],
            "value": draw.randrange(1_000),
            "timestamp": max(self._sim.end + 1, now_ms() - draw.randrange(5_000)),
        }
        event.pop(draw.choices(["user_id", "ad_id", None], [1, 1, 30])[0], None)
        return event

    def _react(self, result: Fields) -> None:
        if result["request"].get("test"):
            self._tests.update(ad["decision_id"] for ad in result["ads"])
        for event in self._sim.react(result):
            self._clicks += [event] * (event["type"] == "click")
            if event["type"] == "click" and self._random.random() < 0.5:
                self._late.append(event)
                continue
            self._send_event(event)
            if self._random.random() < 0.1:  # a second event for one decision, which is charged once
                self._send_event(event | {"event_id": event["event_id"] + "-again"})

    def _send_event(self, event: Fields) -> None:
        self.events[event["event_id"]] = event
        self._sent.append(event)
        self._await(event["event_id"])
        self._produce(event)

    def _produce(self, event: Fields) -> None:
        """One that may be charged is keyed by its decision's user, so that its repeats follow it."""
        self.arrivals.setdefault(event["event_id"], now := now_ms())
        if "decision_id" in event:
            self._producer.produce(
                self._topics.events, msgspec.json.encode(event), event["user_id"] or "", timestamp=now
            )
        else:
            self._send_anywhere(msgspec.json.encode(event))

    def _edit_campaign(self) -> None:
        """Budgets are drawn around what a campaign is charged, so that they run out and are raised."""
        draw, campaign = self._random, self._random.choice(self._campaigns)
        edit = {"campaign_id": campaign["campaign_id"]}
        status = draw.choices(["active", "paused", "deleted", "tombstone"], [9, 1, 1, 1])[0]
        if status == "tombstone":
            return self._send_campaign(edit | {"status": "deleted"}, tombstone=True)
        if status == "active":
            budgets = draw.sample(["daily_budget_micros", "lifetime_budget_micros"], draw.randint(0, 2))
            edit |= {name: draw.randrange(1 + 10_000 * len(self.requests)) for name in budgets}
            edit["timezone"] = campaign["timezone"]
        self._send_campaign(edit | {"status": status})

    def _send_campaign(self, campaign: Fields, tombstone: bool = False) -> None:
        now = max(now_ms(), self.campaigns[-1][0] + 1 if self.campaigns else 0)
        self.campaigns.append((now, campaign))
        value = None if tombstone else msgspec.json.encode(campaign)
        self._producer.produce(self._topics.campaigns, value, campaign["campaign_id"], timestamp=now)

    def _send_bad(self) -> None:
        number = len(self.bad)
        kinds = [
            b'{"type": "click", "user_id": "user-0", "cut short": %d',
            b"\xff\xfe %d",
            b'{"type": "click", "user_id": "user-0", "value": "abc-%d"}',
            b'{"type": "click", "user_id": "user-0", "timestamp": 1767268800, "n": %d}',
            b'{"type": "click", "user_id": "user-0"}{"type": "click", "user_id": "other-%d"}',
        ]
        self.bad.append(self._random.choice(kinds) % number)
        self._send_anywhere(self.bad[-1])

    def _send_anywhere(self, value: bytes) -> None:
        partition = self._random.randrange(self._settings.kafka.partitions)
        self._producer.produce(self._topics.events, value, partition=partition)

    def _send_ad(self, ad: Fields) -> None:
        self.ads.append(ad)
        self._producer.produce(self._topics.ads, msgspec.json.encode(ad), ad["ad_id"])

    def _send_request(self) -> None:
        request_id, valid = f"request-{len(self.requests)}", self._random.random() > 0.03
        user = self._random.randrange(self._sim.user_count)
        request = self._sim.request(user, request_id=request_id, slots=3 if valid else "three")
        request["test"] = self._random.random() < 0.05
        self.requests[request_id] = valid
        self._await(request_id)
        self._producer.produce(self._topics.requests, msgspec.json.encode(request), request_id)

    def _check_delivery(self, error: KafkaError | None, _: Message) -> None:
        if error:
            self._undelivered.append(error)

    def _await(self, name: str) -> None:
        with self._lock:
            self._waiting[name] = time.monotonic()

    def _arrived(self, names: list[str]) -> None:
        now = time.monotonic()
        with self._lock:
            for name in names:
                self._longest_wait_s = max(self._longest_wait_s, now - self._waiting.pop(name, now))

    def _watch(self) -> None:
        topics, kafka = (self._topics.results, self._topics.log_events), self._settings.kafka
        with Reader(kafka, {"log_level": 0}, service=True) as reader:
            reader.assign({(topic, p): 0 for topic in topics for p in range(kafka.partitions)})
            while self._watching.is_set():
                for message in reader.poll(100, 0.1).messages:
                    self._note(message)

    def _note(self, message: Message) -> None:
        if message.topic() == self._topics.log_events:
            self.log_offsets[message.partition()] = message.offset()
            return self._arrived(decode_batch(message.value())[1]["event_id"].to_pylist())
        result = self.results[message.partition(), message.offset()] = msgspec.json.decode(message.value())
        if result["request_id"] in self.requests:
            self.answers[result["request_id"]] += 1
            if self.answers[result["request_id"]] == 1:
                self._unseen.append(result)
            self._arrived([result["request_id"]])
