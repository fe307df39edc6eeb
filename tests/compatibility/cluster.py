"""A project's topics and consumer groups, saved to files and put on another Kafka at the same offsets."""

import json
import time
from contextlib import closing
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic

TIMEOUT_S = 60
INPUTS_HEADER = "adloom.inputs"
FOR_EVER = {
    "cleanup.policy": "delete",
    "max.message.bytes": str(8 << 20),
    # The records keep their timestamps, however far those are from this machine's clock.
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "message.timestamp.after.max.ms": str(2**63 - 1),
}


def save(brokers, prefix, folder):
    """Writes records.parquet, with every committed record, and offsets.json."""
    admin = AdminClient({"bootstrap.servers": brokers})
    config = {"bootstrap.servers": brokers, "group.id": "saving", "enable.partition.eof": True}
    records, ends, groups = [], {}, {}
    with closing(Consumer(config | {"enable.auto.commit": False})) as consumer:
        for name, topic in sorted(admin.list_topics(timeout=TIMEOUT_S).topics.items()):
            if name.startswith(prefix):
                places = [TopicPartition(name, partition, 0) for partition in sorted(topic.partitions)]
                short = name.removeprefix(prefix)
                ends[short] = [consumer.get_watermark_offsets(place, TIMEOUT_S)[1] for place in places]
                records += [{"topic": short, **row} for place in places for row in _read(consumer, place)]
    for group in sorted(listed.group_id for listed in admin.list_consumer_groups().result().valid):
        if group.startswith(prefix):
            asked = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])
            places = asked[group].result().topic_partitions
            groups[group.removeprefix(prefix)] = sorted(
                [place.topic.removeprefix(prefix), place.partition, place.offset] for place in places
            )
    folder.mkdir()
    pq.write_table(pa.Table.from_pylist(records), folder / "records.parquet", compression="zstd")
    (folder / "offsets.json").write_text(json.dumps({"ends": ends, "groups": groups}) + "\n")


def restore(brokers, prefix, folder):
    admin = AdminClient({"bootstrap.servers": brokers})
    saved = json.loads((folder / "offsets.json").read_text())
    new = [NewTopic(prefix + name, len(ends), config=FOR_EVER) for name, ends in saved["ends"].items()]
    for made in admin.create_topics(new).values():
        made.result()
    while not {topic.topic for topic in new} <= admin.list_topics(timeout=TIMEOUT_S).topics.keys():
        time.sleep(0.05)  # brokers learn of a new topic a moment after it is made

    records = pq.read_table(folder / "records.parquet").to_pylist()
    identity = next(record for record in records if record["topic"] == "log.identity")
    identity["value"] = _with_topic_ids(admin, prefix, identity["value"])
    last_logged = [record for record in records if record["topic"] == "log.catalog"][-1]
    last_logged["headers"] = _inputs_header(prefix, saved["groups"]["catalog"])
    _write(brokers, prefix, records, saved["ends"])

    for group, offsets in saved["groups"].items():
        places = [TopicPartition(prefix + topic, partition, offset) for topic, partition, offset in offsets]
        if places:
            with closing(Consumer({"bootstrap.servers": brokers, "group.id": prefix + group})) as consumer:
                consumer.commit(offsets=places, asynchronous=False)


def expire(brokers, topic, offsets):
    """Deletes each partition's records before its offset, as Kafka's retention does."""
    admin = AdminClient({"bootstrap.servers": brokers})
    places = [TopicPartition(topic, partition, offset) for partition, offset in enumerate(offsets)]
    for deletion in admin.delete_records(places).values():
        deletion.result()


def _read(consumer, place):
    consumer.assign([place])
    while not (message := consumer.poll(TIMEOUT_S)).error():
        assert dict(message.headers() or ()).keys() <= {INPUTS_HEADER}, "A header would be lost."
        yield {
            "partition": message.partition(),
            "offset": message.offset(),
            "timestamp": message.timestamp()[1],
            "key": message.key(),
            "value": message.value(),
        }
    assert message.error().code() == KafkaError._PARTITION_EOF, message.error()


def _with_topic_ids(admin, prefix, value):
    """Kafka chooses a topic's id, so these bytes cannot be put back as they were."""
    identity = json.loads(value)
    found = admin.describe_topics(TopicCollection([prefix + name for name in identity["topic_ids"]]))
    ids = {name.removeprefix(prefix): str(topic.result().topic_id) for name, topic in found.items()}
    return json.dumps(identity | {"topic_ids": ids}).encode()


def _inputs_header(prefix, offsets):
    """How far the catalogue's inputs are logged, as its group says too. It names topics with their prefix."""
    return {
        INPUTS_HEADER: json.dumps([[[prefix + topic, partition], at] for topic, partition, at in offsets])
    }


def _write(brokers, prefix, records, ends):
    """A gap in the offsets is a transaction's marker, so the records before one go in a transaction."""
    transactions, plain = {}, []
    for (topic, partition), of_partition in groupby(records, lambda r: (r["topic"], r["partition"])):
        # The number of markers before a record is the number of its transaction.
        numbered = [(record["offset"] - index, record) for index, record in enumerate(of_partition)]
        markers = ends[topic][partition] - len(numbered)
        for number, record in numbered:
            (transactions.setdefault(number, []) if number < markers else plain).append(record)

    config = {"bootstrap.servers": brokers, "enable.idempotence": True, "retry.backoff.ms": 10}
    producer = Producer(config | {"transactional.id": f"{prefix}restoring"})
    producer.init_transactions(TIMEOUT_S)
    for number in sorted(transactions):
        producer.begin_transaction()
        _send(producer, prefix, transactions[number])
        producer.commit_transaction(TIMEOUT_S)
    _send(Producer(config), prefix, plain)


def _send(producer, prefix, records):
    landed = []
    for record in records:
        producer.produce(
            prefix + record["topic"],
            **{name: record[name] for name in ("key", "value", "partition", "timestamp")},
            headers=record.get("headers", {}),
            on_delivery=lambda error, sent, at=record["offset"]: landed.append(error or sent.offset() - at),
        )
    producer.flush(TIMEOUT_S)
    assert landed == [0] * len(records), "The records did not get their offsets back."
