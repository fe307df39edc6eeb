"""Intake never guesses where to go on from, and starts from a checkpoint of the catalogue."""

import threading
import time

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, TopicPartition

from adloom.schemas.errors import AdloomError
from adloom.streams.intake import checkpoints, run_intake
from adloom.streams.intake.catalog_copy import CatalogCopy
from adloom.streams.kafka.reader import Reader
from adloom.streams.kafka.topics import TopicAdmin
from adloom.streams.status import check_status
from tests.streams.intake.rig import Rig, click, eventually

pytestmark = pytest.mark.usefixtures("real_kafka")

SKIP = {"skip_lost_input": True}


@pytest.fixture
def cluster(kafka_settings):
    return TopicAdmin(kafka_settings.kafka)


def done(futures):
    for future in futures.values():
        future.result()


def assert_stops(rig, words):
    with pytest.raises(AdloomError, match=f"{words}.*--skip-lost-input") as stop:
        run_intake(rig.settings, threading.Event())
    assert [check.detail for check in check_status(rig.settings).checks if check.state == "failed"] == [
        str(stop.value)
    ]


def make_again(cluster, topic):
    done(cluster.admin.delete_topics([topic]))
    eventually(lambda: not cluster.describe([topic]))
    cluster.ensure([topic])


def test_an_offset_past_the_end_is_never_a_rewind(kafka_settings, cluster):
    rig, anonymous = Rig(kafka_settings, intake={"dedupe_horizon": "0s"}), {"type": "click", "user_id": "u"}
    with rig.intake():
        rig.send("events", *[anonymous] * 100, partition=0)
        rig.wait_for(100)
    ahead = [TopicPartition(rig.topics.events, 0, 101)]
    group = ConsumerGroupTopicPartitions(kafka_settings.kafka.prefix + "intake", ahead)
    done(cluster.admin.alter_consumer_group_offsets([group]))
    assert_stops(rig, "past the end .*101, and it ends at 100")
    with Rig(kafka_settings, intake=SKIP).intake():
        rig.send("events", click("next"), partition=0)
        rig.wait_for(101)
    assert len(rig.logged("log.staged")) == 101


@pytest.mark.parametrize("topic", ["events", "ads"])
def test_input_that_expired_unread_is_counted_and_skipped_only_when_asked(kafka_settings, cluster, topic):
    def send(names, partition):
        messages = ({"ad_id": name} | (click(name) if topic == "events" else {}) for name in names)
        rig.send(topic, *messages, partition=partition)

    rig = Rig(kafka_settings)
    with rig.intake():
        send("ab", 0)
        rig.wait_for(2, topic)
    send("cdef", 0)
    send("gh", 1)
    done(
        cluster.admin.delete_records(
            [TopicPartition(rig.topics.named(topic), *at) for at in [(0, 5), (1, 2)]]
        )
    )
    assert_stops(rig, "^5 records of .* expired")
    with Rig(kafka_settings, intake=SKIP).intake():
        rig.wait_for(3, topic)
    with rig.intake():
        send("i", 1)
        assert sorted(row["ad_id"] for row in rig.wait_for(4, topic)) == list("abfi")


def test_ads_made_again_are_refused_or_read_whole(kafka_settings, cluster):
    rig = Rig(kafka_settings)
    with rig.intake():
        rig.send("ads", *({"ad_id": f"old{n}"} for n in range(100)), partition=0)
        rig.wait_for(100, "ads")
    make_again(cluster, rig.topics.ads)
    rig.send("ads", *({"ad_id": f"new{n}"} for n in range(150)), partition=0)
    rig.send("events", click("e", ad_id="new0"))
    assert_stops(rig, "ads was deleted and made again")
    with Rig(kafka_settings, intake=SKIP).intake():
        assert [row["known_ad"] for row in rig.wait_for(1)] == [True]
    assert len({row["ad_id"] for row in rig.logged("log.catalog")}) == 250
    assert check_status(rig.settings).ok


def test_events_made_again_stop_a_running_intake_and_their_offsets_name_new_events(kafka_settings, cluster):
    rig, anonymous = Rig(kafka_settings), {"type": "click", "user_id": "u"}
    with pytest.raises(AdloomError, match="events was deleted and made again"), rig.intake() as running:
        rig.send("events", *[anonymous] * 10, partition=0)
        rig.wait_for(10)
        make_again(cluster, rig.topics.events)
        rig = Rig(kafka_settings)
        rig.send("events", *[anonymous] * 15, partition=0)
        eventually(running.done)
    with Rig(kafka_settings, intake=SKIP).intake():
        rig.wait_for(25)
    assert len(rig.logged("log.staged")) == 25


def test_a_partition_that_was_cut_back_under_a_reader_stops_it(kafka_settings):
    error = KafkaError(KafkaError._AUTO_OFFSET_RESET, "Partition log truncation detected at offset 101")
    with Reader(kafka_settings.kafka, service=True) as reader, pytest.raises(AdloomError, match="has lost"):
        reader._check(error, "events")


def test_a_start_folds_only_what_came_after_a_checkpoint_that_is_whole(
    kafka_settings, cluster, attributes, monkeypatch
):
    rig, folded, apply = Rig(kafka_settings, attributes=attributes), [], CatalogCopy._apply

    def counting(self, kind, table):
        folded.append(len(table))
        apply(self, kind, table)

    def start(rig=rig):
        """The rows of the log that it folded, and the ad that an event is given."""
        folded.clear()
        count = len(rig.logged())
        with rig.intake():
            rig.send("events", click(f"e{count}", ad_id="a"))
            eventually(lambda: len(rig.logged()) > count)
        return sum(folded), rig.logged()[-1].get("ad__category")

    monkeypatch.setattr(CatalogCopy, "_apply", counting)
    monkeypatch.setattr(checkpoints, "_LEAST_ROWS", 200)
    ahead = int(time.time() * 1000) + 300_000
    versions = [
        {"ad_id": "a", "attributes": {"category": f"v{n}"}, "timestamp": ahead + n} for n in range(300)
    ]
    rig.send("ads", *versions, partition=0)
    assert start() == (300, "v299")
    # With no time it must beat the versions that are stamped ahead, which only the checkpoint tells of.
    rig.send("ads", {"ad_id": "a", "attributes": {"category": "now"}}, partition=0)
    assert start() == (1, "now")

    storage = rig.archive.storage
    for path in storage.list("snapshots/catalog"):
        storage.write(path, storage.read(path).replace(b"v299", b"v999"))
    done(cluster.admin.delete_records([TopicPartition(rig.topics.log_catalog, 0, 2)]))
    assert start() == (301, "now")
    assert start(Rig(kafka_settings)) == (301, None)
