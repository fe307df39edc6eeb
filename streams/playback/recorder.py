"""Recording the input topics, and sending a recording to them again."""

import gzip
import heapq
import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Message

from adloom.schemas.decisions import Signer
from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings import Settings
from adloom.schemas.times import parse_time
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList
from adloom.streams.kafka.connection import check_connection
from adloom.streams.kafka.reader import Reader
from adloom.streams.kafka.sender import Sender
from adloom.streams.kafka.topics import Topics, ensure_topics
from adloom.streams.playback.recording import INPUT_TOPICS, Recorded, encode_line, read_recording

OnCount = Callable[[int], None]

_TIME_FIELDS = ("timestamp", "starts_at", "ends_at")
_TIME_WIDTH = 16


@dataclass(frozen=True, kw_only=True)
class Span:
    """A range of each partition's messages, by Kafka's timestamp and by offset. The ends are exclusive."""

    since: int | None = None
    until: int | None = None
    from_offset: int = 0
    to_offset: int | None = None

    def holds(self, message: Message) -> bool:
        arrived_at = message.timestamp()[1]
        return (self.since is None or arrived_at >= self.since) and (
            self.until is None or arrived_at < self.until
        )


def record(
    settings: Settings,
    file: Path,
    topics: Sequence[str] = INPUT_TOPICS,
    span: Span | None = None,
    progress: OnCount | None = None,
) -> dict[str, int]:
    """Write what the topics hold now to `file`, whole or not at all; gives the count of each topic.

    Events and requests that name an erased user are left out.
    """
    check_connection(settings.kafka)
    erased = ErasureList(Storage(settings), Signer.from_settings(settings)).read()
    counts = {topic: 0 for topic in INPUT_TOPICS if topic in topics}
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    with ExitStack() as stack:
        stack.callback(draft.unlink, missing_ok=True)
        # Partitions are fetched in any order, so each is spooled and the spools are merged by time.
        spools: dict[tuple[int, str, int], IO[bytes]] = {}
        for rank, topic in enumerate(counts):
            for message, arrived_at, key, value in _inputs(settings, topic, span or Span()):
                if erased and topic in ("events", "requests") and erased.are_in(value or b"", is_sound=True):
                    continue
                place = rank, message.topic() or "", message.partition() or 0
                if place not in spools:
                    spools[place] = stack.enter_context(TemporaryFile(dir=file.parent))
                line = encode_line(topic, value, key, arrived_at)
                spools[place].write(b"%0*d%s" % (_TIME_WIDTH, arrived_at, line))
                counts[topic] += 1
                if progress and counts[topic] % 10_000 == 0:
                    progress(sum(counts.values()))
        _merge([spools[place] for place in sorted(spools)], draft, packed=file.suffix == ".gz")
        draft.replace(file)
    return counts


def _merge(spools: list[IO[bytes]], file: Path, packed: bool) -> None:
    for spool in spools:
        spool.seek(0)
    with gzip.open(file, "wb", compresslevel=3) if packed else file.open("wb") as output:
        for line in heapq.merge(*spools, key=lambda line: line[:_TIME_WIDTH]):
            output.write(line[_TIME_WIDTH:])


def _inputs(
    settings: Settings, topic: str, span: Span
) -> Iterator[tuple[Message, int, bytes | None, bytes | None]]:
    """Each input's time, key and value, after the message that gives its place."""
    asked = set()
    for message in _messages(settings, topic, span):
        if topic == "requests":
            fields = _fields(message.value())
            asked.add(_request_id(fields) or f"request-{message.partition()}-{message.offset()}")
            if settings.rank_on and "after" in fields:
                continue  # intake made it from an event, and will again
        yield message, max(message.timestamp()[1], 0), message.key(), message.value()
    if topic == "requests" and not span.from_offset and span.to_offset is None:
        # One that came by HTTP is in no input topic, but its result has it.
        for message in _messages(settings, "results", span):
            result = _fields(message.value())
            request = _fields(bytes(result.get("request", b"")))
            is_sound = bytes(result.get("status", b"")) not in (b"", b'"invalid"')
            is_sound &= bytes(result.get("timestamp", b"")).isdigit()
            if is_sound and "after" not in request and _request_id(result) not in asked:
                value = msgspec.json.encode(request | {"request_id": _request_id(result)})
                yield message, int(bytes(result["timestamp"])), None, value


def _messages(settings: Settings, topic: str, span: Span) -> Iterator[Message]:
    name = Topics.of(settings.kafka).named(topic)
    with Reader(settings.kafka) as reader:
        partitions = reader.partitions(name)
        starts = reader.offsets_at(partitions, OFFSET_BEGINNING if span.since is None else span.since)
        last = math.inf if span.to_offset is None else span.to_offset
        ends = {partition: int(min(end, last)) for partition, end in reader.ends(partitions).items()}
        # A negative start means that the partition has nothing that late.
        reader.assign({key: max(start, span.from_offset) for key, start in starts.items() if start >= 0})
        for messages in reader.read_until(ends):
            yield from filter(span.holds, messages)


def send_recording(
    settings: Settings, file: Path, speed: float = 1.0, progress: OnCount | None = None
) -> dict[str, int]:
    """Send a recording at `speed` times its own pace, which may be infinite; gives the count of each topic.

    Every time in it moves by one amount, so that order and intervals hold: as late as leaves no message's
    arrival in the future.
    """
    if not speed > 0:
        raise UsageError(f"the speed is {speed}; give a number above 0, or inf for no waiting.")
    first, last = _time_span(file)
    ensure_topics(settings)
    sender, topics = Sender(settings.kafka), Topics.of(settings.kafka)
    counts = dict.fromkeys(INPUT_TOPICS, 0)
    started = time.time()
    shift = math.floor(started * 1000 + min(-first, (last - first) / speed - last))
    for sent, message in enumerate(read_recording(file), start=1):
        if message.arrived_at is not None:
            wait_s = started + (message.arrived_at - first) / speed / 1000 - time.time()
            if wait_s > 0.001:
                time.sleep(wait_s)
        sender.send(topics.named(message.topic), _shifted(message, shift), message.key)
        counts[message.topic] += 1
        if progress:
            progress(sent)
    sender.flush()
    return counts


def _time_span(file: Path) -> tuple[int, int]:
    """From the first event or request to the last arrival. A bad line is found before anything is sent."""
    first, last = None, 0
    for message in read_recording(file):
        if message.error:
            raise AdloomError(f"{file}, line {message.line}: {message.error}")
        if message.arrived_at is not None:
            last = max(last, message.arrived_at)
            # Ads may have been made months before the traffic, and nobody wants to wait that out.
            if first is None and message.topic in ("events", "requests"):
                first = message.arrived_at
    return last if first is None else first, last


def _shifted(message: Recorded, shift: int) -> bytes | None:
    """The message with its times moved and all else as it was. One that is not sound is sent as it is."""
    fields = _fields(message.value)
    changed = message.topic == "requests" and fields.pop("after", None) is not None
    for name in fields.keys() & _TIME_FIELDS:
        with suppress(AdloomError, ValueError, msgspec.DecodeError):
            fields[name] = msgspec.Raw(b"%d" % (parse_time(msgspec.json.decode(fields[name])) + shift))
            changed = True
    return msgspec.json.encode(fields) if changed else message.value


def _request_id(fields: dict[str, msgspec.Raw]) -> str | None:
    with suppress(KeyError, ValueError, msgspec.DecodeError):
        return str(msgspec.json.decode(fields["request_id"], type=str | int))
    return None


def _fields(value: bytes | None) -> dict[str, msgspec.Raw]:
    try:
        return msgspec.json.decode(value or b"", type=dict[str, msgspec.Raw])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}
