import pytest

from adloom.offline.features import lifecycle
from adloom.offline.features.lifecycle import (
    list_features,
    release_features,
    release_first_features,
    retire_features,
    roll_back_features,
)
from adloom.offline.features.trial import sample_history
from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings import load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases
from tests.archives import T, archive_events, click, import_rows, new_project, write_features


def count(window):
    return f"clicks.by(user.id).count(window={window!r})"


@pytest.fixture
def settings(tmp_path):
    return new_project(tmp_path, a=count("1h"), b="ad.category")


def releases(settings):
    return Releases(Storage(settings))


def live(settings):
    return {name: graph["id"] for name, graph in releases(settings).features().items()}


def actions(report):
    return {change.name: change.action for change in report.features}


def edit_and_release(settings, **bodies):
    write_features(settings.root, **bodies)
    release_features(settings)
    return live(settings)


def release_model_on(settings, *names):
    graphs = releases(settings).features()
    releases(settings).publish("model", {"version": "v3", "features": [graphs[name] for name in names]})


def test_of_seven_with_two_broken_five_go_live(settings):
    good = {f"n{hours}": count(f"{hours}h") for hours in range(1, 6)}
    write_features(settings.root, raises="1 / 0", **good, mistyped="ad.category + 1")
    report = release_features(settings)
    assert not report.ok
    assert actions(report) == dict.fromkeys(good, "new") | {"raises": "failed", "mistyped": "failed"}
    assert live(settings).keys() == good.keys()


def test_the_same_meaning_publishes_nothing(settings):
    assert release_features(settings).number == 1
    write_features(settings.root, b="ad.category", a=count("60m"))
    report = release_features(settings)
    assert report.ok and report.number is None and set(actions(report).values()) == {"unchanged"}


def test_a_live_feature_survives_being_broken_or_deleted_in_the_file(settings):
    before = edit_and_release(settings, a=count("1h"), b="ad.category")
    assert edit_and_release(settings, a="1 / 0") == before


def test_named_features_are_released_alone(settings):
    assert actions(release_features(settings, ["b"])) == {"b": "new"}
    with pytest.raises(UsageError, match="did you mean 'a'"):
        release_features(settings, ["aa"])
    assert list(live(settings)) == ["b"]


def test_a_feature_that_outgrows_its_memory_on_the_sample_fails_alone(tmp_path):
    toml = "[feature_store]\nmemory_limit_mb = 0.5\n"
    bodies = {"huge": "clicks.by(user.id).last(ad.id, n=50)", "small": "clicks.by().count()"}
    settings = new_project(tmp_path, toml, **bodies, empty="clicks.by().mean(event.value)")
    import_rows(settings, "events", [click(T + n, user_id=f"u{n}") for n in range(20_000)])
    report = release_features(settings)
    assert actions(report) == {"huge": "failed", "small": "new", "empty": "new"}
    assert "memory" in report.features[0].error
    assert [bool(change.note) for change in report.features] == [False, False, True]


def test_the_sample_is_the_newest_of_the_log_and_then_of_the_imports(settings, monkeypatch):
    monkeypatch.setattr("adloom.offline.features.trial.SAMPLE_EVENTS", 10)
    import_rows(settings, "events", [click(T + n) for n in range(20)])
    archive_events(settings, 0, [click(T + n) for n in range(20, 27)], per_file=3)
    sample = sample_history(settings)
    assert sample.events["timestamp"].to_pylist() == [T + n for n in range(17, 27)]
    assert sample.total_events == 27


def test_rollback_walks_back_through_one_features_versions(settings):
    first, second, third = (edit_and_release(settings, a=count(w), b=count(w)) for w in ("1h", "2h", "3h"))
    assert roll_back_features(settings, ["a"]).features[0].note is None
    assert live(settings) == third | {"a": second["a"]}
    roll_back_features(settings, ["a"])
    assert live(settings) == third | {"a": first["a"]}
    with pytest.raises(AdloomError, match="no earlier version"):
        roll_back_features(settings, ["b", "a"])
    assert live(settings)["b"] == third["b"]


def test_rollback_undoes_a_retirement_and_steps_over_an_old_one(settings):
    first = edit_and_release(settings, a=count("1h"))
    retire_features(settings, ["a"])
    assert live(settings) == {}
    roll_back_features(settings, ["a"])
    assert live(settings) == first
    retire_features(settings, ["a"])
    edit_and_release(settings, a=count("2h"))
    roll_back_features(settings, ["a"])
    assert live(settings) == first


def test_a_replaced_version_is_warm_only_for_its_time(settings):
    edit_and_release(settings, a=count("1h"))
    edit_and_release(settings, a=count("2h"))
    assert [(each.status, each.release) for each in list_features(settings)] == [("live", 2), ("warm", 1)]
    impatient = load_settings(settings.root, {"feature_store.keep_warm": "0s"})
    assert [each.status for each in list_features(impatient)] == ["live"]
    assert "backfill" in roll_back_features(impatient, ["a"]).features[0].note


def test_retiring_a_models_input_is_refused_and_names_the_model(settings):
    release_features(settings)
    release_model_on(settings, "a")
    with pytest.raises(AdloomError, match=r"'a'.*v3"):
        retire_features(settings, ["b", "a"])
    assert live(settings).keys() == {"a", "b"}
    retire_features(settings, ["b"])
    releases(settings).publish("model", {"version": "baseline"})
    retire_features(settings, ["a"])
    assert live(settings) == {}


def test_an_edit_leaves_the_models_version_pinned(settings):
    old = edit_and_release(settings, a=count("1h"))
    release_model_on(settings, "a")
    new = edit_and_release(settings, a=count("2h"))
    listed = list_features(load_settings(settings.root, {"feature_store.keep_warm": "0s"}))
    assert [(each.id, each.status, each.pinned_by) for each in listed] == [
        (new["a"], "live", None),
        (old["a"], "pinned", "v3"),
    ]


def test_only_the_first_run_releases_even_when_two_race(settings, monkeypatch):
    def overtaken(settings):
        monkeypatch.undo()
        release_first_features(settings)
        return sample_history(settings)

    monkeypatch.setattr(lifecycle, "sample_history", overtaken)
    release_first_features(settings)
    write_features(settings.root, c=count("2h"))
    release_first_features(settings)
    assert len(releases(settings).history("features")) == 1
    assert live(settings).keys() == {"a", "b"}
