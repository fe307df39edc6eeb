"""A recording: JSON Lines of input messages in order of arrival."""

import base64
import codecs
import gzip
import json
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from adloom.schemas.errors import AdloomError, UsageError, quoted
from adloom.schemas.text import marked_encoding, open_text
from adloom.schemas.times import parse_time

# Messages that arrived in the same millisecond are recorded in this order.
INPUT_TOPICS = ("ads", "campaigns", "events", "requests")

Recording = str | Path | Iterable[Mapping[str, Any]]

_NOT_JSON = (ValueError, msgspec.DecodeError, RecursionError)


class Recorded(NamedTuple):
    """One line of a recording. With no time of its own, it arrived at the latest time so far."""

    line: int
    topic: str
    value: bytes | None
    key: bytes | None = None
    arrived_at: int | None = None
    error: str | None = None  # why the line is not a message at all; `value` is then the whole line


class _Line(msgspec.Struct):
    """A line as it is written."""

    topic: str
    value: msgspec.Raw = msgspec.Raw()
    value_base64: bytes | None = None
    key: str | int | None = None
    key_base64: bytes | None = None
    arrived_at: int | float | str | None = None


class _Stamped(msgspec.Struct):
    """The timestamp of any message."""

    timestamp: int | float | str | None = None


_line_decoder = msgspec.json.Decoder(_Line)
_stamp_decoder = msgspec.json.Decoder(_Stamped)


def read_recording(recording: Recording) -> Iterator[Recorded]:
    """The messages of a file ("-" is standard input; gzip is unpacked), or of dicts shaped like its lines."""
    lines = (
        _file_lines(recording) if isinstance(recording, str | Path) else map(msgspec.json.encode, recording)
    )
    count = messages = 0
    for number, line in enumerate(lines, start=1):
        if (line := line.removeprefix(codecs.BOM_UTF8).strip()) and not line.startswith(b"//"):
            count += 1
            try:
                yield _parse(number, line)
                messages += 1
            except (AdloomError, *_NOT_JSON) as error:
                reason = str(error) if isinstance(error, AdloomError) else _not_a_message(error)
                yield Recorded(number, "recording", line, error=reason)
    if count and not messages and isinstance(recording, str | Path):
        raise AdloomError(f"no line of {recording} is a message; of the last, {reason}")


def encode_line(topic: str, value: bytes | None, key: bytes | None, arrived_at: int) -> bytes:
    """A message as a line. What is not JSON, or for a key not text, is kept as base64."""
    fields: dict[str, Any] = {"topic": topic, "arrived_at": arrived_at}
    if key is not None:
        try:
            fields["key"] = key.decode()
        except UnicodeDecodeError:
            fields["key_base64"] = base64.b64encode(key).decode()
    if value is None:
        fields["value"] = None
    elif _is_json(value):
        # JSON has line breaks only between its tokens.
        fields["value"] = msgspec.Raw(value.replace(b"\n", b" ").replace(b"\r", b" "))
    else:
        fields["value_base64"] = base64.b64encode(value).decode()
    return msgspec.json.encode(fields) + b"\n"


def own_time(value: bytes | None) -> int | None:
    """A message's `timestamp`, where it has a sound one."""
    with suppress(AdloomError, *_NOT_JSON):
        stamp = _stamp_decoder.decode(value or b"").timestamp
        return None if stamp is None else parse_time(stamp)
    return None


def _file_lines(path: str | Path) -> Iterator[bytes]:
    """Lines in UTF-8, however they end. Bytes that are not UTF-8 stay as they are, for intake to judge."""
    try:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            text = open_text(file, marked_encoding(file.peek(4)), "surrogateescape")
            stack.callback(text.detach)  # or it would close standard input
            yield from (line.encode(errors="surrogateescape") for line in text)
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist; make a recording with `adloom record {path}`.") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise AdloomError(f"cannot read {path} ({error}); check the file.") from None


def _parse(number: int, line: bytes) -> Recorded:
    try:
        fields = _line_decoder.decode(line)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        fields = _parse_leniently(line)
    topic = fields.topic.rpartition(".")[2].strip().lower()
    if topic not in INPUT_TOPICS:
        raise AdloomError(f"{quoted(fields.topic)} is not an input topic; use {', '.join(INPUT_TOPICS)}.")
    value = fields.value_base64
    if value is None:
        if not fields.value:
            raise AdloomError('it has no "value"; give the message, or null for a tombstone.')
        value = None if bytes(fields.value) == b"null" else bytes(fields.value)
    key = fields.key_base64 if fields.key is None else str(fields.key).encode()
    arrived_at = own_time(value) if fields.arrived_at is None else parse_time(fields.arrived_at)
    return Recorded(number, topic, value, key, arrived_at)


def _parse_leniently(line: bytes) -> _Line:
    """Python writes NaN into JSON. Whether a message may hold one is for intake's checks to say."""
    fields = msgspec.convert(json.loads(line), dict[str, Any])
    value = msgspec.Raw(json.dumps(fields.pop("value")).encode()) if "value" in fields else msgspec.Raw()
    parsed = msgspec.convert(fields, _Line)
    parsed.value = value
    if parsed.arrived_at is None:
        with suppress(*_NOT_JSON):
            parsed.arrived_at = own_time(msgspec.json.encode(json.loads(bytes(value))))
    return parsed


def _not_a_message(error: Exception) -> str:
    return f'it is not a recorded message ({error}); write {{"topic": "events", "value": {{...}}}}.'


def _is_json(value: bytes) -> bool:
    try:
        return msgspec.json.decode(value) is not None
    except _NOT_JSON:
        return False
