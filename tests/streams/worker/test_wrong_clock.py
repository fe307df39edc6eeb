"""A worker's clock that is three days fast does not outlive its correction."""

import threading
import time

import pyarrow as pa
import pytest

from adloom.offline.features.lifecycle import release_features
from adloom.operators.tasks import run_now
from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.requests import check_request
from adloom.schemas.tables import CAMPAIGN_SCHEMA, ad_schema, event_schema
from adloom.schemas.times import DAY_MS
from adloom.storage.archive import Archive
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import Header, keep_base, read_snapshots, write_snapshot
from adloom.streams.worker.backfill import Backfill
from adloom.streams.worker.log import Merged
from adloom.streams.worker.release_loader import ReleaseLoader
from adloom.streams.worker.restore import restore
from adloom.streams.worker.updates import Updater
from tests.archives import MINUTE, T, click, import_rows, logged_ad, new_project

LOG = LogIdentity("log", 1)
FAST = T + 3 * DAY_MS
RIGHT = (T + MINUTE, {"free": {"clicks_1h": 3}})  # the other two ads are over their budget and their cap


class Project(Backfill):
    """One imported click, and a log in memory that has two more."""

    def __init__(self, folder):
        settings = new_project(folder, clicks_1h='clicks.by(user.id).count(window="1h")')
        assert release_features(settings).ok
        import_rows(settings, "events", [click(T - MINUTE)])
        self.storage = Storage(settings)
        super().__init__(settings, self.storage, threading.Event())
        Archive(self.storage).adopt(LOG)
        self.loader = ReleaseLoader(settings, self.storage, "cpu")
        ads = [
            logged_ad("free", T),
            logged_ad("spent", T, campaign_id="c"),
            logged_ad("capped", T, cap_impressions=1, cap_window_ms=DAY_MS),
        ]
        budget = {"campaign_id": "c", "daily_budget_micros": 5, "timestamp": T}
        self.log = [
            Merged("ads", pa.Table.from_pylist(ads, ad_schema(settings.attributes)), {}),
            Merged("campaigns", pa.Table.from_pylist([budget], CAMPAIGN_SCHEMA), {}),
        ]
        paid = {"decision_id": "d", "decision_status": "valid", "decision_time": T, "price_micros": 5}
        paid |= {"decision_campaign_id": "c", "bid_type": "cpc"}
        self.add(click(T), click(T + 1, **paid), click(T, ad_id="capped", type="impression"))

    def add(self, *events):
        table = pa.Table.from_pylist(list(events), event_schema(self.settings.attributes))
        self.log.append(Merged("events", table, {0: len(self.log) + 1}))

    def fold_log(self, start, end, fold):
        for batch in self.log[start.events[0] : end.events[0]]:
            fold(batch)

    def start(self):
        replica = restore(self, self.loader, LOG)
        for batch in self.log[replica.positions.events[0] :]:
            replica.fold(batch, live=False)
        run_now(replica.tidy())
        return replica

    def snapshot(self, replica, at):
        positions, arrays = run_now(replica.snapshot())
        return write_snapshot(self.storage, Header(log_uuid="log", positions=positions, timestamp=at), arrays)

    def served(self, replica):
        request = check_request({"user_id": "u", "debug": True}, "r", self.settings.attributes, 10)
        result = replica.answer([request])[0].result
        return result.timestamp, {ad.ad_id: ad.features for ad in result.ads}


@pytest.fixture
def set_clock(monkeypatch):
    return lambda now: monkeypatch.setattr(time, "time_ns", lambda: now * 1_000_000)


@pytest.fixture
def project(tmp_path, set_clock):
    set_clock(T + MINUTE)
    return Project(tmp_path)


def test_a_worker_is_right_as_soon_as_its_clock_is_and_so_is_its_snapshot(project, set_clock, caplog):
    set_clock(FAST)
    replica = project.start()
    project.snapshot(replica, FAST)
    set_clock(T + MINUTE)
    assert project.served(replica) == RIGHT
    assert "clock was set back" in caplog.text
    assert project.served(project.start()) == RIGHT
    assert "from the future, 2026-01-04" in caplog.text


def test_state_is_built_again_where_the_events_clocks_were_fast_too(project, set_clock, caplog):
    project.add(click(FAST, user_id="other"))
    set_clock(FAST)
    replica = project.start()
    project.snapshot(replica, FAST)
    set_clock(T + MINUTE)
    assert project.served(replica) != RIGHT
    assert project.served(project.start()) == RIGHT
    assert "It is passed over" in caplog.text
    run_now(Updater(replica, project, project.loader, run_now).step())
    assert project.served(replica) == RIGHT


def test_a_snapshot_from_the_future_is_never_the_base_and_is_pruned_first(project):
    replica = project.start()
    project.snapshot(replica, FAST)
    assert keep_base(project.storage) is None
    right = project.snapshot(replica, T)
    assert [snapshot.path for snapshot in read_snapshots(project.storage)] == [right]
