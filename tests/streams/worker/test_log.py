import pyarrow as pa

from adloom.schemas.codecs.log import CATALOG, MAX_CATALOG_BYTES, LogBatch
from adloom.streams.worker.log import _merged


def test_records_of_ads_are_merged_only_up_to_a_records_bytes():
    def merged(length):
        ad = pa.table({"targeting": ["x" * length]})
        records = (LogBatch("ads", CATALOG, end, ad) for end in range(1, 7))
        return [(len(each.table), each.ends[CATALOG]) for each in _merged(records)]

    assert merged(10) == [(6, 6)]
    assert merged(MAX_CATALOG_BYTES // 3) == [(2, 2), (2, 4), (2, 6)]
    assert merged(2 * MAX_CATALOG_BYTES) == [(1, end) for end in range(1, 7)]
