"""JSON events through intake on Apache Kafka, beside a bare read of the same topic.

The bare read only parses batches with pyarrow.json: it checks nothing and writes nothing.
"""

import io
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import msgspec
import pyarrow.json
from confluent_kafka import OFFSET_BEGINNING, Message
from confluent_kafka.admin import AdminClient
from prometheus_client import REGISTRY

from adloom.schemas.settings import Settings
from adloom.streams.broker import temporary_broker
from adloom.streams.intake import run_intake
from adloom.streams.intake.run import rare_collections
from adloom.streams.intake.share import as_list, open_reader
from adloom.streams.kafka import Sender, client_config
from adloom.streams.topics import Topics, ensure_topics
from benchmarks.harness import note, parser, report

ADS, USERS, WARM_UP = 10_000, 100_000, 100_000
ATTRIBUTES = {
    "ad": {"category": "string", "tags": "string[]"},
    "context": {"country": "string", "device": "string", "age": "int"},
}


def send_ads(settings: Settings) -> None:
    sender, topic = Sender(settings.kafka), Topics.of(settings.kafka).ads
    for ad in range(ADS):
        attributes = {"category": f"category-{ad % 50}", "tags": [f"tag-{ad % 7}", f"tag-{ad % 31}"]}
        message = {"ad_id": f"ad-{ad}", "campaign_id": f"campaign-{ad % 500}", "attributes": attributes}
        sender.send(topic, msgspec.json.encode(message))
    sender.flush()


def send_events(settings: Settings, count: int) -> float:
    """Returns their mean size in bytes."""
    sender, topic = Sender(settings.kafka), Topics.of(settings.kafka).events
    draw, now, size = random.Random(0), int(time.time() * 1000), 0
    for number in range(count):
        message = {
            "event_id": f"{draw.getrandbits(128):032x}",
            "type": "click" if draw.random() < 0.05 else "impression",
            "user_id": f"user-{draw.randrange(USERS)}",
            "ad_id": f"ad-{draw.randrange(ADS)}",
            "timestamp": now - count + number,
            "position": draw.randrange(10),
            "attributes": {
                "country": draw.choice(["DE", "FR", "US"]),
                "device": "phone",
                "age": 18 + number % 60,
            },
        }
        sender.send(topic, data := msgspec.json.encode(message))
        size += len(data)
    sender.flush()
    return size / count


def rates(count: int, advance: Callable[[], float]) -> tuple[float, float]:
    """Events per CPU second and per second after the warm-up. `advance` gives how many are done."""
    while (first := advance()) < WARM_UP:
        pass
    cpu, wall = time.process_time(), time.perf_counter()
    while advance() < count:
        pass
    return (count - first) / (time.process_time() - cpu), (count - first) / (time.perf_counter() - wall)


def bare_read(settings: Settings, count: int) -> tuple[float, float]:
    topic, done = Topics.of(settings.kafka).events, 0
    options = pyarrow.json.ReadOptions(use_threads=False)
    with closing(open_reader(settings.kafka)) as reader, rare_collections(20_000):
        reader.assign(as_list({(topic, p): OFFSET_BEGINNING for p in range(settings.kafka.partitions)}))

        def advance() -> int:
            nonlocal done
            if data := b"\n".join(
                filter(None, map(Message.value, (m for m in reader.consume(20_000, 0.05) if not m.error())))
            ):
                done += len(pyarrow.json.read_json(io.BytesIO(data), options))
            return done

        return rates(count, advance)


def through_intake(settings: Settings, count: int) -> tuple[float, float]:
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_intake, settings, stop)

        def advance() -> float:
            time.sleep(0.05)
            if running.done():
                running.result()
            return REGISTRY.get_sample_value("adloom_intake_events_logged_total") or 0

        try:
            return rates(count, advance)
        finally:
            stop.set()


def delete_topics(settings: Settings) -> None:
    admin = AdminClient(client_config(settings.kafka))
    for deletion in admin.delete_topics(list(Topics.of(settings.kafka))).values():
        deletion.result()


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--events", type=int, default=2_000_000)
    arguments.add_argument("--brokers", help="use this Kafka instead of starting one")
    options = arguments.parse_args()
    count = options.events + WARM_UP
    with ExitStack() as stack:
        brokers = options.brokers or stack.enter_context(temporary_broker(fallback=False)).address
        kafka = {"brokers": brokers, "prefix": f"benchmark-{uuid.uuid4().hex[:8]}."}
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = Settings.model_validate({"data_dir": folder, "kafka": kafka, "attributes": ATTRIBUTES})
        ensure_topics(settings)
        stack.callback(delete_topics, settings)
        note("Sending events")
        send_ads(settings)
        size = send_events(settings, count)
        note("Reading them bare, then through intake")
        bare, _ = bare_read(settings, count)
        per_cpu_second, per_second = through_intake(settings, count)
    figures = {
        "event_bytes": size,
        "intake_events_per_cpu_second": per_cpu_second,
        "intake_events_per_second": per_second,
        "bare_read_events_per_cpu_second": bare,
    }
    report(figures, {"vs_bare_read": per_cpu_second / bare}, options.json)


if __name__ == "__main__":
    main()
