import random

import numpy as np
import pyarrow as pa

from adloom.kernels.hashing import hash_strings
from adloom.operators.tables import hash_index
from adloom.operators.tables.keys import KeyTable


def strings(keys):
    return pa.array(keys, pa.string())


def test_it_behaves_as_a_dict_through_inserts_removals_and_restores():
    rng = random.Random(0)
    universe = [None, "", *(f"k{i}é" * rng.randint(1, 9) for i in range(150))]
    table, held = KeyTable(), {}
    for _ in range(400):
        keys = rng.choices(universe, k=rng.randrange(40))
        if rng.random() < 0.5:
            for key, slot in zip(keys, table.insert(strings(keys)), strict=True):
                assert slot == (-1 if key is None else held.setdefault(key, slot))
        else:
            assert table.remove(strings(keys)).tolist() == [held.pop(key, -1) for key in keys]
        if rng.random() < 0.1:
            table = KeyTable.restore(table.snapshot())
        slots = table.lookup(strings(universe))
        assert slots.tolist() == [held.get(key, -1) for key in universe]
        assert table.take(slots).to_pylist() == [key if key in held else None for key in universe]
        assert table.slots().tolist() == sorted(held.values())
        assert len(table) == len(held)
    assert table.capacity < len(universe)


def test_a_restored_table_gives_out_the_same_slots():
    table = KeyTable()
    table.insert(strings(list("abcdef")))
    table.remove(strings(["e", "b"]))
    restored, new = KeyTable.restore(table.snapshot()), strings(list("xyz"))
    assert restored.lookup(strings(["a", "b"])).tolist() == [0, -1]
    assert restored.insert(new).tolist() == table.insert(new).tolist() == [1, 4, 6]


def test_keys_are_found_by_their_hash():
    table = KeyTable()
    table.insert(strings(["a", "b"]))
    assert table.lookup_hashes(hash_strings(strings(["b", "c"])).view(np.int64)).tolist() == [1, -1]


def test_churn_does_not_grow_the_table():
    table, sizes = KeyTable(), []
    for step in range(50):
        keys = strings([f"{step:03}-{i:03}" for i in range(100)])
        table.insert(keys)
        table.remove(keys)
        sizes.append(table.nbytes)
    assert sizes[-1] == sizes[5]


def test_a_large_index_is_rebuilt_a_little_at_each_insert_while_keys_come_and_go(monkeypatch):
    write, written = hash_index._write_entries, []
    monkeypatch.setattr(
        hash_index, "_write_entries", lambda *each: written.append(len(each[2])) or write(*each)
    )
    rng, table = np.random.default_rng(0), KeyTable()
    keys, held = pa.array(np.arange(600_000)).cast(pa.string()), np.full(600_000, -1)
    for start in range(0, len(keys), 1000):
        held[start : start + 1000] = table.insert(keys[start : start + 1000])
        gone = np.unique(rng.integers(start + 1000, size=300))
        assert table.remove(keys.take(gone)).tolist() == held[gone].tolist()
        held[gone] = -1
    assert (table.lookup(keys) == held).all()
    assert sum(written) > 400_000 and max(written) <= hash_index._AT_ONCE // 2
