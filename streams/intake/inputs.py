"""Kafka messages in, checked rows and dead letters out."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter

import msgspec
import numpy as np
from confluent_kafka import Message

from adloom.schemas.codecs.decoder import Allowance, Decoded, Decoder, Refusal
from adloom.schemas.messages import DeadLetter, InputKind
from adloom.storage.clock import now_ms
from adloom.streams.intake import metrics
from adloom.streams.intake.writer import Writer

# A small message may unpack to many rows, or wait for the registry, so a batch is cut short here.
_ALLOWANCE = Allowance(size=16 << 20, seconds=5)
# In base64, and with its key, this much still fits a record.
MAX_DEAD_LETTER_BYTES = 2 << 20
_MAX_ROW_KEY_BYTES = 1 << 10  # in the dead letter of one row, since each of its message's rows may have one


def decode_messages(decoder: Decoder, kind: InputKind, messages: Sequence[Message]) -> Decoded:
    count = len(messages)
    received_at = np.fromiter(map(itemgetter(1), map(Message.timestamp, messages)), np.int64, count)
    received_at[received_at <= 0] = now_ms()  # very old producers send no time
    return decoder.decode(
        kind,
        list(map(Message.value, messages)),
        received_at,
        keys=None if kind == "events" else list(map(Message.key, messages)),
        partitions=map(Message.partition, messages),
        offsets=map(Message.offset, messages),
        allowance=_ALLOWANCE,
    )


def send_dead_letters(
    writer: Writer, topic: str, messages: Sequence[Message], refusals: list[Refusal]
) -> None:
    for refusal in refusals:
        message, reason = messages[refusal.index], refusal.reason
        key, value = message.key(), refusal.value
        if key and len(key) > _MAX_ROW_KEY_BYTES and value != message.value():
            key = key[:_MAX_ROW_KEY_BYTES]
        if max(len(key or b""), len(value or b"")) > MAX_DEAD_LETTER_BYTES:
            key, value = key and key[:MAX_DEAD_LETTER_BYTES], value and value[:MAX_DEAD_LETTER_BYTES]
            reason += f" Only its first {MAX_DEAD_LETTER_BYTES} bytes are kept here."
        letter = DeadLetter(
            str(message.topic()), message.partition() or 0, message.offset() or 0, reason, key, value
        )
        writer.send(topic, msgspec.json.encode(letter))


def count_input(kind: InputKind, messages: int, refusals: list[Refusal]) -> None:
    metrics.MESSAGES.labels(kind).inc(messages)
    for code, count in Counter(refusal.code for refusal in refusals).items():
        metrics.DEAD_LETTERS.labels(kind, code).inc(count)
