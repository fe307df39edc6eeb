import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from adloom.kernels.arrays import list_array, list_bounds, null_mask, number_array

LISTS = st.lists(st.none() | st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=30)


@settings(derandomize=True, deadline=None)
@given(LISTS, st.integers(0, 29))
def test_a_slice_of_lists_comes_apart_and_together_again(values, start):
    start %= len(values)
    lists = pa.array(values, pa.list_(pa.int64()))[start:]
    assert null_mask(lists).tolist() == [value is None for value in values[start:]]
    assert list_array(list_bounds(lists), lists.values, ~null_mask(lists)).equals(lists)


def test_numbers_and_flags_keep_their_nulls():
    valid = np.array([True, False, True])
    assert number_array(pa.int64(), np.array([1, 2, 3]), valid).to_pylist() == [1, None, 3]
    assert number_array(pa.bool_(), np.array([True, True, False]), valid).to_pylist() == [True, None, False]
