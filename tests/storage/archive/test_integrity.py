"""No figure comes from an archive that is damaged or has a gap."""

import shutil
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from adloom.cli.main import app
from adloom.offline.analysis.sql import connect
from adloom.offline.duck import query_errors
from adloom.schemas.errors import AdloomError
from adloom.storage.archive import Archive, with_place
from adloom.storage.archive.checksums import CheckedFile
from adloom.storage.audit import accept_gaps, audit
from adloom.storage.data_dir import Storage
from adloom.storage.history import History
from tests.archives import T, archive_ads, archive_events, click, import_rows, logged_ad, new_project
from tests.storage.archive.test_archive import DAY, tidy

PAID = {"decision_status": "valid", "decision_time": T, "bid_type": "cpc", "price_micros": 1_000_000}


@pytest.fixture
def settings(tmp_path):
    settings = new_project(tmp_path)
    archive_events(settings, 0, [click(T + n, decision_id=f"d{n}", **PAID) for n in range(30)], per_file=10)
    archive_ads(settings, [logged_ad("a", T)])
    return settings


@pytest.fixture
def archive(settings):
    return Archive(Storage(settings))


def billed(settings):
    with connect(settings) as connection, query_errors():
        return connection.sql("SELECT sum(billed_micros) FROM spend").fetchall()[0][0]


def test_a_whole_archive(settings, archive):
    assert billed(settings) == 30_000_000
    assert (audit(archive).files, audit(archive).problems, audit(archive, 0).unread) == (5, [], 5)


def test_any_flipped_bit_is_noticed_or_harmless(archive):
    file = archive.files("events")[0]
    data, rows = archive.storage.read(file.path), pq.ParquetFile(archive.storage.locate(file.path)).read()
    harmless = 0
    for at in range(0, len(data), 7):
        flipped = bytearray(data)
        flipped[at] ^= 1 << at % 8
        with suppress(AdloomError):
            CheckedFile(pa.BufferReader(flipped), file.path).check_all()
            assert pq.read_table(pa.BufferReader(flipped)) == rows
            harmless += 1
    assert harmless <= 2  # those in the checksums' own mark


def test_no_file_stands_in_for_another(settings, archive):
    first, second, _ = archive.files("events")
    archive.storage.write(second.path, archive.storage.read(first.path))
    with pytest.raises(AdloomError, match="a copy of another file"):
        billed(settings)
    assert len(audit(archive).problems) == 1


def test_a_bill_warns_of_what_was_given_up(settings, archive, caplog):
    archive.storage.delete(archive.files("events")[1].path)
    accept_gaps(archive, settings.attributes)
    assert billed(settings) == 20_000_000
    assert "Some events were given up" in caplog.text


def test_only_the_blocks_that_are_read_are_checked(archive):
    values = np.random.default_rng(0).random(50_000)
    archive.write("results", 0, 0, 1, with_place(pa.table({"value": values}), 0, 0), T)
    data = archive.storage.read(path := archive.files("results")[0].path)
    checked = CheckedFile(pa.BufferReader(data[:200_000] + bytes([data[200_000] ^ 1]) + data[200_001:]), path)
    for start, size in [(0, 4), (65_530, 100), (300_000, 10**6), (len(data) - 8, 8), (len(data), 5)]:
        assert checked.read_at(size, start) == data[start : start + size]
    with pytest.raises(AdloomError, match="parquet in data_dir is damaged"):
        checked.read_at(1, 199_000)


def test_a_schema_or_a_row_group_is_read_without_the_rest_of_its_file(archive):
    values = np.random.default_rng(0).random(200_000)
    archive.write("results", 0, 0, 200_000, with_place(pa.table({"value": values}), 0, range(200_000)), T)
    (file,) = archive.files("results")
    data = archive.storage.read(file.path)
    archive.storage.write(file.path, data[:100] + bytes([data[100] ^ 1]) + data[101:])
    assert "value" in archive.schema(file).names
    assert (
        pa.concat_tables(archive.read_file(file, 150_000))["value"].to_pylist() == values[150_000:].tolist()
    )
    with pytest.raises(AdloomError, match=f"{file.path} in data_dir is damaged.*or delete it"):
        list(archive.read_file(file))


def test_a_damaged_import_is_not_to_be_deleted(settings, archive):
    import_rows(settings, "events", [click(T - 1)])
    (path,) = archive.storage.list("imports/events")
    archive.storage.write(path, archive.storage.read(path)[:-3])
    with pytest.raises(AdloomError, match=r"is damaged \(.*\); restore it from a backup\.$"):
        billed(settings)


def test_a_round_of_tidying_lists_a_dataset_once(archive, monkeypatch):
    listed, all_files = [], archive.all_files
    monkeypatch.setattr(archive, "all_files", lambda dataset: listed.append(dataset) or all_files(dataset))
    tidy(archive, T + DAY)
    assert (listed, len(all_files("events"))) == (["events"], 1)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_damaged_price_gives_no_bill(settings, archive, has_checksums):
    file = archive.files("events")[1]
    path = archive.storage.locate(file.path)
    if not has_checksums:  # as c12fbf5 wrote it
        pq.write_table(pq.ParquetFile(path).read(), path, write_page_checksum=True)
        assert billed(settings) == 30_000_000
    data = bytearray(archive.storage.read(file.path))
    data[data.index((1_000_000).to_bytes(8, "little")) + 2] ^= 1
    archive.storage.write(file.path, data)
    with pytest.raises(AdloomError, match=f"{file.path} in data_dir is damaged"):
        billed(settings)
    assert [file.path in problem for problem in audit(archive).problems] == [True]


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_missing_file_gives_no_figure_until_it_is_given_up(settings, archive, lost):
    archive.note_extent(archive.listing("events"))
    archive.storage.delete(archive.files("events")[lost].path)
    lacks = f"lacks offsets {10 * lost} to {10 * lost + 9} of events, partition 0"
    with pytest.raises(AdloomError, match=lacks):
        billed(settings)
    with pytest.raises(AdloomError, match=lacks):
        list(History(archive.storage, settings.attributes).events())
    assert [lacks in problem for problem in audit(archive).problems] == [True]
    assert accept_gaps(archive, settings.attributes) == [("events", 0, 10 * lost, 10 * lost + 10)]
    assert billed(settings) == 20_000_000
    tidy(archive, T + 999 * DAY)
    said = CliRunner().invoke(app, ["-C", str(settings.root), "archive", "verify"])
    assert said.exit_code == 0
    assert f"Given up, and so in no figure: {lacks.removeprefix('lacks ')}." in said.stdout


def test_a_lost_first_file_of_an_output_shows_and_an_expired_one_does_not(archive):
    for start in (5, 6, 7):
        archive.write("results", 0, start, start + 1, with_place(pa.table({"value": [1]}), 0, start), T)
    archive.note_extent(archive.listing("results"))
    assert archive.gaps("results") == []
    archive.storage.delete(archive.files("results")[0].path)
    archive.note_extent(archive.listing("results"))
    assert archive.gaps("results") == [("results", 0, 5, 6)]
    tidy(archive, T + 9 * DAY, ("results",), output_retention="1d")
    assert (len(archive.files("results")), archive.gaps("results")) == (1, [])


def test_missing_budgets_give_no_bill(settings, archive, monkeypatch):
    monkeypatch.setattr("adloom.storage.archive.archive._BETWEEN_WRITES_S", 0)
    shutil.rmtree(archive.storage.locate("archive/campaigns"))
    with pytest.raises(AdloomError, match="lacks offsets 0 to 0 of campaigns"):
        billed(settings)
