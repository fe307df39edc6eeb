"""The log's identity, which ties snapshots and the archive to the offsets that they refer to.

It is the first record of the topic `log.identity`, so processes that start together agree on it.
"""

import uuid
from collections.abc import Mapping

import msgspec
from confluent_kafka.admin import TopicDescription

from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.errors import AdloomError, check_format
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S
from adloom.streams.kafka.reader import Reader
from adloom.streams.kafka.sender import Sender

_FORMAT = 1
_START_OVER = "restore the log, or start a new one with a new kafka.prefix and data_dir"


class _Record(msgspec.Struct):
    """The identity as its topic holds it."""

    format: int
    uuid: str = ""
    partitions: int = 0
    # Kafka's own ids, which change when a topic is deleted and made again.
    topic_ids: dict[str, str] = {}


def claim_identity(kafka: KafkaSettings, found: Mapping[str, TopicDescription]) -> LogIdentity:
    """The identity of the log in the topics `found`; a log that has none is given one."""
    topic = kafka.topic_name("log.identity")
    with Reader(kafka) as reader:
        if not _has_records(reader, topic):
            sender = Sender(kafka)
            # A fixed key puts rival records in one partition, whatever the count.
            sender.send(topic, msgspec.json.encode(_describe(kafka, found)), key="identity")
            sender.flush()
        return _checked(_first(reader, topic), kafka, found)


def read_identity(kafka: KafkaSettings, found: Mapping[str, TopicDescription]) -> LogIdentity | None:
    """As `claim_identity`, but None for a log that has never been used."""
    topic = kafka.topic_name("log.identity")
    with Reader(kafka) as reader:
        return _checked(_first(reader, topic), kafka, found) if _has_records(reader, topic) else None


def _describe(kafka: KafkaSettings, found: Mapping[str, TopicDescription]) -> _Record:
    log = {topic: found[kafka.topic_name(topic)] for topic in ("log.events", "log.catalog")}
    ids = {topic: str(description.topic_id) for topic, description in log.items()}
    return _Record(_FORMAT, str(uuid.uuid4()), len(log["log.events"].partitions), ids)


def _has_records(reader: Reader, topic: str) -> bool:
    return any(reader.ends(reader.partitions(topic)).values())


def _first(reader: Reader, topic: str) -> _Record:
    reader.assign_topic(topic)
    message = next(iter(reader.wait(2 * REQUEST_TIMEOUT_S)), None)
    if message is None or message.offset() != 0:
        raise AdloomError(f"The first record of {topic} is gone: {_START_OVER}.")
    try:
        record = msgspec.json.decode(message.value() or b"", type=_Record)
    except msgspec.DecodeError as error:
        raise AdloomError(f"The topic {topic} is not adloom's: choose another kafka.prefix.") from error
    check_format(f"The log's identity in {topic}", record.format, _FORMAT)
    return record


def _checked(held: _Record, kafka: KafkaSettings, found: Mapping[str, TopicDescription]) -> LogIdentity:
    now = _describe(kafka, found)
    for topic, topic_id in now.topic_ids.items():
        if held.topic_ids.get(topic) != topic_id:
            raise AdloomError(
                f"The topic {kafka.topic_name(topic)} is not the one that this log began with: {_START_OVER}."
            )
    if held.partitions != now.partitions:
        raise AdloomError(
            f"The topic {kafka.topic_name('log.events')} began with {held.partitions} partitions and now has "
            f"{now.partitions}, which moves users between them: {_START_OVER}."
        )
    return LogIdentity(held.uuid, held.partitions)
