import json
import random
from html.parser import HTMLParser

import pyarrow as pa
import pytest

from adloom.offline.analysis.report import drift, write_report
from adloom.offline.analysis.report.drift import stability_index
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.tables import RESULT_SCHEMA
from adloom.storage.archive import Archive, with_place
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases
from tests.archives import MINUTE, T, archive_events, click

HOSTILE = '<script>alert("x")</script>'


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def served(tmp_path):
    """200 requests, one a minute, of two ads each. Half the first ads are clicked, and no second one."""
    settings, results, events = Settings(root=tmp_path), [], []
    for i in range(200):
        at = T + i * MINUTE
        features = json.dumps({HOSTILE: i, "steady": None if i % 4 == 0 else 1.5})
        ads = [
            {"rank": r, "decision_id": f"{i}-{r}", "p_click": 0.4 / r, "features": features} for r in (1, 2)
        ]
        results.append(
            {"timestamp": at, "status": "ok", "model_version": HOSTILE, "latency_ms": 5.0, "ads": ads}
            | {"counts": {"indexed": 90, "eligible": 50, "retrieved": 20}}
        )
        events += [click(at, type="impression", campaign_id=HOSTILE, decision_id=f"{i}-{r}") for r in (1, 2)]
        events += [click(at + 1, decision_id=f"{i}-1")] * (i % 2)
    table = with_place(pa.Table.from_pylist(results, RESULT_SCHEMA), 0, list(range(200)))
    for dataset in ("results", "served_features"):
        Archive(Storage(settings)).write(dataset, 0, 0, 200, table, T)
    archive_events(settings, 0, events)
    Releases(Storage(settings)).publish("features", {HOSTILE: {}})
    return settings


def test_the_figures_are_those_of_the_traffic_and_users_text_stays_text(served, tmp_path, monkeypatch):
    monkeypatch.setattr(drift, "_LEAST_VALUES", 100)
    figures = write_report(served, tmp_path / "report.html")
    assert list(figures.funnel.values()) == [10_000, 4000, 400, 400, 100, 0]
    assert [(row["key"], row["click_rate"]) for row in figures.by_position] == [(1, 0.5), (2, 0)]
    assert [(round(row["predicted"], 6), row["observed"]) for row in figures.calibration] == [
        (0.2, 0),
        (0.4, 0.5),
    ]
    assert [sum(row[key] for row in figures.traffic) for key in ("requests", "clicks")] == [200, 100]
    drifted, steady = figures.features
    assert steady.values == 200
    assert (drifted.name, drifted.drift > 1, steady.drift, steady.null_rate) == (HOSTILE, True, 0, 0.25)

    page = Page(tmp_path / "report.html")
    assert "svg" in page.tags
    assert not page.tags & {"script", "link", "img"}
    assert not page.attributes & {"src", "href"}
    assert f"{HOSTILE}: predicts 1.20x the clicks" in page.texts


def test_a_period(served, tmp_path):
    file = tmp_path / "report.html"
    assert write_report(served, file, since="1h", until="2026-01-01T14:00Z").totals["requests"] == 60
    with pytest.raises(AdloomError, match="no events or results"):
        write_report(served, file, since="2026-02-01")
    with pytest.raises(AdloomError, match="--until 'soon'"):
        write_report(served, file, until="soon")


def test_one_event_is_enough_for_a_page(tmp_path):
    settings = Settings(root=tmp_path)
    archive_events(settings, 0, [click(T)])
    write_report(settings, tmp_path / "report.html")
    assert "No request was answered in this period." in Page(tmp_path / "report.html").texts


@pytest.mark.parametrize("value", [float, lambda x: str(round(x)), lambda x: [0] * round(x + 5)])
def test_drift_is_small_for_one_distribution_and_large_for_two(value):
    rng = random.Random(0)
    same, moved = ([value(rng.gauss(mean, 1)) for _ in range(4000)] for mean in (0, 1))
    assert stability_index(same) < 0.05 < 0.5 < stability_index(same + moved)
    assert stability_index(same + [None] * 4000) > 1


def test_the_commonest_queries_with_no_ad_are_listed(tmp_path):
    asked = [
        ("Red  Boots", 0, []),
        ("red boots ", 3, []),
        ("red boots", 3, [{}]),
        (HOSTILE, 0, []),
        ("hat", 1, [{}]),
    ]
    results = [
        {"timestamp": T, "status": "ok", "request": json.dumps({"query": query}), "ads": ads}
        | {"counts": {"eligible": eligible}}
        for query, eligible, ads in [*asked, (None, 0, [])]
    ]
    settings, table = Settings(root=tmp_path), pa.Table.from_pylist(results, RESULT_SCHEMA)
    Archive(Storage(settings)).write("results", 0, 0, 6, with_place(table, 0, list(range(6))), T)
    figures = write_report(settings, tmp_path / "report.html")
    assert [tuple(row.values()) for row in figures.empty_queries] == [
        ("red boots", 3, 2, 1),
        (HOSTILE, 1, 1, 1),
    ]
    page = Page(tmp_path / "report.html")
    assert HOSTILE in page.texts and "script" not in page.tags
