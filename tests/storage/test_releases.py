from concurrent.futures import ThreadPoolExecutor

import pytest

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings, load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases


def test_writers_that_race_each_get_their_own_number(tmp_path):
    def publish(index):
        return Releases(Storage(tmp_path)).publish("features", {f"f{index}": {}}).number

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(publish, range(24))) == list(range(1, 25))
    assert len(Releases(Storage(tmp_path)).features()) == 24


def test_features_as_of_each_release(tmp_path):
    releases = Releases(Storage(tmp_path))
    releases.publish("features", {"a": {"v": 1}, "b": {"v": 1}})
    second = releases.publish("features", {"a": {"v": 2}, "b": None})
    assert releases.features(0) == {}
    assert releases.features(1) == {"a": {"v": 1}, "b": {"v": 1}}
    assert releases.features() == {"a": {"v": 2}}
    assert [version.replaced_at for version in releases.feature_versions()["a"]] == [second.timestamp, None]


def test_settings_are_recorded_when_they_change_and_hold_no_secret(tmp_path):
    releases = Releases(Storage(tmp_path))
    first = load_settings(tmp_path, {"auction.key": "a secret of enough length to sign"})
    second = load_settings(tmp_path, {"retrieval.k": 5})
    assert [releases.record_settings(each) for each in (first, first, second)] == [1, 1, 2]
    assert releases.settings_at(2, first).retrieval.k == 5
    assert releases.settings_at(2, first).auction.key == first.auction.key
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.rglob("*.json"))


def test_a_newer_format_is_refused(tmp_path):
    Storage(tmp_path).write("releases/model/00000001.json", b'{"format": 2}')
    with pytest.raises(AdloomError, match="upgrade adloom"):
        Releases(Storage(tmp_path)).latest("model")


def test_a_setting_that_a_release_lacks_had_its_default_then(tmp_path):
    releases, plain = Releases(Storage(Settings(root=tmp_path))), Settings(root=tmp_path)
    releases.publish("settings", {"attributes": {"ad": {}, "context": {}}, "auction": {"floor_micros": 0}})
    assert releases.record_settings(plain) == 1
    changed = Settings(
        auction={"min_p_click": 0.5, "key": "k" * 32},
        search={"language": "none"},
        attributes={"candidate": {"bm25": "float"}},
    )
    then = releases.settings_at(1, changed)
    assert (then.auction.min_p_click, then.search, then.attributes) == (0, plain.search, plain.attributes)
    assert then.auction.key == changed.auction.key
    assert releases.settings_at(releases.record_settings(changed), plain).search.language == "none"
