"""The digests that intake writes for shards, whose columns follow the releases.

They are sent once their records are committed, and never waited for, so nothing about them can stop the log.
"""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
from confluent_kafka import KafkaError

from adloom.operators.digests import digest_columns, encode_digest
from adloom.operators.features.graph import Graph
from adloom.operators.features.plan import Plan
from adloom.operators.tables.sorted_runs import SortedRuns
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.tables import conform, event_schema
from adloom.schemas.times import parse_duration
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import running_trials
from adloom.storage.releases import GraphJson, Releases
from adloom.storage.watch import Refreshed
from adloom.streams.kafka.config import compression_if_asked, producer_config
from adloom.streams.kafka.digest_spans import span_key
from adloom.streams.kafka.producer import ReplaceableProducer
from adloom.streams.kafka.topics import Topics

_RELEASES_AGE_S, _WARN_EVERY_S = 2.0, 60.0
# A late digest is of no use, and an idempotent producer has errors that it never recovers from.
_PRODUCING = {
    "message.timeout.ms": 5_000,
    "enable.idempotence": False,
    "queue.buffering.max.kbytes": 32 << 10,
}

log = logging.getLogger(__name__)


class Logged(NamedTuple):
    """A committed record, and the offsets among which it is the only one."""

    partition: int
    start: int
    end: int
    logged_at: int
    events: pa.Table


class Digester:
    """A column that was once needed stays until a restart, since workers keep former features warm."""

    def __init__(self, settings: Settings) -> None:
        self._releases, self._schema = Releases(Storage(settings)), event_schema(settings.attributes)
        self._keep_warm_ms = parse_duration(settings.feature_store.keep_warm)
        self._columns, self._seen = digest_columns(), set[str]()
        self._topic, self._warned_at = Topics.of(settings.kafka).log_digests, -math.inf
        own = _PRODUCING | compression_if_asked(settings.kafka)
        self._producer = ReplaceableProducer(producer_config(settings.kafka, own))
        self._refreshed = Refreshed("new releases", self._read_releases, _RELEASES_AGE_S)
        SortedRuns.warm()  # so that no partition is held while Numba compiles

    def send(self, records: Iterable[Logged]) -> None:
        try:
            self._producer.poll()
            for partition, start, end, logged_at, events in records:
                digest = encode_digest(conform(events, self._schema), self._columns)
                self._producer.send(
                    self._topic, digest, span_key(start, end), self._warn, logged_at, partition
                )
        except Exception as error:
            self._warn(error)
        self._refreshed.get()

    def _warn(self, error: KafkaError | Exception | None) -> None:
        if error is not None and time.monotonic() - self._warned_at > _WARN_EVERY_S:
            self._warned_at = time.monotonic()
            log.warning("Digests are missing from %s, so shards read whole records: %s", self._topic, error)

    def _read_releases(self) -> None:
        try:
            for graph in self._in_use():
                if graph["id"] not in self._seen:
                    self._seen.add(graph["id"])
                    self._columns |= digest_columns(Plan([Graph.from_json(graph)]))
        except AdloomError as error:
            self._warn(error)

    def _in_use(self) -> Iterator[GraphJson]:
        releases, warm_since = self._releases, now_ms() - self._keep_warm_ms
        for versions in releases.feature_versions().values():
            yield from (each.graph for each in versions if (each.replaced_at or warm_since) >= warm_since)
        live = releases.latest("model")
        for model in (live.body if live else None, *(trial.model for trial in running_trials(releases))):
            yield from model.get("features", ()) if model else ()
