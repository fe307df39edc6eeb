"""Sending to and reading from a running pipeline, from Python."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeAlias

import msgspec
import pyarrow as pa
from confluent_kafka.admin import TopicDescription

from adloom.schemas.errors import AdloomError, UsageError, quoted
from adloom.schemas.requests import without_user
from adloom.schemas.settings import Settings, load_settings
from adloom.streams.kafka.reader import Offsets, Reader, place
from adloom.streams.kafka.sender import Sender
from adloom.streams.kafka.topics import TopicAdmin

Messages: TypeAlias = Mapping[str, Any] | Iterable[Mapping[str, Any]] | pa.Table | pa.RecordBatch

# Messages about one thing share a key, and so stay in the order sent.
KEY_FIELDS = {"ads": "ad_id", "campaigns": "campaign_id", "events": "user_id", "requests": "request_id"}

# Up to this many results of other clients are read past, which is quicker than a seek.
_SEEK_BEYOND = 200


class MessageSink(ABC):
    """A client or a replay, as a taker of messages. Each `send_*` takes a dict, many or an Arrow table."""

    def send_ads(self, ads: Messages) -> int:
        return self._send("ads", ads)

    def send_campaigns(self, campaigns: Messages) -> int:
        return self._send("campaigns", campaigns)

    def send_events(self, events: Messages) -> int:
        return self._send("events", events)

    @abstractmethod
    def _send(self, kind: str, messages: Messages, /) -> int:
        """Take messages of one kind, and return their number."""


class Client(MessageSink):
    """A connection to a project's topics, for use by one thread.

    `project` is the project's folder or its settings; `brokers` and `prefix` beat the settings.
    Each `send_*` returns the number of messages once Kafka has them.
    """

    def __init__(
        self, project: Settings | str | Path = ".", *, brokers: str | None = None, prefix: str | None = None
    ) -> None:
        settings = project if isinstance(project, Settings) else load_settings(project)
        given = {"brokers": brokers, "prefix": prefix}
        self._kafka = settings.kafka.model_copy(update={k: v for k, v in given.items() if v is not None})
        self._admin = TopicAdmin(self._kafka)
        self._sender = Sender(self._kafka)
        self._readers = ExitStack()
        self._ensured: dict[str, TopicDescription] = {}
        self._answers: Reader | None = None
        self._results_at: Offsets = {}
        with suppress(AdloomError):  # a client that only sends need not be allowed to see results
            results = self._admin.describe([self._admin.topics.results])
            self._results_at = self._admin.ends(results)

    def send_requests(self, requests: Messages) -> int:
        """Sends requests without waiting for their answers, which `results` gives."""
        return self._send("requests", requests)

    def rank(
        self, request: Mapping[str, Any] | None = None, /, *, timeout: float = 30, **fields: Any
    ) -> dict[str, Any]:
        """Sends one request, given as a dict or as keywords, and waits `timeout` seconds for its result."""
        request = {**(request or {}), **fields}
        if request.get("request_id") is None:
            request["request_id"] = uuid.uuid4().hex
        request_id = str(request["request_id"])
        with self._reconnecting():
            answers, ends = self._await_answers()
            self._produce("requests", request)
            deadline = time.monotonic() + timeout
            while (left_s := deadline - time.monotonic()) > 0:
                for message in answers.wait(left_s):
                    is_new = (message.offset() or 0) >= ends.get(place(message), 0)  # an id may be used again
                    if is_new and (result := _decode(message.value())).get("request_id") == request_id:
                        return result
            raise AdloomError(
                f"No result for request {quoted(request_id)} came within {timeout:g} s: "
                "start `adloom run`, or see `adloom status`."
            )

    def results(self, from_beginning: bool = False, timeout: float | None = None) -> Iterator[dict[str, Any]]:
        """Every result since this client was made, going on from where the last call stopped.

        It ends after `timeout` seconds without one, and by default never.
        """
        if from_beginning:
            self._results_at = {}
        with Reader(self._kafka) as reader:
            reader.assign_topic(self._topic("results"), self._results_at)
            while messages := reader.wait(timeout):
                for message in messages:
                    self._results_at[place(message)] = (message.offset() or 0) + 1
                    if result := _decode(message.value()):
                        yield result

    def close(self) -> None:
        self._answers = None
        self._readers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _topic(self, kind: str) -> str:
        topic = self._kafka.topic_name(kind)
        if topic not in self._ensured:
            self._ensured |= self._admin.ensure([topic])
        return topic

    @contextmanager
    def _reconnecting(self) -> Iterator[None]:
        """The call after one that failed gets new Kafka clients, since the old ones may be stranded."""
        try:
            yield
        except AdloomError as error:
            if not isinstance(error, UsageError):
                self.close()
                self._admin.connect()
                self._sender = Sender(self._kafka)
            raise

    def _send(self, kind: str, messages: Messages) -> int:
        with self._reconnecting():
            return self._produce(kind, messages)

    def _produce(self, kind: str, messages: Messages) -> int:
        topic, count = self._topic(kind), 0
        try:
            for key, value in encode_messages(kind, messages):
                self._sender.send(topic, value, key)
                count += 1
        finally:
            self._sender.flush()
        return count

    def _await_answers(self) -> tuple[Reader, Offsets]:
        """A reader that will see the next results, and the offsets at which those start."""
        topic = self._topic("results")
        reader = self._answers = self._answers or self._readers.enter_context(Reader(self._kafka))
        # Not asked of the reader, where it would queue behind a waiting fetch.
        ends = self._admin.ends({topic: self._ensured[topic]})
        if not reader.positions or sum(ends.values()) - sum(reader.positions.values()) > _SEEK_BEYOND:
            reader.assign_topic(topic, ends)
        return reader, ends


def encode_messages(kind: str, messages: Messages) -> Iterator[tuple[str | None, bytes]]:
    """Each message's Kafka key and JSON."""
    for number, message in enumerate(_rows(messages)):
        if kind == "requests" and isinstance(message, Mapping) and "personalize" in message:
            message = without_user(message)
        value, key = _encode(message, f"{kind}[{number}]"), message.get(KEY_FIELDS[kind])
        yield None if key is None else str(key), value


def _rows(messages: Messages) -> Iterator[Mapping[str, Any]]:
    if isinstance(messages, Mapping):
        yield messages
    elif isinstance(messages, pa.Table | pa.RecordBatch):
        for start in range(0, messages.num_rows, 10_000):
            yield from messages.slice(start, 10_000).to_pylist(maps_as_pydicts="lossy")
    else:
        yield from messages


def _plain(value: Any) -> Any:
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{quoted(value)} has no JSON form")


_ENCODER = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number")


def _encode(message: object, place: str) -> bytes:
    if not isinstance(message, Mapping):
        raise UsageError(f"{place} is {quoted(message)}: send dicts or an Arrow table.")
    try:
        return _ENCODER.encode(message)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{place} cannot be sent ({error}): use text, numbers, lists and dicts.") from None


def _decode(value: bytes | None) -> dict[str, Any]:
    """A result, or nothing for a message that someone else wrote to the topic."""
    try:
        return msgspec.json.decode(value or b"", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        return {}
