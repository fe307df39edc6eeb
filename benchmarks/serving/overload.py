"""Five times the requests that a worker can answer, each with a deadline."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from confluent_kafka import Consumer, Producer, TopicPartition

from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import consumer_config, producer_config
from benchmarks.deployment import Deployment
from benchmarks.serving.callers import Reply, closed_loop, open_loop
from benchmarks.serving.workers import CALLERS, request_bodies

TIMES_CAPACITY = 5
TIMEOUT_MS = 200
_PATIENCE_S = 120


class _Named(msgspec.Struct):
    request_id: str
    status: str = ""


def measure_overload(deployment: Deployment, seconds: float) -> tuple[dict, dict]:
    """By each way in: the requests a second answered on time, as a share of the most that it can answer."""
    (worker,), kafka = deployment.of("worker"), deployment.settings.kafka

    def http_capacity() -> float:
        return len(closed_loop(worker.url, iter(request_bodies(20_000)), CALLERS, seconds)) / seconds

    def topic_capacity() -> float:
        backlog = _over_topics(kafka, request_bodies(round(500 * seconds)), float("inf"))
        return len(backlog) / max(reply.wait_ms for reply in backlog) * 1000

    figures: dict[str, Any] = {}
    ratios = {}
    for name, measure_capacity, send in (
        ("goodput", topic_capacity, lambda *load: _over_topics(kafka, *load)),
        ("goodput_http", http_capacity, lambda *load: open_loop(worker.url, *load)),
    ):
        capacity, counted = measure_capacity(), worker.metric("adloom_refusals_total")
        rate = TIMES_CAPACITY * capacity
        replies = send(request_bodies(round(rate * seconds), timeout_ms=TIMEOUT_MS), rate)
        on_time = sum(reply.is_ok and reply.wait_ms <= TIMEOUT_MS for reply in replies)
        refused = sum(not reply.is_ok for reply in replies)
        if worker.metric("adloom_refusals_total") - counted != refused:
            raise AssertionError(f"The metrics do not count the {refused} refusals.")
        figures[name] = {
            "capacity_per_s": round(capacity),
            "on_time_per_s": round(on_time / seconds),
            "late_per_s": round((len(replies) - refused - on_time) / seconds),
            "refused_per_s": round(refused / seconds),
        }
        ratios[name] = on_time / seconds / capacity
    return figures, ratios


def _over_topics(kafka: KafkaSettings, bodies: list[bytes], rate: float) -> list[Reply]:
    """As `open_loop`, from the requests topic to the results topic."""
    producer, consumer = Producer(producer_config(kafka)), Consumer(consumer_config(kafka))
    partitions = [TopicPartition(kafka.topic_name("results"), p) for p in range(kafka.partitions)]
    consumer.assign(
        [TopicPartition(p.topic, p.partition, consumer.get_watermark_offsets(p)[1]) for p in partitions]
    )
    decode = msgspec.json.Decoder(_Named).decode
    keys = [decode(body).request_id for body in bodies]
    numbers = {key: number for number, key in enumerate(keys)}
    producer.list_topics(topic := kafka.topic_name("requests"))
    began = time.perf_counter() + 0.5

    def receive() -> list[Reply]:
        replies: list[Reply] = []
        while len(replies) < len(bodies):
            messages, now = consumer.consume(1000, 0.005), time.perf_counter()
            if now > began + len(bodies) / rate + _PATIENCE_S:
                raise TimeoutError(f"{len(bodies) - len(replies)} requests got no result.")
            for result in (decode(message.value()) for message in messages):
                replies.append(
                    Reply(result.status == "ok", (now - began - numbers[result.request_id] / rate) * 1000)
                )
        return replies

    with ThreadPoolExecutor(1) as pool:
        receiving = pool.submit(receive)
        for number, (key, body) in enumerate(zip(keys, bodies, strict=True)):
            if (early := began + number / rate - time.perf_counter()) > 0:
                time.sleep(max(early, 0.001))
            producer.produce(topic, body, key)
        producer.flush()
        replies = receiving.result()
    consumer.close()
    return replies
