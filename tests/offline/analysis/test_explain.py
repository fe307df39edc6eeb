"""Which of a request id's results is explained."""

import pyarrow as pa
import pytest

from adloom.offline.analysis.explain import find_result
from adloom.schemas.messages import Counts, Positions, ReleaseNumbers, Result
from adloom.schemas.settings import Settings
from adloom.schemas.tables import RESULT_SCHEMA
from adloom.storage.archive import Archive, with_place
from adloom.storage.data_dir import Storage
from adloom.streams.kafka.archive_rows import _result_row
from tests.archives import T

OK, EXPIRED, DEGRADED = {}, {"status": "expired"}, {"degraded": True}


@pytest.mark.parametrize(
    ("results", "chosen"),
    [
        ([OK, OK], 1),
        ([OK, EXPIRED], 0),
        ([OK, DEGRADED, EXPIRED], 0),
        ([EXPIRED, DEGRADED, EXPIRED], 1),
        ([OK, EXPIRED | {"request": {"user_id": "another"}}], 1),
    ],
)
def test_a_repeat_does_not_hide_a_fuller_result(tmp_path, results, chosen):
    common = {
        "request_id": "r",
        "user_id": "u",
        "status": "ok",
        "model_version": "v",
        "releases": ReleaseNumbers(1, 0, 1),
        "positions": Positions(0, (0,)),
        "request": {"user_id": "u"},
        "counts": Counts(),
        "ads": [],
    }
    rows = [_result_row(Result(timestamp=T + n, **common | each)) for n, each in enumerate(results)]
    archive = Archive(Storage(Settings(data_dir=str(tmp_path))))
    table = with_place(pa.Table.from_pylist(rows, RESULT_SCHEMA), 0, range(len(rows)))
    archive.write("results", 0, 0, len(rows), table, T)
    assert find_result(archive, "r").timestamp == T + chosen
