"""`train --follow`, on simulated traffic that reaches the archive an hour at a time."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from typer.testing import CliRunner

from adloom.cli.main import app
from adloom.offline.erasure import forget
from adloom.offline.experiments import list_experiments, release_shadow, release_share
from adloom.offline.simulator import Simulator, make_project
from adloom.offline.training import evaluate, follow, release, release_model, rollback_model, train
from adloom.offline.training.delays import pending_share
from adloom.offline.training.following import follower, metrics
from adloom.offline.training.following.follower import Follower
from adloom.offline.training.labels import Split
from adloom.offline.training.release import release_with_features
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import load_settings
from adloom.storage.archive import Archive, with_place
from adloom.storage.data_dir import Storage
from adloom.storage.models import ModelStore, load_model
from adloom.storage.releases import Releases
from tests.archives import archive_ads

HOUR = 3_600_000
SIM = Simulator(users=100, ads=300, days=1)
EVENTS, TRAINED_AT = SIM.events(36_000), SIM.start + 10 * HOUR
SMALL = """
[training]
click_window = "5m"
conversion_window = "3h"
validation_share = 0.05
test_share = 0.1
retriever = { dim = 16, epochs = 2, negatives = 64, batch_size = 128 }
ranker = { dim = 8, layers = 1, tokens = 4, hidden = 16, request_hidden = 16, epochs = 2, batch_size = 256 }
"""


def archive(settings, start, end, events=EVENTS):
    stored = Archive(Storage(settings))
    rows = events.filter((pc.field("timestamp") >= start) & (pc.field("timestamp") < end))
    for partition in range(2):
        own = rows.filter(np.array([int(user[5:]) % 2 == partition for user in rows["user_id"].to_pylist()]))
        first = stored.ends("events").get(partition, 0)
        placed = with_place(own, partition, np.arange(first, first + len(own)))
        stored.write("events", partition, first, first + len(own), placed, end)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = make_project(tmp_path_factory.mktemp("following"), SIM, 0).path("")
    with (root / "adloom.toml").open("a") as file:
        file.write(SMALL)
    with (root / "features.py").open("a") as file:
        file.write('feature(user.id, name="who")\n')
    settings = load_settings(root)
    archive_ads(settings, SIM.ads().to_pylist())
    archive(settings, 0, TRAINED_AT)
    release_with_features(settings, train(settings).version)
    return root


@pytest.fixture
def settings(original, tmp_path):
    return load_settings(shutil.copytree(original, tmp_path / "project"))


def hourly(settings, hours, events=EVENTS, learner=None):
    learner = learner or Follower(settings)
    for hour in hours:
        archive(settings, TRAINED_AT + hour * HOUR, TRAINED_AT + (hour + 1) * HOUR, events)
        yield from iter(learner.update, None)


def store(settings):
    return ModelStore(Storage(settings))


def live(settings):
    return Releases(Storage(settings)).latest("model").body["version"]


def rows_of(model, ad_ids):
    return model.encoder.encode(pa.table({"ad_id": ad_ids}), "ad").ids[:, 0]


def knows(model, ad_ids):
    return rows_of(model, ad_ids) > 0


def test_every_row_is_scored_and_then_learnt_once_with_the_features_of_its_time(settings, monkeypatch):
    seen, learn = [], follower.Lineage._learn

    def noting(self, period):
        seen.extend(period.rows.tables(Split.TRAIN, follower.graphs_of([self._model])))
        return learn(self, period)

    monkeypatch.setattr(follower.Lineage, "_learn", noting)
    updates = list(hourly(settings, range(5)))
    assert len(updates) >= 5 and {update.outcome for update in updates} == {"released"}
    assert live(settings) == updates[-1].version
    assert updates[-1].learnt_until > TRAINED_AT + 4 * HOUR

    rows, start = pa.concat_tables(seen), store(settings).card("v1").origin.fitted_until
    new = rows.filter(pc.field("is_new") & pc.field("shown"))
    in_time = (pc.field("timestamp") >= start) & (pc.field("timestamp") < updates[-1].learnt_until)
    shown = EVENTS.filter(in_time & (pc.field("type") == "impression"))
    assert new["timestamp"].to_pylist() == shown["timestamp"].to_pylist()
    assert sum(update.before.rows for update in updates) == len(shown)
    clicks = EVENTS.filter(pc.field("type") == "click").to_pylist()
    for row in new.take(np.arange(0, len(new), 211)).to_pylist():
        own = [c for c in clicks if c["user_id"] == row["user_id"] and c["logged_at"] < row["timestamp"]]
        assert row["feature__recent_clicks"] == [click["ad_id"] for click in own[::-1][:20]]

    converted = rows.filter(pc.field("has_converted") & (pc.field("conversion_weight") > 0))
    assert len(converted) == len(set(converted["row_id"].to_pylist())) > 20
    assert not all(converted["is_new"].to_pylist())  # some came after their click was learnt

    ads = pc.unique(shown["ad_id"])
    first, last = store(settings).load("v1"), store(settings).load(live(settings))
    assert not knows(first, ads).all()
    assert knows(last, ads).all()
    then, now = (model.ranker.centres[rows_of(model, ads)] for model in (first, last))
    assert then.any() and then.equal(now)
    assert load_model(Storage(settings), Releases(Storage(settings)).latest("model")).ranker.centres is None
    assert evaluate(settings).ranking.auc > 0.6


def test_a_restart_at_any_point_goes_on_from_what_is_stored(settings, monkeypatch):
    (first, *_) = hourly(settings, [0])
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(follower, "publish_model", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        list(hourly(settings, [1, 2]))
    unreleased = store(settings).card(store(settings).newest())
    assert live(settings) != unreleased.version
    Storage(settings).write(f"models/v{int(unreleased.version[1:]) + 1}/weights.safetensors", b"with no card")
    archive(
        settings,
        follower.History(Storage(settings), settings.attributes).newest_time() + 1,
        TRAINED_AT + 4 * HOUR,
    )
    update, *_ = follow(settings, once=True)
    assert store(settings).card(update.version).origin.warm_start == unreleased.version
    assert (
        update.outcome == "released"
        and update.learnt_until > unreleased.origin.fitted_until > first.learnt_until
    )


def test_a_model_that_fails_the_checks_is_refused_and_counted(settings):
    clicks = EVENTS.filter(pc.field("type") == "impression")
    clicks = clicks.take(np.sort(np.random.default_rng(0).choice(len(clicks), 4000, replace=False)))
    clicks = clicks.set_column(
        clicks.schema.get_field_index("type"), clicks.field("type"), pa.repeat("click", 4000)
    )
    noise = pa.concat_tables([EVENTS.filter(pc.field("type") == "impression"), clicks]).sort_by("timestamp")
    updates = list(hourly(settings, range(3), noise))
    assert updates[-1].outcome == "refused" and "chance" in updates[-1].reason
    assert live(settings) != updates[-1].version
    assert metrics.refusals._value.get() >= 1


def test_a_rollback_and_an_experiment_hold_releases_and_old_versions_go(settings):
    settings = load_settings(
        settings.path(""), {"training.follow.keep": "0s", "training.follow.every": "30m"}
    )
    learner = Follower(settings)
    made = [update.version for update in hourly(settings, range(5), learner=learner)]
    assert store(settings).versions() == ["v1", *made[-4:]]
    assert rollback_model(settings).body["version"] == made[-2]
    held = list(hourly(settings, [5], learner=learner))[-1]
    assert (held.outcome, live(settings)) == ("held", made[-2])
    assert made[-1] not in {
        store(settings).card(each).origin.warm_start for each in store(settings).versions()
    }
    release_model(settings, force=True)
    assert list(hourly(settings, [6], learner=learner))[-1].outcome == "released"
    release_share(settings, "v1", 0.1, force=True)
    assert "experiment" in list(hourly(settings, [7], learner=learner))[-1].reason


def test_an_update_that_a_rollback_overtakes_is_dropped(settings, monkeypatch):
    list(hourly(settings, [0]))
    bad, fault = live(settings), follower.Lineage._fault

    def rolling_back(*arguments):
        if live(settings) == bad:
            rollback_model(settings)
        return fault(*arguments)

    monkeypatch.setattr(follower.Lineage, "_fault", rolling_back)
    first, *_ = hourly(settings, [1])
    parents = {each: store(settings).card(each).origin.warm_start for each in store(settings).versions()}
    assert parents[first.version] == live(settings) != bad
    assert bad not in parents.values()


@pytest.fixture(scope="module")
def original_with_held(original, tmp_path_factory):
    """v2 is held, and following would remove it after its next update."""
    root = shutil.copytree(original, tmp_path_factory.mktemp("held") / "project")
    settings = load_settings(root)
    release_model(settings, "baseline", force=True)
    archive(settings, TRAINED_AT, TRAINED_AT + 2 * HOUR)
    assert Follower(settings).update().outcome == "held"
    archive(settings, TRAINED_AT + 2 * HOUR, TRAINED_AT + 4 * HOUR)
    return root


@pytest.fixture
def with_held(original_with_held, tmp_path):
    root = shutil.copytree(original_with_held, tmp_path / "held")
    return load_settings(root, {"training.follow.keep": "0s"})


RELEASES = {
    "all": lambda settings, force: release_model(settings, "v2", force),
    "share": lambda settings, force: release_share(settings, "v2", 0.5, force),
    "shadow": lambda settings, force: release_shadow(settings, "v2", force),
}


def test_a_model_that_is_removed_during_its_check_is_refused(with_held, monkeypatch):
    held_out = release.held_out
    monkeypatch.setattr(release, "held_out", lambda *rest: Follower(with_held).update() and held_out(*rest))
    with pytest.raises(AdloomError, match="has just removed model v2"):
        release_model(with_held, "v2")
    assert live(with_held) == "baseline"


@pytest.mark.parametrize("way", RELEASES)
def test_a_model_that_is_removed_after_its_files_were_read_is_refused(with_held, monkeypatch, way):
    read = ModelStore.release_body
    monkeypatch.setattr(ModelStore, "release_body", lambda *both: (read(*both), ModelStore.remove(*both))[0])
    with pytest.raises(AdloomError, match="has just removed model v2"):
        RELEASES[way](with_held, force=True)
    assert (live(with_held), list_experiments(with_held)) == ("baseline", [])


@pytest.mark.parametrize("way", RELEASES)
def test_a_model_that_is_released_after_it_was_found_unneeded_stays(with_held, way):
    RELEASES[way](with_held, force=True)
    store(with_held).remove("v2")
    assert store(with_held).load("v2").version == "v2"


def test_a_removal_that_was_killed_refuses_a_release_and_ends_later(with_held, monkeypatch):
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(Storage, "delete", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        store(with_held).remove("v2")
    with pytest.raises(AdloomError, match="has just removed model v2"):
        release_model(with_held, "v2", force=True)
    store(with_held).remove("v2")
    assert not Storage(with_held).list("models/v2")


def test_a_retraining_can_replace_a_model_that_has_followed(settings, caplog):
    list(hourly(settings, [0, 1]))
    version = train(settings).version
    assert release_model(settings).body["version"] == version
    assert "has not learnt the newest rows" in caplog.text
    assert store(settings).card(next(follow(settings, once=True)).version).origin.warm_start == version


def test_a_full_vocabulary_makes_room_and_an_erased_user_stays_out(settings):
    size = store(settings).load("v1").encoder.ids
    settings = load_settings(settings.path(""), {"training.max_ids": size})
    learner = Follower(settings)
    list(hourly(settings, [0], learner=learner))
    forget(settings, ["user-1"])
    model = store(settings).load(list(hourly(settings, [1, 2], learner=learner))[-1].version)
    assert model.encoder.ids == size
    assert torch.equal(model.encoder.known_ads[:, 0], torch.arange(model.encoder.ads + 1).int())
    users = model.encoder.encode(pa.table({"feature__who": ["user-1", "user-2"]}), "request").ids
    assert users.any(1).tolist() == [False, True]


def test_models_that_were_trained_apart_follow_too(settings):
    release_model(settings, train(settings, only="ranker").version, force=True)
    before, after = map(store(settings).load, ["v2", list(hourly(settings, [0, 1]))[-1].version])
    assert (before.retriever_key, after.retriever_key) == ("v1", after.version)
    assert after.retrieving.encoder.ads > before.retrieving.encoder.ads
    assert after.ranking.encoder.ads > before.ranking.encoder.ads


def test_the_command(settings):
    def run(*flags):
        command = ["-C", str(settings.path("")), "train", "--follow", "--once", *flags]
        return CliRunner().invoke(app, command, catch_exceptions=False)

    archive(settings, TRAINED_AT, TRAINED_AT + 6 * HOUR)
    lines = [json.loads(line) for line in run("--json", "--port", "0").stdout.splitlines()]
    assert 2 <= len(lines) <= 4 and lines[-1]["version"] == live(settings)
    assert "Nothing is new" in run().stderr
    with pytest.raises(AdloomError, match="train that first"):
        run("--warm-start")


def test_the_share_of_conversions_still_to_come():
    counts = [0] * 16 + [1000] * 16  # none in the first eighth of the window
    assert pending_share(counts, np.array([0, 100, 800, 900]), 800) == pytest.approx([1, 1, 0, 0], abs=0.01)
    assert pending_share(counts, np.array([5]), 0) == 0
