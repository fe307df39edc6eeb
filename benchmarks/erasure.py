"""What erasure costs: a pass of `forget` over the archive, the list's toll on events, and a worker's pauses.

python -m benchmarks.erasure
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.erasure import forget
from adloom.operators.features import ad, context, event, events, feature, user
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.engine import FeatureEngine
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import Attributes
from adloom.schemas.erasure.rows import events_without
from adloom.schemas.settings import Settings
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.schemas.tables import conform, event_schema
from adloom.storage.archive import Archive, with_place
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.streams.local.processes import free_port
from benchmarks.harness import parser, report, time_in_turns

ATTRIBUTES = Attributes(context={"country": "string"})
FILE_ROWS, ERASED = 250_000, 10_000
AGGREGATES = [
    events.by(user.id).count(window="7d"),
    events.by(user.id).last(ad.id, n=20),
    events.by(user.id, ad.id).count(window="7d"),
    events.by(ad.id).distinct(user.id, window="7d"),
    events.by(ad.id, context.country).mean(event.value),
]


def named(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def traffic(first: int, users: np.ndarray) -> pa.Table:
    numbers = first + np.arange(len(users))
    columns = {
        "event_id": named("event-", numbers),
        "type": pa.repeat("click", len(users)),
        "user_id": named("user-", users),
        "ad_id": named("ad-", numbers * 7919 % 10_000),
        "value": numbers % 10.0,
        "context__country": named("country-", numbers % 30),
    } | dict.fromkeys(["timestamp", "received_at", "logged_at"], now_ms() - 10**8 + numbers)
    return conform(pa.table(columns), event_schema(ATTRIBUTES))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--events", type=int, default=2_000_000)
    arguments.add_argument("--users", type=int, default=1_000_000)
    options, pick = arguments.parse_args(), np.random.default_rng(0)
    tables = [
        traffic(first, pick.integers(0, options.users, FILE_ROWS))
        for first in range(0, options.events, FILE_ROWS)
    ]
    with tempfile.TemporaryDirectory() as folder:
        kafka = KafkaSettings(brokers=f"127.0.0.1:{free_port()}", connect_timeout="1ms")
        settings = Settings(root=Path(folder), attributes=ATTRIBUTES, kafka=kafka)
        archive, started = Archive(Storage(settings)), time.process_time()
        for at, table in enumerate(tables):
            archive.write("events", 0, at, at + 1, with_place(table, 0, at), now_ms())
        write_s = time.process_time() - started
        forget(settings, ["somebody-else"])  # which loads the kernels
        started = time.process_time()
        forget(settings, [f"user-{number}" for number in range(ERASED)])
        forget_s, erased = time.process_time() - started, archive.erasures.read()
    assert erased

    graphs = [compile_feature(feature(each, name="f"), ATTRIBUTES) for each in AGGREGATES]
    engine, spare = (FeatureEngine(graphs, settings.feature_store) for _ in range(2))
    batch = traffic(0, pick.integers(ERASED, options.users, 4096))
    seconds = time_in_turns(
        {"fold": lambda: spare.fold(batch), "check": lambda: events_without(batch, erased)},
        30,
        time.process_time,
    )
    run_now(spare.erasing(erased, {}))
    for table in tables:
        engine.fold(table)
    steps = np.diff([time.process_time(), *(time.process_time() for _ in engine.erasing(erased, {}))])
    figures = {
        "events_a_cpu_second": len(tables) * FILE_ROWS / forget_s,
        "check_ns_an_event": 1e9 * seconds["check"] / len(batch),
        "state_mb": engine.nbytes / 2**20,
        "edit_s": float(steps.sum()),
        "longest_step_ms": float(1000 * steps.max()),
    }
    ratios = {"pass_over_write": forget_s / write_s, "check_over_fold": seconds["check"] / seconds["fold"]}
    report(figures, ratios, options.json)


if __name__ == "__main__":
    main()
