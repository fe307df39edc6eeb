"""Shards against one worker that has folded everything, while their number changes and events expire."""

import random
import threading

import pyarrow as pa
import pytest

from adloom.offline.analysis.verdicts import judge
from adloom.offline.erasure import forget
from adloom.offline.features.lifecycle import release_features
from adloom.offline.features.verify import verify_features
from adloom.operators.tasks import run_now
from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.errors import AdloomError
from adloom.schemas.requests import check_request
from adloom.schemas.settings import load_settings
from adloom.schemas.shards import WHOLE, Shard
from adloom.schemas.tables import RESULT_SCHEMA, event_schema
from adloom.schemas.times import DAY_MS
from adloom.storage import snapshots
from adloom.storage.archive import Archive, with_place
from adloom.storage.archive.gaps import note
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import Header, keep_base, shard_of, snapshot_paths, write_snapshot
from adloom.streams.kafka.archive_rows import _result_row
from adloom.streams.playback.rebuild import Rebuilder, checked_request
from adloom.streams.worker import replica, restore
from adloom.streams.worker.backfill import Backfill
from adloom.streams.worker.log import Merged
from adloom.streams.worker.release_loader import ReleaseLoader
from adloom.streams.worker.updates import Updater
from tests.archives import T, answer_again, archive_ads, click, import_rows, logged_ad, new_project
from tests.offline.erasure.searching import traces

LOG = LogIdentity("log", 2)
USERS, ADS = [f"shopper-{number:02}" for number in range(24)], ["a", "b", "capped"]
FEATURES = {
    "own": "events.by(user.id).count()",
    "own_today": "events.by(user.id).count(window='1d')",
    "recent": "clicks.by(user.id).last(context.country, n=4)",
    "middle": "events.by(user.id).quantile(event.value, 0.5)",
    "pair": "events.by(user.id, ad.id).sum(event.value)",
    "pair_month": "events.by(user.id, ad.id).count(window='30d')",
    "pair_first": "clicks.by(user.id, ad.id).first(context.country)",
    "pair_today": "clicks.by(user.id, ad.category).count(window='1d')",
    "ad_events": "events.by(ad.id).count()",
    "ad_users": "events.by(ad.id).distinct(user.id)",
}


class Log(Backfill):
    """The archive as the whole log."""

    def fold_log(self, start, end, fold):
        for batch in self.history.between(start, end):
            fold(Merged(batch.kind, batch.table, {batch.partition: batch.end}))


class Project:
    def __init__(self, folder, overrides):
        new_project(folder, **FEATURES)
        self.settings, self.now, self.random = load_settings(folder, overrides), T, random.Random(0)
        assert release_features(self.settings).ok
        self.storage = Storage(self.settings)
        self.archive = Archive(self.storage)
        self.archive.adopt(LOG)
        import_rows(self.settings, "events", [click(T - 1, user_id=user, value=1) for user in USERS])
        ads = [logged_ad(name, T - DAY_MS, ad__category="x") for name in ADS]
        ads[-1] |= {"cap_impressions": 7, "cap_window_ms": 60 * DAY_MS}
        archive_ads(self.settings, ads)

    def start(self, shard):
        worker = self.settings.worker.model_copy(update={"shards": shard.of, "shard": shard.number})
        settings = self.settings.model_copy(update={"worker": worker})
        log, loader = (
            Log(settings, self.storage, threading.Event()),
            ReleaseLoader(settings, self.storage, "cpu"),
        )
        started = restore.restore(log, loader, LOG)
        started.log, started.loader = log, loader
        return self.follow(started)

    def follow(self, worker):
        worker.log.fold_log(
            worker.positions, self.archive.positions(), lambda batch: worker.fold(batch, False)
        )
        run_now(worker.tidy())
        return worker

    def pass_days(self, days=3):
        """Few enough events that most keys get none."""
        self.now += days * DAY_MS
        pick = self.random
        for partition in range(LOG.partitions):
            start, rows = self.archive.ends("events").get(partition, 0), []
            for _ in range(30):
                fields = {
                    "type": pick.choice(["click", "impression", "impression"]),
                    "value": pick.randrange(99),
                }
                fields |= {"context__country": f"land-{pick.randrange(500)}", "ad__category": "x"}
                user, time = pick.choice([*USERS, None]), self.now - pick.randrange(10**6)
                rows.append(click(time, self.now, user, pick.choice(ADS), **fields))
            table = pa.Table.from_pylist(rows, event_schema(self.settings.attributes))
            end = start + len(rows)
            self.archive.write(
                "events", partition, start, end, with_place(table, partition, range(start, end)), self.now
            )

    def snapshot(self, worker):
        self.now += 1
        positions, arrays = run_now(worker.snapshot())
        header = Header(log_uuid="log", positions=positions, timestamp=self.now, erasures=worker.clean_of)
        write_snapshot(self.storage, header, arrays, worker.state.shard)

    def expire(self):
        """All that is behind the bases, but each partition's last file."""
        base = keep_base(self.storage)
        for partition, end in enumerate(base.events):
            for file in self.archive.files("events", partition)[:-1]:
                if file.end <= end:
                    note(self.storage, "events", "starts", {partition: file.end})
                    self.storage.delete(file.path)

    def result(self, worker, user, **fields):
        request = check_request({"user_id": user, "debug": True} | fields, "r", self.settings.attributes, 10)
        result = worker.answer([request])[0].result
        assert result.status == "ok" and not result.failed_features
        return result

    def assert_like(self, whole, workers):
        for user in [*USERS, None]:
            for worker in (each for each in workers if each.state.shard.holds(user)):
                assert self.result(worker, user) == self.result(whole, user), (user, worker.state.shard)


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path, {"kafka.brokers": "127.0.0.1:1", "kafka.connect_timeout": "1ms"})
    for module in (replica, restore, snapshots):
        monkeypatch.setattr(module, "now_ms", lambda: project.now)
    monkeypatch.setattr("adloom.offline.erasure.remnants._in_kafka", lambda *_: ())
    return project


def test_nothing_is_lost_as_the_number_of_shards_changes_and_events_expire(project):
    whole = project.start(WHOLE)
    for count in (1, 2, 4, 3, 2, 3, 1):
        workers = [project.start(shard) for shard in Shard.all(count)]
        project.assert_like(whole, workers)
        for worker in workers:  # so each snapshot is at other positions
            project.pass_days()
            project.snapshot(project.follow(worker))
        project.follow(whole)
        project.expire()
        assert {shard_of(path).of for path in snapshot_paths(project.storage)} == {count}
        project.assert_like(whole, [project.start(shard) for shard in Shard.all(count)])
    assert project.archive.has_expired("events")
    assert {len(project.result(whole, user).ads) for user in USERS} == {2, 3}  # some have reached the cap


def test_shards_divide_the_users_state(project):
    def held(worker):
        features = worker.state.features
        return sum(features._state.stores[id_].keys for id_ in features._state.plan.personal.states)

    project.pass_days()
    project.snapshot(whole := project.start(WHOLE))
    workers = [project.start(shard) for shard in Shard.all(3)]
    assert min(map(held, workers)) > 0 and sum(map(held, workers)) == held(whole)
    assert (
        sum(each.state.ledger.caps.personal_nbytes for each in workers)
        == whole.state.ledger.caps.personal_nbytes
    )


def test_no_event_expires_until_every_shard_has_a_snapshot(project):
    project.pass_days()
    first, second = map(project.start, Shard.all(2))
    project.snapshot(first)
    assert keep_base(project.storage) is None
    project.pass_days()
    project.snapshot(project.follow(second))
    assert keep_base(project.storage) == first.positions != second.positions


def test_a_former_shard_whose_snapshots_are_damaged_stops_the_start(project):
    for shard in Shard.all(2):
        project.pass_days()
        project.pass_days()
        project.snapshot(project.start(shard))
    project.expire()
    for path in snapshot_paths(project.storage):
        if shard_of(path).number:
            project.storage.write(path, project.storage.read(path)[:-100])
    with pytest.raises(AdloomError, match="offset"):
        project.start(WHOLE)


def test_another_shards_user_is_served_without_features_and_capped_ads_and_explained_so(project):
    project.pass_days()
    workers, user = [project.start(shard) for shard in Shard.all(2)], USERS[0]
    other = workers[1 - Shard.holding(user, 2).number]
    result, nobodys = project.result(other, user), project.result(other, user, personalize=False)
    assert (
        result.degraded and result.user_id == user and "shard" in result.warnings[0] and not nobodys.degraded
    )
    assert {ad.ad_id: ad.features for ad in result.ads} == {
        ad.ad_id: ad.features for ad in nobodys.ads if ad.ad_id != "capped"
    }
    assert len(nobodys.ads) == 3

    for worker in workers:
        project.snapshot(worker)
    rebuilder = Rebuilder(project.settings)
    for served in (project.result(worker, each) for each in USERS[:6] for worker in workers):
        assert answer_again(rebuilder, served) == served
    verdict = judge(
        rebuilder.state_at(result), checked_request(result, project.settings), result.timestamp, "capped"
    )
    assert verdict.stage == "cap" and "no worker" in verdict.reason


@pytest.mark.parametrize("is_marked", [True, False])
def test_verify_takes_a_degraded_result_as_it_was_served(project, is_marked):
    project.pass_days()
    worker = project.start(Shard(0, 2))
    results = [project.result(worker, user) for user in USERS]
    assert {bool(result.degraded) for result in results} == {True, False}
    rows = [_result_row(each) | ({} if is_marked else {"degraded": None}) for each in results]
    table = with_place(pa.Table.from_pylist(rows, RESULT_SCHEMA), 0, range(len(rows)))
    project.archive.write("served_features", 0, 0, len(rows), table, project.now)

    report = verify_features(project.settings)
    assert report.requests == len(USERS) and all(check.checked for check in report.features)
    wrong = {check.name for check in report.features if check.mismatches}
    assert not wrong if is_marked else {"own", "pair"} <= wrong and "ad_events" not in wrong


@pytest.mark.parametrize("count", [1, 2])
def test_running_workers_and_their_snapshots_are_purged_after_events_have_expired(project, count):
    victim = USERS[1]
    for _ in range(4):
        project.pass_days()
    project.snapshot(whole := project.start(WHOLE))
    project.expire()
    workers = [project.start(shard) for shard in Shard.all(count)]  # each inherits the victim's pairs
    for worker in workers:
        project.snapshot(worker)
    project.expire()
    assert {path for path in traces(project.settings, victim, [*ADS, "x"]) if "/base/" in path}

    assert not forget(project.settings, [victim]).problems
    assert not traces(project.settings, victim, [*ADS, "x"])
    for worker in workers:
        worker.suppress(erased := worker.log.history.erasures.read())
        run_now(Updater(worker, worker.log, worker.loader, None)._purge(erased))
        assert worker.is_clean
        project.snapshot(worker)
    assert not traces(project.settings, victim, [*ADS, "x"])
    for user in set(USERS) - {victim}:
        for worker in (
            each for each in [*workers, project.start(Shard.holding(user, 3))] if each.state.shard.holds(user)
        ):
            assert project.result(worker, user) == project.result(whole, user)
