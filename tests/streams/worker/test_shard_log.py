"""A shard's reader on Apache Kafka, whatever has become of the digests."""

import time

import pyarrow as pa
import pytest
from confluent_kafka import Producer

from adloom.operators.digests import digest_columns, encode_digest
from adloom.schemas.codecs.log import encode_batch
from adloom.schemas.messages import Positions
from adloom.schemas.shards import Shard
from adloom.schemas.tables import event_schema
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.history import History
from adloom.streams.client import Client
from adloom.streams.intake.writer import Writer
from adloom.streams.kafka.config import producer_config
from adloom.streams.kafka.digest_spans import span_key
from adloom.streams.kafka.topics import TopicAdmin, Topics, ensure_topics
from adloom.streams.local.pipeline import Pipeline
from adloom.streams.worker import shard_log
from tests.streams.worker.project import (
    clicks,
    eventually,
    features_of,
    metric,
    rank,
    release,
    served,
    small_project,
)

LEAN, WIDE = digest_columns(), digest_columns() | {"value"}


class Log:
    """Records of one event each in partition 1, which is the other shard's, and shard 0's reader."""

    def __init__(self, settings):
        ensure_topics(settings)
        self.settings, self.topics, self.writer = (
            settings,
            Topics.of(settings.kafka),
            Writer(settings.kafka, "w"),
        )
        self.digests = Producer(producer_config(settings.kafka))
        self.written, self.end, self.columns = 0, 0, LEAN
        self.open()

    def open(self):
        history = History(Storage(self.settings), self.settings.attributes)
        self.read, self.positions = [], Positions(0, (0, 0), ())
        self.reader = shard_log.open_log(self.settings, history, self.positions, lambda: self.columns)

    def write(self, digest=LEAN, commit=True):
        """`digest` is its columns, its bytes or None."""
        row = {"type": "view", "timestamp": self.written if commit else -1}
        events = pa.Table.from_pylist([row], event_schema(self.settings.attributes))
        options, producer = {"partition": 1, "timestamp": now_ms()}, self.writer._producer
        producer.begin_transaction()
        (offset,) = self.writer.send_and_wait(
            self.topics.log_events, [encode_batch("events", events)], **options
        )
        producer.commit_transaction() if commit else producer.abort_transaction()
        if not commit:
            return
        if digest is not None:
            value = digest if isinstance(digest, bytes) else encode_digest(events, digest)
            self.digests.produce(self.topics.log_digests, value, span_key(self.end, offset + 1), **options)
            self.digests.flush()
        self.written, self.end = self.written + 1, offset + 1

    def poll(self):
        for batch in self.reader.poll(0.02):
            self.read += [(each, batch.sales is not None) for each in batch.table["timestamp"].to_pylist()]
            self.positions = batch.advance(self.positions)

    def follow(self):
        """Says whether the last record came as a digest."""
        deadline = time.monotonic() + 30
        while len(self.read) < self.written and time.monotonic() < deadline:
            self.poll()
        assert [each for each, _ in self.read] == list(range(self.written))
        assert self.positions.events == (0, self.end)
        return self.read[-1][1]

    def reach_digests(self, columns=LEAN):
        assert any(self.write(columns) or self.follow() for _ in range(200))


@pytest.fixture
def log(tmp_path, real_kafka, monkeypatch):
    monkeypatch.setattr(shard_log, "_RETRY_S", 0.1)
    monkeypatch.setattr(shard_log, "_SILENCE_S", 0.5)
    with small_project(tmp_path, real_kafka, **{"worker.shards": 2}) as settings:
        yield (log := Log(settings))
        log.reader.close()


def test_each_record_is_read_once_and_by_its_digest_where_that_fits(log):
    log.write(None)
    assert not log.follow()
    for faulty in ([None], [None, LEAN], [b"junk", LEAN]):  # a silence, a gap, and one that cannot be read
        log.reach_digests()
        log.write(commit=False)
        first = log.written
        for digest in faulty:
            log.write(digest)
        log.follow()
        assert log.read[first] == (first, False)

    for columns, written in ((WIDE, LEAN), (None, WIDE)):
        log.columns = WIDE
        log.reach_digests(WIDE)
        log.columns = columns
        log.write(written)
        assert not log.follow()


def test_a_rewound_reader_gives_the_same_records_again(log):
    log.reach_digests()
    positions, count = log.positions, log.written
    log.write()
    log.follow()
    log.reader.rewind(positions)
    del log.read[count:]
    assert not log.follow()


def test_the_end_of_the_digests_is_not_taken_for_the_end_of_the_log(log, monkeypatch):
    monkeypatch.setattr("adloom.streams.worker.log._MAX_RECORDS", 1)
    for digest in (LEAN, LEAN, LEAN, None):
        log.write(digest)
    while not log.reader.caught_up:
        log.poll()
    assert log.read == [(0, False), (1, True), (2, True), (3, False)]


def test_a_shard_counts_from_digests_that_follow_a_release_and_goes_on_without_them(tmp_path, real_kafka):
    def send_until_digested(sent):
        before = metric(worker, "adloom_events_digested_total")
        for _ in range(600):
            sent += client.send_events(clicks(other, 1, attributes={"country": "de"}))
            if metric(worker, "adloom_events_digested_total") > before + 5:
                return sent
            time.sleep(0.05)
        pytest.fail("no digest was read")

    own, other = (next(f"u{n}" for n in range(99) if shard.holds(f"u{n}")) for shard in Shard.all(2))
    overrides = {"worker.shards": 2, "worker.shard": 0, "auction.key": "k" * 43}
    with small_project(tmp_path, real_kafka, **overrides) as settings, Client(settings) as client:
        client.send_campaigns({"campaign_id": "c", "lifetime_budget_micros": 1})
        client.send_ads([{"ad_id": "a"}, {"ad_id": "paid", "campaign_id": "c", "bid_micros": 10**8}])
        with Pipeline(settings) as worker:
            eventually(lambda: sorted(served(worker, user_id=own)), ["a", "paid"])
            winner = rank(worker, user_id=other, slots=1)["ads"][0]  # degraded, and charged as usual
            sent = send_until_digested(0)
            client.send_events({"type": "click", "decision_id": winner["decision_id"]})
            eventually(lambda: served(worker, user_id=own), ["a"])

            release(settings, german="clicks.where(context.country == 'de').by(ad.id).count()")
            while "german" not in features_of(worker, own):
                sent += client.send_events(clicks(other, 1, attributes={"country": "de"}))
            sent = send_until_digested(sent)
            eventually(lambda: features_of(worker, own)["german"], sent)

            cluster = TopicAdmin(settings.kafka)
            for deletion in cluster.admin.delete_topics([cluster.topics.log_digests]).values():
                deletion.result()
            for _ in range(2):
                sent += client.send_events(clicks(other, 1, attributes={"country": "de"}))
                eventually(lambda: features_of(worker, own)["german"], sent)
