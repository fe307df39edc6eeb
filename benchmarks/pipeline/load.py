"""Open-loop requests: each is timed from when it was due, so a stall counts against all that it delays."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from confluent_kafka import Consumer, Producer, TopicPartition

from adloom.offline.simulator import Simulator, messages
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import consumer_config, producer_config

ECHO_TOPICS = ("echo-in", "echo-out")
_NEW_ADS_A_SECOND = 5
_PATIENCE_S = 120


@dataclass
class Trial:
    results: list[dict[str, Any]]
    latency_ms: list[float]
    echo_ms: list[float]

    @property
    def not_ok(self) -> int:
        return sum(result["status"] != "ok" for result in self.results)


def percentile(values: Any, rank: float) -> Any:
    """None if it is infinite."""
    found = float(np.percentile(values, rank, method="higher"))
    return round(found, 1) if np.isfinite(found) else None


class Load:
    """Sends the simulator's requests, and a few new ads a second."""

    def __init__(self, kafka: KafkaSettings, sim: Simulator) -> None:
        self._kafka, self._sim, self._ads = kafka, sim, sim.ad_count
        self._results, self._echoes = kafka.topic_name("results"), kafka.topic_name(ECHO_TOPICS[1])
        self._producer = Producer(producer_config(kafka, {"linger.ms": 0}))
        self._consumer = Consumer(consumer_config(kafka))
        topics = (self._results, self._echoes)
        self._consumer.assign(
            [TopicPartition(topic, p, 0) for topic in topics for p in range(kafka.partitions)]
        )

    def run(self, rate: float, seconds: float, echo: bool = False) -> Trial:
        """With `echo`, each request also goes to the bare echo, half a period later."""
        name, plan = self._kafka.topic_name, []
        for number, request in enumerate(self._sim.requests(round(rate * seconds))):
            message = request["request_id"].encode(), msgspec.json.encode(request)
            plan.append((number / rate, name("requests"), *message))
            if echo:
                plan.append(((number + 0.5) / rate, name(ECHO_TOPICS[0]), *message))
        replies = len(plan)
        plan += self._new_ads(seconds)

        gc.collect()
        gc.freeze()  # or a collection in this process would count as the worker's latency
        with ThreadPoolExecutor(1) as pool:
            receiving = pool.submit(self._receive, replies, seconds + _PATIENCE_S)
            due = self._send(sorted(plan))
            arrived = receiving.result()
        waits: dict[str, list[float]] = {self._results: [], self._echoes: []}
        asked = {self._results: name("requests"), self._echoes: name(ECHO_TOPICS[0])}
        for (topic, key), (moment, _) in arrived.items():
            waits[topic].append((moment - due[asked[topic], key]) * 1000)
        results = [
            msgspec.json.decode(value) for (topic, _), (_, value) in arrived.items() if topic == self._results
        ]
        return Trial(results, waits[self._results], waits[self._echoes])

    def close(self) -> None:
        self._consumer.close()

    def _new_ads(self, seconds: float) -> list[tuple[float, str, bytes, bytes]]:
        first, self._ads = self._ads, self._ads + round(seconds * _NEW_ADS_A_SECOND)
        return [
            (
                n / _NEW_ADS_A_SECOND,
                self._kafka.topic_name("ads"),
                ad["ad_id"].encode(),
                msgspec.json.encode(ad),
            )
            for n, ad in enumerate(messages(self._sim.ads(first, self._ads)))
        ]

    def _send(self, plan: list[tuple[float, str, bytes, bytes]]) -> dict[tuple[str, bytes], float]:
        started, due = time.perf_counter(), {}
        for after_s, topic, key, value in plan:
            due[topic, key] = started + after_s
            time.sleep(max(0, started + after_s - time.perf_counter()))
            self._producer.produce(topic, value, key)
            self._producer.poll(0)
        return due

    def _receive(self, count: int, timeout_s: float) -> dict[tuple[str, bytes], tuple[float, bytes]]:
        arrived, deadline = {}, time.monotonic() + timeout_s
        while len(arrived) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{count - len(arrived)} of {count} requests got no reply.")
            if (message := self._consumer.poll(0.5)) is not None and not message.error():
                arrived.setdefault((message.topic(), message.key()), (time.perf_counter(), message.value()))
        return arrived
