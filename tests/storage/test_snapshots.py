import os
import tracemalloc

import numpy as np
import pytest

from adloom.schemas.messages import Positions
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import Header, keep_base, read_snapshots, write_snapshot


def write(storage, time, **header):
    header = Header(log_uuid="log", positions=Positions(0, (time,)), timestamp=time, **header)
    return write_snapshot(storage, header, {"part/values": np.arange(1000) + time})


def times(storage):
    return [snapshot.header.timestamp for snapshot in read_snapshots(storage)]


def flip(data):
    return data[:4000] + bytes([data[4000] ^ 1]) + data[4001:]


@pytest.mark.parametrize("damage", [flip, lambda data: data[:-100], lambda data: b"", lambda data: b"text"])
def test_a_damaged_snapshot_gives_way_to_the_one_before(tmp_path, damage):
    storage = Storage(tmp_path)
    write(storage, 1)
    path = write(storage, 2)
    storage.write(path, damage(storage.read(path)))
    (snapshot,) = read_snapshots(storage)
    assert snapshot.arrays["part/values"].tolist() == list(range(1, 1001))


def test_a_newer_format_is_passed_over(tmp_path):
    write(Storage(tmp_path), 1, format=2)
    assert times(Storage(tmp_path)) == []


def test_pruning_spares_the_base(tmp_path):
    storage = Storage(tmp_path)
    assert keep_base(storage) is None
    write(storage, 1)
    assert keep_base(storage) == Positions(0, (1,))
    for time in range(2, 8):
        write(storage, time)
    assert times(storage) == [7, 6, 5, 1]


def test_a_killed_writers_draft_is_deleted_once_it_is_old(tmp_path):
    old, recent = (tmp_path / "archive" / f".{digit * 32}.tmp" for digit in "01")
    old.parent.mkdir()
    for draft in (old, recent):
        draft.touch()
    os.utime(old, (0, 0))
    write_snapshot(Storage(tmp_path), Header(log_uuid="u", positions=Positions(), timestamp=1), {})
    assert (old.exists(), recent.exists()) == (False, True)


def test_arrays_of_any_shape_are_written_with_no_copy_and_come_back(tmp_path):
    large = np.arange(4_000_000).reshape(4, -1)
    arrays = {
        "large": large,
        "strided": large[:, :9:2],
        "columns_first": np.asfortranarray(large[:, :3]),
        "empty": np.zeros((0, 3), np.float32),
        "flags": np.array([True, False]),
        "scalar": np.array(7),
    }
    storage = Storage(tmp_path)
    tracemalloc.start()
    write_snapshot(storage, Header(log_uuid="u", positions=Positions(), timestamp=1), arrays)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < large.nbytes / 10
    (snapshot,) = read_snapshots(storage)
    assert snapshot.arrays.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(snapshot.arrays[name], array, strict=True)
