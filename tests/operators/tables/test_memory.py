import numpy as np

from adloom.operators.tables.memory import growable, grown, resized


def test_an_array_grows_in_place_and_a_view_of_it_is_copied():
    array = grown(np.ones(10, np.int64), 100)
    array[:] = 1
    longer = grown(array, 150, unit=64)
    assert np.shares_memory(array, longer) and longer.tolist() == [1] * 100 + [0] * 92
    assert grown(array[:5], 7).tolist() == [1] * 5 + [0] * 2
    assert grown(longer, 10_000).sum() == 100


def test_a_large_array_never_moves():
    for array in (growable(np.arange(10_000)), grown(np.arange(10), 10_000)):
        longer = grown(array, 10**9)
        assert longer.ctypes.data == array.ctypes.data
        assert (longer[9], longer[-1]) == (9, 0)


def test_an_array_that_is_cut_and_grown_again_keeps_its_rows_and_gains_zeros():
    array = resized(np.ones((3, 2), np.int64), 100_000)
    array[:50_001] = 1
    again = resized(resized(array, 50_001), 200_000)
    assert again.ctypes.data == array.ctypes.data
    assert (again[:50_001] == 1).all() and not again[50_001:].any()
    assert resized(again, 2).tolist() == [[1, 1], [1, 1]]


def test_columns_of_one_width_reach_new_huge_pages_at_different_rows():
    columns = [grown(np.zeros(1, np.int64), 100_000) for _ in range(20)]
    assert len({column.ctypes.data % 2**21 for column in columns}) > 15
