"""`produce` and `consume`: files to topics, and topics to JSON Lines."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar, get_args

import msgspec

from adloom.schemas.errors import AdloomError, UsageError, quoted, suggestion
from adloom.schemas.settings.kafka import TOPICS, KafkaSettings
from adloom.streams.client import KEY_FIELDS
from adloom.streams.kafka.reader import Reader
from adloom.streams.kafka.sender import Sender
from adloom.streams.kafka.topics import TopicAdmin

Name = TypeVar("Name", bound=str)
InputTopic = Literal["ads", "campaigns", "events", "requests"]

INPUT_TOPICS: tuple[InputTopic, ...] = get_args(InputTopic)
PUBLIC_TOPICS = tuple(topic for topic in TOPICS if not topic.startswith("log."))


def find_topic(kafka: KafkaSettings, name: str, among: tuple[Name, ...]) -> Name:
    """The topic that a user means by its short name or by its name on the cluster."""
    for topic in among:
        if name in (topic, kafka.topic_name(topic)):
            return topic
    hint = suggestion(name, among) or f"; use one of {', '.join(among)}."
    raise UsageError(f"{quoted(name)} is not a topic for this command{hint}")


def produce(
    kafka: KafkaSettings, topic: str, batches: Iterable[list[bytes]], on_progress: Callable[[int], None]
) -> int:
    """Sends encoded messages as they are, and returns their number once Kafka has them all."""
    name = kafka.topic_name(topic)
    TopicAdmin(kafka).ensure([name])
    key_of: msgspec.json.Decoder[Any] = msgspec.json.Decoder(
        msgspec.defstruct("Keyed", [("key", str | int)], rename={"key": KEY_FIELDS[topic]})
    )
    sender, count = Sender(kafka), 0
    try:
        for batch in batches:
            for value in batch:
                try:
                    key = str(key_of.decode(value).key)
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    key = None  # intake judges the message, and says why if it is bad
                sender.send(name, value, key)
                count += 1
            on_progress(count)
    except AdloomError as error:
        sender.flush()
        raise (
            type(error)(f"{error} The {count:,} messages before it were sent.") if count else error
        ) from None
    sender.flush()
    return count


def consume(
    kafka: KafkaSettings, topic: str, from_beginning: bool, timeout_s: float | None
) -> Iterator[bytes]:
    """Each message as one line of JSON, until none has come for `timeout_s`."""
    name = kafka.topic_name(topic)
    TopicAdmin(kafka).ensure([name])
    with Reader(kafka) as reader:
        reader.assign_topic(name, None if from_beginning else reader.ends(reader.partitions(name)))
        while messages := reader.wait(timeout_s):
            yield from (_json_line(message.key(), message.value()) for message in messages)


def _json_line(key: bytes | None, value: bytes | None) -> bytes:
    try:
        text = (value or b"").decode()
        return msgspec.json.format(text, indent=-1).encode()
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.encode({"key_base64": key, "value_base64": value})
