import gzip
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from adloom.schemas.errors import AdloomError, UsageError
from adloom.streams.playback.recording import encode_line, read_recording
from tests.archives import T


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")

    def read(data, name="recording.jsonl"):
        (folder / name).write_bytes(data)
        return list(read_recording(folder / name))

    return read


@given(value=st.none() | st.binary(), key=st.none() | st.binary())
@example(value=b"", key=b"")
@example(value=b"null", key=b"\xff")
@example(value=b'{"ad_id": 9007199254740993, "value": 1.10}{}', key=None)
@example(value=b'{"ad_id": 9007199254740993, "value": 1.10}', key=None)
def test_any_message_comes_back_as_it_was(read, value, key):
    (message,) = read(encode_line("events", value, key, T))
    assert (message.topic, message.key, message.arrived_at) == ("events", key, T)
    assert message.value == value or json.loads(message.value) == json.loads(value)


def test_a_pretty_printed_message_stays_on_one_line(read):
    (message,) = read(encode_line("ads", b'{\r\n  "ad_id": "a\\nb"\n}\n', None, T))
    assert json.loads(message.value) == {"ad_id": "a\nb"}


def test_arrival_is_the_lines_or_else_the_values_sound_timestamp():
    values = [{"timestamp": "2026-01-01T17:30:00+05:30"}, {"timestamp": T // 1000}, {}, None, [1]]
    lines = [{"topic": "adloom.events", "value": value} for value in values]
    lines.append({"topic": "events", "value": {"timestamp": T}, "arrived_at": T + 5})
    assert [message.arrived_at for message in read_recording(lines)] == [T, None, None, None, None, T + 5]


def test_pythons_nan_reaches_intake(read):
    line = {"topic": "events", "value": {"value": float("nan"), "timestamp": T}}
    (message,) = read(json.dumps(line).encode())
    assert (message.error, message.arrived_at) == (None, T) and b"NaN" in message.value


def test_a_line_that_is_no_message_is_named_and_kept(read):
    bad = [b"{", b"[1]", b"\xff", b'{"topic": "results", "value": 1}', b'{"topic": "ads"}', b"[" * 100_000]
    bad.append(b'{"topic": "ads", "value": {}, "arrived_at": "soon"}')
    *refused, good = read(b"\r\n\n".join([*bad, b'{"topic": "ads", "key": 7, "value": null}']))
    assert [(each.line, each.value) for each in refused] == list(zip(range(1, 14, 2), bad, strict=True))
    assert all(each.error for each in refused)
    assert (good.key, good.value, good.error) == (b"7", None, None)


def test_compressed_cut_and_missing_files(read, tmp_path):
    packed = gzip.compress(b"\xef\xbb\xbf" + encode_line("ads", b"{}", None, T))
    assert [message.value for message in read(packed, "a.jsonl.gz")] == [b"{}"]
    with pytest.raises(AdloomError, match="cannot read"):
        read(packed[:-9], "a.jsonl.gz")
    with pytest.raises(UsageError, match="does not exist"):
        list(read_recording(tmp_path / "none"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: f"{text}// the end".encode(),
        lambda text: text.replace("ads", " ADS").encode(),
    ],
)
def test_a_recording_reads_the_same_however_it_was_saved(read, save):
    text = '{"topic": "ads", "value": {"ad_id": "é"}}\n' * 2
    assert read(save(text)) == read(text.encode())
