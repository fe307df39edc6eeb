import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress

import pytest
from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from adloom.storage.archive import Archive
from adloom.storage.data_dir import Storage
from adloom.streams.client import Client
from adloom.streams.kafka.config import client_config
from adloom.streams.kafka.topics import Topics
from adloom.streams.local.pipeline import Pipeline
from tests.streams.worker.project import clicks, eventually, features_of, metric, release, small_project


@pytest.fixture(scope="module")
def history(tmp_path_factory, real_kafka):
    """Five clicks in a snapshot, then three that only the log and the archive have."""
    with small_project(tmp_path_factory.mktemp("restore"), real_kafka) as settings:
        with Client(settings) as client, Pipeline(settings, "intake"):
            with Pipeline(settings, "worker") as worker:
                client.send_ads({"ad_id": "a"})
                client.send_events(clicks("u", 5, value=2))
                eventually(lambda: features_of(worker, "u"), {"user_clicks": 5})
                assert worker.stop() == 0
            client.send_events(clicks("u", 3, value=2))
            eventually(lambda: archived_events(settings), 8)
        yield settings


@pytest.fixture
def settings(history, tmp_path):
    shutil.copytree(history.data_location, tmp_path / "data")
    return history.model_copy(update={"data_dir": str(tmp_path / "data")})


def archived_events(settings):
    archive = Archive(Storage(settings))
    return sum(len(table) for p in archive.partitions("events") for table in archive.read("events", p))


def expire_the_log(settings):
    topic = Topics.of(settings.kafka).log_events
    admin = AdminClient(client_config(settings.kafka))
    for deletion in admin.delete_records([TopicPartition(topic, p, OFFSET_END) for p in range(2)]).values():
        deletion.result()


def test_a_restart_folds_only_what_the_snapshot_lacks_and_backfills_new_features(settings):
    release(settings, spent="clicks.by(user.id).sum(event.value)")
    with Pipeline(settings, "worker") as worker:
        assert features_of(worker, "u") == {"user_clicks": 8, "spent": 16}
        assert metric(worker, "adloom_events_folded_total") == 3


def test_a_torn_snapshot_is_rebuilt(settings):
    (file,) = settings.path(settings.data_dir).rglob("*.npz")
    file.write_bytes(file.read_bytes()[:-200])
    with Pipeline(settings, "worker") as worker:
        assert features_of(worker, "u") == {"user_clicks": 8}
        assert metric(worker, "adloom_events_folded_total") == 8


def test_a_worker_that_joins_during_anothers_restore_answers_every_request(settings):
    def answered(count):
        return [client.rank(user_id=f"u{n}")["status"] for n in range(count)] == ["ok"] * count

    def is_listening():
        with suppress(OSError):
            return bool(restoring.get("/healthz"))

    with Client(settings) as client, ExitStack() as stack:
        restoring = Pipeline(settings, "worker").start(wait=False)
        stack.callback(restoring.kill)
        eventually(is_listening)
        assert not restoring.is_ready()
        restoring.process.send_signal(signal.SIGSTOP)  # a restore that takes long
        stack.callback(Pipeline(settings, "worker").start().kill)
        assert answered(8)
        restoring.process.send_signal(signal.SIGCONT)
        while not restoring.is_ready():
            assert answered(4)
        assert answered(8)


def test_what_kafka_has_expired_comes_from_the_archive(settings):
    expire_the_log(settings)
    with Pipeline(settings, "worker") as worker:
        assert features_of(worker, "u") == {"user_clicks": 8}


def test_a_gap_that_the_archive_lacks_too_stops_the_worker(settings):
    expire_the_log(settings)
    shutil.rmtree(settings.path(settings.data_dir) / "archive" / "events")
    worker = Pipeline(settings, "worker", stderr=subprocess.PIPE).start(wait=False)
    try:
        assert worker.process.wait(120) == 1
        said = worker.process.stderr.read().decode()
    finally:
        worker.kill()
        worker.process.stderr.close()
    assert "offset" in said.splitlines()[-1]
    assert "Traceback" not in said


def test_a_result_that_kafka_will_never_take_stops_the_worker(tmp_path, real_kafka):
    with small_project(tmp_path, real_kafka) as settings, Client(settings) as client:
        with Pipeline(settings, "worker", stderr=subprocess.PIPE) as worker:
            small = ConfigEntry("max.message.bytes", "10", incremental_operation=AlterConfigOpType.SET)
            topic = ConfigResource("topic", Topics.of(settings.kafka).results, incremental_configs=[small])
            admin = AdminClient(client_config(settings.kafka))
            admin.incremental_alter_configs([topic])[topic].result()
            eventually(lambda: client.send_requests({}) and worker.process.poll(), 1)
        with worker.process.stderr as said:
            assert b"Kafka refuses messages" in said.read().splitlines()[-1]
