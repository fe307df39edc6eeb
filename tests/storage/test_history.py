import pyarrow as pa
import pytest

from adloom.schemas.codecs.log import CATALOG, IMPORTED
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions
from adloom.storage.data_dir import Storage
from adloom.storage.history import History, _whole_records
from adloom.storage.positions import FoldCache
from tests.archives import MINUTE, T, archive_ads, archive_events, click, logged_ad, new_project


def test_history_is_read_between_any_positions(tmp_path):
    settings = new_project(tmp_path)
    archive_ads(settings, [logged_ad("a", T), logged_ad("b", T)])
    for partition in (0, 1):
        archive_events(
            settings, partition, [click(T + n, value=10 * partition + n) for n in range(9)], per_file=4
        )
    history = History(Storage(settings), settings.attributes)

    ads, *events = history.between(Positions(1, (3,)), Positions(2, (6, 2)))
    assert (ads.kind, ads.partition, ads.end, ads.table["ad_id"].to_pylist()) == ("ads", CATALOG, 2, ["b"])
    found = [(each.partition, each.end, each.table["value"].to_pylist()) for each in events]
    assert found == [(0, 4, [3]), (0, 6, [4, 5]), (1, 2, [10, 11])]
    assert sum(len(batch.table) for batch in history.events()) == 18
    assert history.event_cursors((), "offset").keys() == {0, 1, IMPORTED}
    history.require(Positions(2, (9, 9)))
    with pytest.raises(AdloomError, match="let intake run"):
        history.require(Positions(2, (9, 10)))


def test_a_record_that_spans_row_groups_stays_whole():
    groups = [pa.table({"offset": offsets}) for offsets in ([0, 1], [1, 1], [1, 2], [3])]
    assert [table["offset"].to_pylist() for table in _whole_records(groups)] == [[0, 1, 1, 1, 1], [2], [3]]


def test_the_nearest_fold_behind_is_reused_and_the_oldest_makes_room():
    cache = FoldCache(3)
    for name, events in (("far", (1, 1)), ("near", (2, 2)), ("aside", (9, 0))):
        cache.put(name, Positions(0, events))
    assert cache.take(Positions(0, (3, 3))) == ("near", Positions(0, (2, 2)))
    cache.put("near", Positions(0, (3, 3)))
    assert cache.take(Positions(0, (9, 9), imports=(1,))) is None
    assert cache.take(Positions(0, (2, 2))) is None  # "far" made room


def test_a_backfill_starts_at_the_first_file_with_an_event_in_its_window(tmp_path):
    settings = new_project(tmp_path)
    archive_events(settings, 0, [click(T + minute * MINUTE) for minute in range(10)], per_file=2)
    early = [click(T), click(T), click(T + 9 * MINUTE, logged_at=T), click(T), click(T)]
    archive_events(settings, 1, early, per_file=2)
    history = History(Storage(settings), settings.attributes)

    def start(since, positions=(10, 5, 3)):
        return history.start_for_features(Positions(0, positions), since).events

    assert start(None) == start(T) == (0, 0, 0)
    assert start(T + 5 * MINUTE) == (4, 2, 0)
    assert start(T + 10 * MINUTE) == (10, 5, 0)
    assert start(T + 10 * MINUTE, (7, 5, 3)) == (7, 5, 0)  # the archive is ahead of this worker
