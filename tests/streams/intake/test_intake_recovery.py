"""Intake stays exact through restarts, failed commits, rivals and outages. These need Apache Kafka."""

import errno
import json
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import count

import pyarrow as pa
import pytest
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from adloom.offline.importing import import_files
from adloom.schemas.codecs.log import LogIdentity, encode_batch
from adloom.schemas.errors import AdloomError
from adloom.schemas.tables import event_schema
from adloom.storage.data_dir import Storage
from adloom.storage.history import History
from adloom.streams.intake import log_step, run_intake, writer
from adloom.streams.intake.writer import Writer
from adloom.streams.kafka.config import client_config, producer_config
from adloom.streams.startup import join_log
from tests.schemas.codecs.registry_server import avro_event, registry_server
from tests.streams.intake.rig import Rig, click, eventually

pytestmark = pytest.mark.usefixtures("real_kafka")

T = 1767268800000


def send_round(rig, number):
    """Twenty new events, the last round's again, an ad and two bad messages."""
    ids = range(20 * max(0, number - 1), 20 * (number + 1))
    rig.send("ads", {"ad_id": number}, b"bad")
    for partition in (0, 1):
        rig.send("events", *[click(each, each % 7, ad_id=each // 20) for each in ids], partition=partition)
    rig.send("events", b"bad")


def assert_exact(rig, rounds):
    rows = rig.logged()
    assert sorted(int(row["event_id"]) for row in rows) == list(range(20 * rounds))
    assert all(row["known_ad"] for row in rows)
    assert rig.archived() == rows
    assert len(rig.logged("log.catalog")) == len(rig.archived("ads")) == rounds
    assert len(rig.values("dead-letters")) == len(rig.archived("dead_letters")) == 2 * rounds
    times = [(row["partition"], row["logged_at"]) for row in rows]
    assert times == sorted(times)


def settle(rig, rounds):
    rig.wait_for(20 * rounds)
    rig.wait_for(2 * rounds, "dead_letters")


def test_an_id_counts_once_across_partitions_a_restart_and_a_clock_set_back(kafka_settings, monkeypatch):
    rig = Rig(kafka_settings)
    with rig.intake():
        rig.send("events", click("e1"), partition=0)
        rig.wait_for(1)
    monkeypatch.setattr("adloom.storage.clock.now_ms", lambda: int(time.time() * 1000) - 600_000)
    with rig.intake():
        rig.send("events", click("e1"), click("e2"), partition=1)
        first, second = rig.wait_for(2)
    assert [row["event_id"] for row in rig.logged()] == ["e1", "e2"]
    assert first["logged_at"] == second["logged_at"]


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_clock_three_days_fast_does_not_outlive_its_correction(
    kafka_settings, monkeypatch, caplog, from_the_start
):
    as_before_kafka_4 = {"message.timestamp.after.max.ms": str(2**63 - 1)}
    rig = Rig(kafka_settings, kafka=kafka_settings.kafka.model_dump() | {"topic_config": as_before_kafka_4})
    ahead, sent = [3 * 86_400_000 * from_the_start], []
    monkeypatch.setattr("adloom.storage.clock.now_ms", lambda: int(time.time() * 1000) + ahead[0])

    def send(*events):
        sent.append(events[-1])
        rig.send("ads", {"ad_id": events[-1]})
        rig.send("events", *map(click, events), partition=0)
        rig.wait_for(len(sent))
        rig.wait_for(len(sent), "ads")

    with rig.intake():
        send("e1")
        ahead[0] = 3 * 86_400_000
        send("e1", "e2")
        ahead[0] = 0
        send("e1", "e2", "e3")
    assert [row["event_id"] for row in rig.logged()] == sent
    for dataset in ("events", "ads"):
        late = [row["logged_at"] - row["received_at"] > 600_000 for row in rig.archived(dataset)]
        assert late == [from_the_start, from_the_start, False]
    assert ("a clock that was fast" if from_the_start else "clock jumped") in caplog.text
    # Training sees the rows from when they arrived, and not only in three days.
    history, now = History(rig.archive.storage, rig.settings.attributes), int(time.time() * 1000)
    cursors = [*history.event_cursors((), "logged_at").values(), history.ad_cursor("logged_at")]
    assert sum(len(table) for cursor in cursors for table in cursor.until(now)) == 6


def test_commits_that_fail_or_only_seem_to_change_nothing(kafka_settings, monkeypatch):
    rig, transaction, calls = Rig(kafka_settings, rank_on=["click"]), Writer.transaction, {}
    failed = Counter()

    @contextmanager
    def unreliable(self, offsets, group):
        topic = next(iter(offsets))[0]
        call = next(calls.setdefault(topic, count()))
        with transaction(self, offsets, group):
            yield
            if call == 1:
                self._producer.flush()
                failed[topic] += 1
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        if call == 3:
            failed[topic] += 1
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    monkeypatch.setattr(Writer, "transaction", unreliable)
    with rig.intake():
        for number in range(4):
            send_round(rig, number)
            settle(rig, number + 1)
    assert failed == dict.fromkeys([rig.topics.ads, rig.topics.events, rig.topics.log_staged], 2)
    assert_exact(rig, 4)
    assert len(rig.values("requests")) == 80


def test_a_frozen_owner_is_fenced_and_its_open_transaction_never_shows(kafka_settings):
    rig = Rig(kafka_settings)
    ghost = encode_batch(
        "events", pa.Table.from_pylist([{"event_id": "0"}], event_schema(rig.settings.attributes))
    )
    with rig.intake():  # a real owner commits where it starts before it writes
        pass
    frozen = []
    for name, topic in [("intake-1", "log.staged"), ("log-0", "log.events"), ("catalog", "log.catalog")]:
        own = {"transactional.id": rig.settings.kafka.prefix + name, "transaction.timeout.ms": 600_000}
        frozen.append(producer := Producer(producer_config(rig.settings.kafka, own)))
        producer.init_transactions()
        producer.begin_transaction()
        producer.produce(rig.topics.named(topic), ghost, partition=0)
        producer.flush()
    with rig.intake():
        send_round(rig, 0)
        settle(rig, 1)
    for producer in frozen:
        with pytest.raises(KafkaException):
            producer.commit_transaction()
    assert_exact(rig, 1)


def test_a_second_intake_joins_during_a_restore_that_outlasts_the_poll_interval(kafka_settings, monkeypatch):
    client = {"session.timeout.ms": 6000, "max.poll.interval.ms": 6000}
    rig = Rig(kafka_settings, kafka=kafka_settings.kafka.model_dump() | {"client": client})
    read_tail, restores, slow = log_step.LogStep._read_tail, Counter(), threading.Event()

    def slow_for_the_first(self, partition, owner):
        restores[self, partition] += 1
        if self is next(iter(restores))[0]:
            slow.wait(7)
        read_tail(self, partition, owner)

    monkeypatch.setattr(log_step.LogStep, "_read_tail", slow_for_the_first)
    send_round(rig, 0)
    with ExitStack() as first:
        first.enter_context(rig.intake(wait=False))
        eventually(lambda: len(restores) == 2)
        with rig.intake():
            send_round(rig, 1)
            settle(rig, 2)
            assert list(restores.values()) == [1, 1, 1]
            send_round(rig, 2)
            first.close()
            send_round(rig, 3)
            settle(rig, 4)
    assert_exact(rig, 4)


def test_inputs_from_a_transactional_producer_end_in_markers(kafka_settings):
    rig = Rig(kafka_settings)
    producer = Producer(producer_config(rig.settings.kafka, {"transactional.id": rig.topics.ads}))
    producer.init_transactions()
    for name, end in [("kept", producer.commit_transaction), ("aborted", producer.abort_transaction)]:
        producer.begin_transaction()
        producer.produce(rig.topics.ads, json.dumps({"ad_id": name}), partition=0)
        producer.produce(rig.topics.events, json.dumps(click(name, ad_id=name)), partition=0)
        producer.flush()
        end()
    with rig.intake():
        rows = rig.wait_for(1)
    assert [(row["event_id"], row["known_ad"]) for row in rig.logged()] == [("kept", True)]
    ends = rig.archive.positions().events
    assert ends[rows[0]["partition"]] == rows[0]["offset"] + 2


def test_a_full_disk_delays_only_the_archive(kafka_settings, monkeypatch):
    rig, write, writes_left = Rig(kafka_settings), Storage.write, [1]

    def nearly_full(self, path, *parts):
        writes_left[0] -= 1
        if writes_left[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, path, *parts)

    monkeypatch.setattr(Storage, "write", nearly_full)
    with rig.intake():
        send_round(rig, 0)
        eventually(lambda: writes_left[0] < -1)
        send_round(rig, 1)
        eventually(lambda: len(rig.logged()) == 40)
        writes_left[0] = 10**6
        settle(rig, 2)
    assert_exact(rig, 2)


def test_what_kafka_lost_stays_a_gap_in_the_archive(kafka_settings):
    rig = Rig(kafka_settings)
    with rig.intake():
        rig.send("events", click("e1"))
        [first] = rig.wait_for(1)
    partition, end = first["partition"], rig.archive.positions().events[first["partition"]]
    rig.send("log.events", b"never read", partition=partition)
    admin = AdminClient(client_config(rig.settings.kafka))
    for deletion in admin.delete_records(
        [TopicPartition(rig.topics.log_events, partition, end + 1)]
    ).values():
        deletion.result()
    with rig.intake():
        rig.send("events", click("e2"))
        eventually(lambda: rig.archive.positions().events[partition] > end)
    with pytest.raises(AdloomError, match=f"lacks offsets {end} to {end} "):
        rig.archived()


def test_a_registry_outage_waits_and_a_new_import_moves_the_cutover(kafka_settings, tmp_path):
    with registry_server() as registry:
        rig = Rig(kafka_settings, intake={"schema_registry": {"url": registry.url}})
        registry.down = True
        with rig.intake():
            (tmp_path / "history.jsonl").write_text(json.dumps(imported := click("e1", timestamp=T)))
            import_files(rig.settings, "events", [tmp_path / "history.jsonl"])
            rig.send("events", avro_event(1, T - 1), imported, avro_event(2, T), partition=0)
            eventually(lambda: len(registry.calls) >= 3)
            time.sleep(1)
            registry.down = False
            rows, letters = rig.wait_for(1), rig.wait_for(2, "dead_letters")
    assert [row["user_id"] for row in rows] == ["2"]
    assert sorted(letter["reason"][:9] for letter in letters) == ["an import", "timestamp"]


def test_the_archive_of_another_log_is_refused(kafka_settings):
    rig = Rig(kafka_settings)
    rig.archive.adopt(LogIdentity("another", 2))
    with pytest.raises(AdloomError, match="belongs to the log another"):
        run_intake(rig.settings, threading.Event())


def with_client(settings, client, **changes):
    return Rig(settings, kafka=settings.kafka.model_dump() | {"client": client}, **changes)


def test_lost_offsets_are_refused_and_not_counted_again(kafka_settings):
    rig = Rig(kafka_settings)
    with rig.intake():
        rig.send("events", click("e1"))
        rig.wait_for(1)
    admin = AdminClient(client_config(rig.settings.kafka))
    for step in ("log", "intake"):
        group = rig.settings.kafka.prefix + step
        admin.delete_consumer_groups([group])[group].result()
        with pytest.raises(AdloomError, match="would be counted again"):
            run_intake(rig.settings, threading.Event())
    assert len(rig.logged("log.staged")) == len(rig.logged()) == 1


def test_a_teams_usual_settings_work_and_latest_skips_the_backlog(kafka_settings):
    client = {
        "auto.offset.reset": "latest",
        "delivery.timeout.ms": 120_000,
        "group.protocol": "consumer",
        "message.max.bytes": 10_000,
    }
    rig = with_client(kafka_settings, client)
    rig.send("ads", {"ad_id": "a"})
    rig.send("events", click("old"))
    with rig.intake():
        pass
    rig.send("events", click("new", ad_id="a"), b"x" * 9_000)
    with rig.intake():
        rig.wait_for(1, "dead_letters")
        rig.wait_for(1)
    assert [(row["event_id"], row["known_ad"]) for row in rig.logged()] == [("new", True)]


def test_the_requests_of_a_backlog_are_already_overdue(kafka_settings):
    rig = Rig(kafka_settings, rank_on=["click"], worker={"deadline": "10m"})
    with rig.intake():
        rig.send("events", click("old"), timestamp=int(time.time() * 1000) - 3_600_000)
        rig.wait_for(1)
        rig.send("events", click("new"))
        rig.wait_for(2)
    ages_s = [time.time() - request.timestamp()[1] / 1000 for request in rig.messages("requests")]
    assert [age_s > 600 for age_s in ages_s] == [True, False]


def test_another_data_dir_cannot_join_a_running_deployment(kafka_settings, tmp_path):
    rig = with_client(kafka_settings, {"session.timeout.ms": 6000})
    stranger = kafka_settings.model_copy(update={"data_dir": str(tmp_path / "another")})
    stranger = with_client(stranger, {"session.timeout.ms": 100, "heartbeat.interval.ms": 10}).settings
    with rig.intake():
        assert join_log(rig.settings) == rig.identity
        with pytest.raises(AdloomError, match="another data_dir"):
            join_log(stranger)
    assert join_log(stranger) == rig.identity  # a data_dir that was lost can be made again


def test_a_call_that_ignores_its_timeout_is_left_behind(kafka_settings, monkeypatch):
    class Stuck(Producer):
        def send_offsets_to_transaction(self, *_):
            freed.wait()

    rig, freed = Rig(kafka_settings), threading.Event()
    monkeypatch.setattr(writer, "Producer", Stuck)
    stuck = Writer(rig.settings.kafka, "stuck")
    monkeypatch.setattr(writer, "_TIMEOUT_S", 0.1)
    with pytest.raises(KafkaException, match="coordinator is silent"), stuck.transaction({}, None):
        stuck.send(rig.topics.dead_letters, b"{}")
    freed.set()
    assert rig.messages("dead-letters") == []


def test_a_lost_file_is_archived_again_and_a_pause_beats_an_earlier_intakes_ad_stamped_ahead(kafka_settings):
    rig = Rig(kafka_settings)
    with rig.intake():
        rig.send("ads", {"ad_id": "a", "timestamp": int(time.time() * 1000) + 300_000})
        for sent in (1, 2, 3):
            rig.send("events", click(f"e{sent}"))
            events = rig.wait_for(sent)
    lost = next(file for file in rig.archive.files("events") if list(rig.archive.read_file(file)))
    rig.archive.storage.delete(lost.path)
    assert rig.archive.gaps("events")
    with rig.intake():
        rig.send("ads", {"ad_id": "a", "status": "paused"})
        eventually(lambda: not rig.archive.gaps("events"))
        ahead, pause = rig.wait_for(2, "ads")
    assert rig.archived() == events
    assert pause["timestamp"] > ahead["timestamp"]
