"""Messages of a few kilobytes that stand for gigabytes are refused quickly, and in little memory."""

import json
import pickle
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.decoder import Allowance, Decoder
from tests.schemas.codecs import registry_server as registry

T = 1767268800000
CAPPED = """
import json, pickle, resource, sys, time
import psutil
from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.settings.intake import IntakeSettings

url, warm_up, messages = pickle.load(sys.stdin.buffer)
decoder = Decoder(Attributes(), IntakeSettings(schema_registry={"url": url}))
decoder.decode("ads", warm_up, 1)
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (500 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
refusals = {name: decoder.decode("ads", [data], 1).refusals for name, data in messages.items()}
print(json.dumps({name: [each.code for each in found] for name, found in refusals.items()}))
"""


def ipc(*columns, new=pa.ipc.new_stream, name="ad_id", **options):
    """A message with a batch for each column."""
    sink, batches = pa.BufferOutputStream(), [pa.record_batch({name: column}) for column in columns]
    with new(sink, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def zeros(size):
    """One value of so many bytes, which take no memory until they are written."""
    offsets = pa.py_buffer(np.array([0, size], np.int32))
    return pa.Array.from_buffers(pa.string(), 1, [None, offsets, pa.py_buffer(np.zeros(size, np.uint8))])


def arrow_bombs():
    text, firsts = pa.array(["x" * 100_000]), np.zeros(50_000, np.int32)
    shared = pa.DictionaryArray.from_arrays(firsts, text)
    _, view, held = text.cast(pa.string_view()).buffers()
    views = [None, pa.py_buffer(view.to_pybytes() * 50_000), held]
    growing = pa.concat_arrays([zeros(30 << 20), pa.array(list(map(str, range(20))))])
    deltas = [pa.DictionaryArray.from_arrays([n], growing[: n + 1]) for n in range(1, 20)]
    nulls = pa.Array.from_buffers(pa.null(), 2**30, [None])
    return {
        "dictionary": ipc(pa.DictionaryArray.from_arrays(firsts[:256], zeros(60 << 20)), compression="zstd"),
        "zstd": ipc(zeros(600 << 20), compression="zstd"),
        "lz4": ipc(zeros(100 << 20), compression="lz4"),
        "file": ipc(zeros(600 << 20), new=pa.ipc.new_file, compression="zstd"),
        "many batches": ipc(*[zeros(30 << 20)] * 20, compression="zstd"),
        "deltas": ipc(*deltas, compression="zstd", emit_dictionary_deltas=True),
        "runs": ipc(pa.RunEndEncodedArray.from_arrays([50_000], text)),
        "views": ipc(pa.Array.from_buffers(pa.string_view(), 50_000, views)),
        "list views": ipc(pa.ListViewArray.from_arrays(firsts, firsts + 1, text)),
        "dense union": ipc(pa.UnionArray.from_dense(pa.array(firsts, pa.int8()), pa.array(firsts), [text])),
        "nulls": ipc(pa.ListArray.from_arrays([0, 2**30], nulls)),
        "in a list": ipc(pa.ListArray.from_arrays([0, 50_000], shared)),
        "in a fixed list": ipc(pa.FixedSizeListArray.from_arrays(shared, 50_000)),
        "in a map": ipc(pa.MapArray.from_arrays(np.arange(50_001), pa.repeat("k", 50_000), shared)),
        "in a struct": ipc(pa.StructArray.from_arrays([shared], ["a"])),
        "a long name": ipc(pa.nulls(50_000), name="x" * 100_000),
    }


def long(number):
    number, data = number << 1, b""
    while number > 0x7F:
        number, data = number >> 7, data + bytes([number & 0x7F | 0x80])
    return data + bytes([number])


def avro_bombs():
    def record(name, *types):
        return {
            "type": "record",
            "name": name,
            "fields": [{"name": f"f{n}", "type": t} for n, t in enumerate(types)],
        }

    doubling = record("r0", "null")
    for level in range(1, 40):
        doubling = record(f"r{level}", doubling, f"r{level - 1}")
    symbol = {"type": "enum", "name": "e", "symbols": ["x" * 50_000]}
    return {
        "avro nulls": ({"type": "array", "items": "null"}, long(2**50) + b"\0"),
        "avro empty records": ({"type": "array", "items": record("r")}, long(2**50) + b"\0"),
        "avro symbols": ({"type": "array", "items": symbol}, long(100_000) + bytes(100_001)),
        "avro depth": (record("r", ["null", "r"]), b"\2" * 200_000 + b"\0"),
        "avro doubling": (doubling, b""),
        "avro decimal": (
            {"type": "bytes", "logicalType": "decimal", "precision": 9},
            long(200_000) + b"1" * 200_000,
        ),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts mappings against the limit.")
def test_each_way_to_swell_is_a_size_refusal_under_a_cap_on_memory_and_time(monkeypatch):
    messages = arrow_bombs()
    for number, (name, (schema, payload)) in enumerate(avro_bombs().items(), 100):
        monkeypatch.setitem(registry.ANSWERS, f"/schemas/ids/{number}", {"schema": json.dumps(schema)})
        messages[name] = number.to_bytes(5, "big") + payload
    assert max(map(len, messages.values())) < 1 << 20
    with registry.registry_server() as server:
        job = server.url, [ipc(pa.array(["a"]), compression="zstd"), b"\0\0\0\0\3\2a"], messages
        done = subprocess.run([sys.executable, "-c", CAPPED], input=pickle.dumps(job), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == {name: ["size"] for name in messages}


def every_layout():
    texts, numbers = pa.array(["a", None, "c"]), pa.array([0, 1, 2], pa.int32())
    layouts = {
        "dictionary": texts.dictionary_encode(),
        "runs": pa.RunEndEncodedArray.from_arrays([1, 2, 3], texts),
        "view": texts.cast(pa.string_view()),
        "large": pa.array([["a"], None, []], pa.large_list(pa.large_string())),
        "list_view": pa.ListViewArray.from_arrays(numbers, [1, 1, 1], texts),
        "fixed": pa.FixedSizeListArray.from_arrays(numbers, 1),
        "map": pa.array([{"k": 1}, None, {}], pa.map_(pa.string(), pa.int8())),
        "dense": pa.UnionArray.from_dense(pa.array([0, 1, 0], pa.int8()), numbers, [texts, numbers]),
        "sparse": pa.UnionArray.from_sparse(pa.array([0, 1, 0], pa.int8()), [texts, numbers]),
        "json": pa.array(["1", "2", None], pa.json_()),
        "none": pa.nulls(3),
    }
    return pa.record_batch({"ad_id": numbers, "attributes": pa.record_batch(layouts).to_struct_array()})


def written(batch, new, compression):
    sink = pa.BufferOutputStream()
    with new(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        for part in (batch, batch[:0], batch[1:]):
            writer.write_batch(part)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_a_small_batch_is_read_in_every_layout_and_a_damaged_one_raises_nothing(new, compression):
    batch, decoder, draw = every_layout(), Decoder(Attributes()), random.Random(0)
    data = written(batch, new, compression)
    expected = batch["attributes"].to_pylist(maps_as_pydicts="strict")
    found = decoder.decode("ads", [data], T).table["ad_extra"].to_pylist()
    assert list(map(json.loads, found)) == expected + expected[1:]

    places = [draw.randrange(6, len(data)) for _ in range(300)]
    damaged = [data[:at] + draw.randbytes(1) + data[at + 1 :] for at in places]
    assert {"format"} <= {refusal.code for refusal in decoder.decode("ads", damaged, T).refusals}


def test_decoding_ends_where_its_allowance_does():
    rows = pa.record_batch({"type": ["click"] * 100, "user_id": ["arrow"] * 100})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    values, decoder = (
        [b'{"type":"click","user_id":"plain"}', sink.getvalue().to_pybytes()] * 4,
        Decoder(Attributes()),
    )
    whole = decoder.decode("events", values, T)
    for allowance, count in [(Allowance(size=5000), 4), (Allowance(seconds=-1), 2)]:
        part = decoder.decode("events", values, T, allowance=allowance)
        assert (part.count, part.table) == (count, whole.table[: count // 2 * 101])
