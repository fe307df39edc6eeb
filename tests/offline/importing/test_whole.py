"""Damage to an import is named, and gives no figure."""

import random
import re
from pathlib import Path

import duckdb
import pytest

from adloom.offline import connect
from adloom.offline.analysis.report import write_report
from adloom.offline.importing import import_files
from adloom.offline.training.labels import Labels
from adloom.schemas.errors import AdloomError
from adloom.storage.archive import Archive
from adloom.storage.audit import audit
from adloom.storage.data_dir import Storage
from adloom.storage.imports import Segments

T = 1767268800000


@pytest.fixture
def root(project):
    project.add("ads", project.file("ads.csv", "id,category", "a,shoes"))
    for user in "uv":
        project.add("events", project.file("log.csv", "user_id,ad_id,timestamp,is_click", f"{user},a,{T},1"))
    return Path(Storage(project.settings).root)


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("events/*/00000002-*", lambda path: flip(path, 400)),
        ("ads/*/*", lambda path: flip(path, 400)),
        ("events/*/00000003-*", Path.unlink),
        (
            "segments/00000002.json",
            lambda path: path.write_text(path.read_text().replace("events", "ads", 1)),
        ),
        ("segments/00000002.json", Path.unlink),
        ("segments/00000003.json", Path.unlink),
    ],
)
def test_every_reader_names_what_is_damaged_or_missing(project, root, pattern, damage):
    settings = project.settings
    assert audit(Archive(Storage(settings))).problems == []
    (path,) = (root / "imports").glob(pattern)
    damage(path)
    (problem,) = audit(Archive(Storage(settings))).problems
    assert path.name in problem
    with (
        connect(settings) as connection,
        pytest.raises((AdloomError, duckdb.Error), match=re.escape(path.name)),
    ):
        connection.sql("FROM events").fetchall()
    with pytest.raises(AdloomError, match=re.escape(path.name)):
        write_report(settings, project.folder / "report.html")
    with pytest.raises(AdloomError, match=re.escape(path.name)):
        Labels(settings, project.folder)


@pytest.mark.parametrize("pattern", ["events/*/00000002-*", "segments/00000002.json"])
def test_any_flipped_bit_is_found(project, root, pattern):
    (path,) = (root / "imports").glob(pattern)
    for bit in random.Random(0).sample(range(8 * path.stat().st_size), 300):
        flip(path, bit)
        with pytest.raises(AdloomError, match=re.escape(path.name)):
            list(Segments(Storage(project.settings)).events(project.settings.attributes))
        flip(path, bit)


def test_replace_mends_a_lost_file(project, root):
    next(root.glob("imports/events/*/*")).unlink()
    import_files(project.settings, "events", project.folder / "log.csv", replace=True)
    assert project.events("user_id") == [("v",), ("v",)]
    assert audit(Archive(Storage(project.settings))).problems == []
