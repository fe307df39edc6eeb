import pyarrow as pa
import pytest

from adloom.operators.early_stamps import EarlyStamps
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.attributes import Attributes
from tests.archives import MINUTE, T, logged_ad


def status_after(*batches):
    catalog, stamps = Catalog(Attributes()), EarlyStamps()
    for batch in batches:
        catalog.apply(stamps.amend("ads", pa.Table.from_pylist(batch, catalog.schema)))
    return catalog.table()["status"].to_pylist()


AHEAD = logged_ad("a", T, timestamp=T + 5 * MINUTE)


@pytest.mark.parametrize(("status", "left"), [("paused", ["paused"]), ("deleted", [])])
def test_a_message_with_no_time_beats_one_stamped_ahead(status, left):
    stop = logged_ad("a", T + 1, status=status)
    assert status_after([AHEAD], [stop]) == status_after([stop, AHEAD]) == left
    assert status_after([AHEAD], [stop], [logged_ad("a", T + 2)]) == ["active"]


def test_one_that_came_earlier_or_has_an_older_time_of_its_own_still_loses():
    assert status_after([AHEAD], [logged_ad("a", T - 1, status="paused")]) == ["active"]
    assert status_after([AHEAD], [logged_ad("a", T + 9, timestamp=T + MINUTE, status="paused")]) == ["active"]
