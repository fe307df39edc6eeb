import gc
import tempfile
import threading

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adloom.offline.importing import import_files
from adloom.schemas.attributes import Attributes
from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions
from adloom.schemas.settings import Settings
from adloom.schemas.settings.intake import ArchiveSettings
from adloom.schemas.tables import conform, event_schema
from adloom.storage.archive import Archive, with_place
from adloom.storage.archive.compaction import compact
from adloom.storage.archive.files import ArchiveFile, choose_cover, superseded
from adloom.storage.archive.pending import Pending
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import Header, has_base, write_snapshot
from adloom.streams.intake.compactor import Compactor

T = 1767268800000
DAY = 86_400_000


@pytest.fixture
def archive(tmp_path):
    return Archive(Storage(tmp_path))


def record(offset, time=T):
    return with_place(pa.table({"value": [offset, -offset], "logged_at": [time] * 2}), 0, offset)


def write(archive, start, end, time=T, dataset="events"):
    table = pa.concat_tables(record(offset, time) for offset in range(start, end))
    archive.write(dataset, 0, start, end, table, time)


def places(tables):
    return [(row["offset"], row["row"]) for table in tables for row in table.to_pylist()]


def every_place(start, end):
    return [(offset, row) for offset in range(start, end) for row in (0, 1)]


def ranges(archive, dataset="events"):
    return sorted((file.start, file.end) for file in archive.all_files(dataset))


def tidy(archive, now=T, datasets=("events",), **settings):
    keeper = Compactor(
        archive, ArchiveSettings(**settings), lambda: [(dataset, 0) for dataset in datasets], lambda *_: None
    )
    keeper.tidy(now, threading.Event(), grace_s=0)


@given(st.sets(st.tuples(st.integers(0, 1), st.integers(0, 12), st.integers(1, 6))))
def test_a_cover_has_each_offset_once_before_and_after_deletion(shapes):
    files = [ArchiveFile(str(shape), shape[0], shape[1], sum(shape[1:]), "") for shape in shapes]
    expected = sorted({(f.partition, offset) for f in files for offset in range(f.start, f.end)})
    for held in (files, set(files) - set(superseded(files))):
        cover = choose_cover(held)
        assert [(f.partition, offset) for f in cover for offset in range(f.start, f.end)] == expected


@given(st.lists(st.sampled_from(["first", "second", "merge", "tidy"]), max_size=10), st.randoms())
def test_rival_writers_and_compactions_cut_short_leave_each_row_once(steps, draw):
    with tempfile.TemporaryDirectory() as folder:
        archive, reached = Archive(Storage(folder)), {"first": 0, "second": 0}
        for step in steps:
            if step == "merge":
                list(compact(archive, "events", archive.files("events"), T + DAY))
            elif step == "tidy":
                tidy(archive, T + DAY)
            else:
                start = reached[step]
                reached[step] += draw.randint(1, 4)
                write(archive, start, reached[step])
        end = max(reached.values())
        assert places(archive.read("events", 0)) == every_place(0, end)
        assert places(archive.read("events", 0, end // 3, end // 2)) == every_place(end // 3, end // 2)


def test_a_read_outlives_the_compaction_of_its_files(archive):
    for offset in range(10):
        write(archive, offset, offset + 1)
    reading = archive.read("events", 0)
    first = [next(reading), next(reading)]
    tidy(archive)
    assert ranges(archive) == [(0, 10)]
    assert places([*first, *reading]) == every_place(0, 10)


def test_compaction_leaves_no_footers_for_the_garbage_collector(archive):
    def footers():
        return sum(type(each) is pq.FileMetaData for each in gc.get_objects())

    for offset in range(10):
        write(archive, offset, offset + 1)
    gc.collect()
    before = footers()
    gc.disable()
    try:
        tidy(archive)
        assert (ranges(archive), footers()) == ([(0, 10)], before)
    finally:
        gc.enable()


def test_compaction_keeps_few_files_and_never_crosses_a_date(archive):
    for offset in range(60):
        write(archive, offset, offset + 1, T + offset // 50 * DAY)
        tidy(archive, T + offset // 50 * DAY)
        assert len(ranges(archive)) <= 9
    assert ranges(archive)[0] == (0, 50)
    found = duckdb.execute(
        "SELECT date::TEXT, count(*) FROM read_parquet(?) GROUP BY 1 ORDER BY 1",
        [archive.storage.locate("archive/events/*/*.parquet")],
    )
    assert found.fetchall() == [("2026-01-01", 100), ("2026-01-02", 20)]


def test_an_attribute_declared_later_is_still_backfilled_after_compaction(archive):
    before, after = event_schema(Attributes()), event_schema(Attributes(ad={"tags": "string[]"}))
    for offset in range(4):
        row = {"ad_extra": '{"tags":["old"]}'} if offset < 2 else {"ad__tags": ["new"]}
        table = pa.Table.from_pylist([row], before if offset < 2 else after)
        archive.write("events", 0, offset, offset + 1, with_place(table, 0, offset), T)
    tidy(archive, T + DAY)
    assert ranges(archive) == [(0, 2), (2, 4)]
    tags = pa.concat_tables(conform(table, after) for table in archive.read("events", 0))["ad__tags"]
    assert tags.to_pylist() == [["old"], ["old"], ["new"], ["new"]]


def test_events_expire_only_behind_a_base_snapshot_and_the_catalogue_never(archive):
    datasets = ("events", "ads", "results")
    for dataset in datasets:
        for day in range(4):
            write(archive, day, day + 1, T + day * DAY, dataset)
    retention = {"event_retention": "1d", "output_retention": "1d"}
    tidy(archive, T + 3 * DAY, datasets, **retention)
    assert [ranges(archive, dataset)[0][0] for dataset in datasets] == [0, 0, 2]

    header = Header(log_uuid="log", positions=Positions(0, (1,)), timestamp=T)
    write_snapshot(archive.storage, header, {"state": np.zeros(1)})
    tidy(archive, T + 99 * DAY, datasets, **retention)
    assert has_base(archive.storage)
    assert [ranges(archive, dataset)[0][0] for dataset in datasets] == [1, 0, 3]
    assert places(archive.read("events", 0)) == every_place(1, 4)
    with pytest.raises(AdloomError, match="lacks offsets 0 to 0"):
        list(archive.read("events", 0, 0))


def test_events_stay_until_workers_have_an_import_and_none_is_taken_once_they_are_gone(archive, tmp_path):
    def snapshot_and_expire(imports):
        header = Header(log_uuid="log", positions=Positions(0, (2,), imports), timestamp=T + len(imports))
        write_snapshot(archive.storage, header, {"state": np.zeros(1)})
        tidy(archive, T + 99 * DAY, event_retention="1d")
        return ranges(archive)[0][0]

    settings, file = Settings(data_dir=archive.storage.root), tmp_path / "events.jsonl"
    file.write_text(f'{{"type": "click", "user_id": "u", "timestamp": {T - DAY}}}')
    import_files(settings, "events", [file])
    for day in range(4):
        write(archive, day, day + 1, T + day * DAY)
    assert [snapshot_and_expire(()), snapshot_and_expire((1,))] == [0, 2]
    with pytest.raises(AdloomError, match="old events have expired"):
        import_files(settings, "events", [file], replace=True)


@pytest.mark.parametrize(
    ("start", "end", "words"), [(None, None, "2 to 4"), (5, 9, "7 to 8"), (3, 4, "3 to 3")]
)
def test_a_gap_in_the_log_is_an_error(archive, start, end, words):
    write(archive, 0, 2)
    write(archive, 5, 7)
    with pytest.raises(AdloomError, match=f"lacks offsets {words}"):
        list(archive.read("events", 0, start, end))
    assert places(archive.read("events", 0, 5, 7)) == every_place(5, 7)


def test_pending_rows_are_filed_by_date_and_markers_are_covered(archive):
    pending = Pending("events", 0, 1, record(0).slice(0, 0))
    for offset, time in [(0, T), (2, T), (4, T + DAY)]:
        pending.add(record(offset, time))
    assert list(pending.flush(archive, 6, T + DAY)) == [2, 2]
    assert list(pending.flush(archive, 8, T + DAY)) == [0]
    assert [(file.date[-2:], file.start, file.end) for file in archive.files("events")] == [
        ("01", 1, 4),
        ("02", 4, 6),
        ("02", 6, 8),
    ]
    assert places(archive.read("events", 0, 1, 8)) == [(2, 0), (2, 1), (4, 0), (4, 1)]


def test_the_catalogue_is_read_in_log_order_as_far_as_both_kinds_reach(archive):
    archive.write("ads", 0, 0, 9, pa.concat_tables(map(record, (0, 1, 4, 8))), T)
    archive.write("campaigns", 0, 0, 6, record(2), T)
    assert archive.positions().catalog == 6
    assert [(kind, sorted(set(table["offset"].to_pylist()))) for kind, table in archive.catalog()] == [
        ("ads", [0, 1]),
        ("campaigns", [2]),
        ("ads", [4]),
    ]


def test_an_archive_belongs_to_one_log(archive):
    archive.adopt(LogIdentity("one", 2))
    archive.adopt(LogIdentity("one", 2))
    assert archive.positions() == Positions(0, (0, 0))
    for other in (LogIdentity("two", 2), LogIdentity("one", 3)):
        with pytest.raises(AdloomError, match="belongs to the log one"):
            archive.adopt(other)


def test_a_newer_or_damaged_archive_is_refused(archive):
    write(archive, 0, 1)
    archive.storage.write(archive.files("events")[0].path, b"torn")
    with pytest.raises(AdloomError, match="is damaged"):
        list(archive.read("events", 0))
    archive.storage.write("archive/log.json", b'{"format": 2}')
    with pytest.raises(AdloomError, match="upgrade adloom"):
        archive.files("events")


def test_one_changed_byte_is_noticed(archive):
    values = np.random.default_rng(0).random(2_000)
    archive.write("events", 0, 0, 1, with_place(pa.table({"value": values}), 0, 0), T)
    (file,) = archive.files("events")
    data = bytearray(archive.storage.read(file.path))
    data[file.size // 2] ^= 1
    archive.storage.write(file.path, data)
    with pytest.raises(AdloomError, match="is damaged"):
        list(archive.read("events", 0))


def test_a_damaged_file_stops_only_its_own_compaction(archive, caplog):
    for dataset in ("events", "results"):
        for offset in range(2):
            write(archive, offset, offset + 1, dataset=dataset)
    archive.storage.write(archive.files("events")[0].path, b"torn")
    tidy(archive, T + DAY, ("events", "results"))
    assert (ranges(archive), ranges(archive, "results")) == ([(0, 1), (1, 2)], [(0, 2)])
    assert "is damaged" in caplog.text
