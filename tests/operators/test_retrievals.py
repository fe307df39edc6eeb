import msgspec
import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.retrievals import Retrieved
from adloom.operators.tables.keys import KeyTable


@pytest.mark.parametrize("count", [0, 1, 2, 300])
def test_the_record_holds_any_id_and_score(count):
    random, letters = np.random.default_rng(count), list('ab"\\\0\n\x1f\x7f,]} é€😀')
    ids = ["".join(letters[i] for i in random.integers(len(letters), size=size)) for size in range(count)]
    scores, table = (random.normal(size=count) ** 15).astype(np.float32), KeyTable()
    slots = table.insert(pa.array(ids, pa.string()))
    written = msgspec.json.encode(Retrieved(table.joined(slots), scores).to_json())
    expected = [{"ad_id": id_, "score": score} for id_, score in zip(ids, scores.tolist(), strict=True)]
    assert msgspec.json.decode(written) == expected
    assert table.texts(np.append(slots, -1)) == [*ids, None]
