import numpy as np
import pyarrow as pa
import pytest
import torch

from adloom.kernels.hashing import hash_string
from adloom.models.inputs.columns import ColumnReader, seed_of
from adloom.models.inputs.encoder_builder import MAX_WIDTH, FrequentKeys
from adloom.models.inputs.fields import Field, field_of
from adloom.models.nn.layers import FieldPool
from adloom.schemas.rows import ArrowRows


def test_lists_share_embeddings_with_the_column_they_repeat(encoder):
    request = pa.table({"feature__recent": [["ad3", "unseen", "ad1"]], "feature__tags": [["tag2"]]})
    ads = encoder.encode(pa.table({"ad_id": ["ad3", "ad1"], "ad__tags": [["tag2"], ["ad3"]]}), "ad")
    asked = encoder.encode(request, "request")
    assert ads.ids[:, 0].min() > 0
    assert asked.history[0].tolist() == [ads.ids[0, 0], 0, ads.ids[1, 0], 0, 0]
    assert asked.ids[0, 1] == ads.ids[0, 1] > 0
    assert ads.ids[1, 1] == 0  # an ad's id is not a tag


def test_slices_and_chunks_encode_like_the_whole(rows, encoder):
    pieces = pa.concat_tables([rows.slice(7, 20), rows.slice(27, 0), rows.slice(27, 30)])
    for side in ("request", "ad", "pair"):
        whole = encoder.encode(rows, side).take(slice(7, 57))
        torch.testing.assert_close(encoder.encode(pieces, side), whole, equal_nan=True)
        for row in range(50):
            alone = encoder.encode(rows.slice(7 + row, 1), side)
            torch.testing.assert_close(alone, whole.take(slice(row, row + 1)), equal_nan=True)


def test_extreme_and_missing_numbers_stay_bounded(encoder):
    table = pa.table({"ad__price": [None, float("nan"), float("inf"), -1e300, 1e300, 0.0]})
    dense = encoder.scaler("ad").dense(encoder.encode(table, "ad"))
    assert dense.abs().max() <= 1
    assert torch.equal(dense[0], dense[1])
    assert not torch.equal(dense[0], dense[3])


def test_numbers_of_any_type_are_read_and_one_that_became_text_is_missing(encoder):
    def read(values):
        return encoder.encode(pa.table({"ad__price": values}), "ad").numbers[:, 0].nan_to_num(-1).tolist()

    assert read([True, None, False]) == read([1, None, 0]) == [1, -1, 0]
    assert read(["cheap", None]) == [-1, -1]


def test_a_mostly_zero_count_keeps_its_other_values_apart(builder):
    table = pa.table({"ad_id": ["a"] * 1000, "count": [0] * 960 + [1, 2, 3, 4] * 10})
    encoder = builder(table, [field_of("ad_id", "ad", "string"), field_of("count", "pair", "int")])
    codes = encoder.scaler("pair").dense(encoder.encode(table, "pair"))
    assert len(codes.unique(dim=0)) == 5


def test_a_vectors_constant_dimension_is_ignored(builder):
    table = pa.table({"ad_id": ["a"] * 1000, "v": [[i % 7, 0.1] for i in range(1000)]})
    encoder = builder(table, [field_of("ad_id", "ad", "string"), field_of("v", "ad", "float[2]")])
    assert (encoder.scaler("ad").vector_scale > 0).tolist() == [True, False]


@pytest.mark.parametrize(("outlier", "count"), [(1e6, 1), (-1e30, 1), (np.inf, 1), (1e6, 500)])
def test_outliers_leave_the_other_rows_inputs_as_they_were(builder, outlier, count):
    random = np.random.default_rng(0)
    clean = np.c_[random.normal(size=(12_000, 3)), random.random(12_000) < 0.05]
    fields = [
        field_of("ad_id", "ad", "string"),
        field_of("v", "ad", "float[4]"),
        field_of("n", "ad", "float"),
    ]

    def table(values):
        return pa.table({"ad_id": ["a"] * len(values), "v": values.tolist(), "n": values[:, 0]})

    def inputs(trained_on):
        encoder = builder(table(trained_on), fields)
        return encoder.scaler("ad").dense(encoder.encode(table(clean), "ad"))

    spoilt = np.r_[clean, np.full((count, 4), outlier)]
    sparse = slice(None) if count == 1 else slice(-1)  # there the many outliers are half of all that is set
    torch.testing.assert_close(inputs(spoilt)[:, sparse], inputs(clean)[:, sparse], atol=0.05, rtol=0)


def test_long_lists_are_cut_and_the_vocabulary_is_bounded(builder):
    table = pa.table({"ad_id": [f"ad{i}" for i in range(500)], "tags": [[str(i) for i in range(90)]] * 500})
    encoder = builder(
        table, [field_of("ad_id", "ad", "string"), field_of("tags", "ad", "string[]")], max_ids=100
    )
    assert encoder.fields[1].width == MAX_WIDTH["id"]
    assert encoder.ids == 100
    assert (encoder.encode(table, "ad").ids[:, 0] > 0).sum() == encoder.ads


def test_frequent_keys_outlast_a_flood_of_rare_ones():
    counts = FrequentKeys(limit=10)
    for round_ in range(1, 50):
        counts.add(np.concatenate([[1, 1, 2, 2, 2], 1000 * round_ + np.arange(100)]))
        assert len(counts.keys) <= 40
    assert counts.most_frequent(10, min_count=2).tolist() == [2, 1]


def test_pooling_is_the_mean_of_each_fields_known_ids(rows, encoder):
    fields = [field for field in encoder.fields if field.side == "ad" and field.has_ids]
    table, ids = torch.randn(encoder.ids + 1, 4), encoder.encode(rows, "ad").ids[:50].long()
    for row, tokens in zip(ids, FieldPool(fields)(table, ids), strict=True):
        for own, token in zip(row.split([field.width for field in fields]), tokens, strict=True):
            torch.testing.assert_close(token, table[own[own > 0]].mean(0).nan_to_num())


@pytest.mark.parametrize(
    "type_",
    [pa.string(), pa.large_string(), pa.int32(), pa.int64(), pa.uint8(), pa.float32(), pa.float64()],
)
@pytest.mark.parametrize("list_of", [None, pa.list_, pa.large_list])
def test_columns_are_read_as_plain_python_reads_them(type_, list_of):
    random, is_text = np.random.default_rng(0), type_ in (pa.string(), pa.large_string())

    def item():
        number = int(random.integers(99))
        return None if number < 20 else "é" * (number % 23) if is_text else number

    def value():
        return [item() for _ in range(random.integers(6))] if random.random() > 0.2 else None

    values = [value() if list_of else item() for _ in range(60)]
    column = pa.array(values, list_of(type_) if list_of else type_)
    table = pa.table({"x": pa.chunked_array([column[3:20], column[20:20], column[20:]])})
    width = 3 if list_of else 1
    fields = [
        Field("x", "ad", "id", width, "x"),
        Field("gone", "ad", "id", 2, "x"),
        Field("x", "ad", "number", width),
    ]
    keys, floats = ColumnReader(fields).read(ArrowRows(table))

    padded = [([*((each or []) if list_of else [each])] + [None] * width)[:width] for each in values[3:]]
    hashes = [[0 if v is None else hash_string(str(v), seed_of("x")) for v in row] + [0, 0] for row in padded]
    assert keys.view(np.uint64).tolist() == hashes
    np.testing.assert_equal(floats, np.nan if is_text else np.array(padded, np.float32))
