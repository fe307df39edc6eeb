import random

import pytest

from adloom.offline.analysis.compare import compare
from adloom.offline.features.lifecycle import release_features
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases
from adloom.streams import Replay, replay
from adloom.streams.playback.recording import read_recording
from tests.archives import (
    MINUTE,
    T,
    archive_ads,
    archive_events,
    click,
    import_rows,
    logged_ad,
    new_project,
    write_features,
)

YEAR = 365 * 1440 * MINUTE
AD = {"topic": "ads", "value": {"ad_id": "a", "attributes": {"category": "shoes"}}}


@pytest.fixture
def settings(tmp_path):
    return new_project(
        tmp_path,
        recent='clicks.by(user.id).count(window="1h")',
        ever="clicks.by(user.id).count()",
        in_category="clicks.by(ad.category).count()",
    )


def event(arrived_at=None, **fields):
    value = {"type": "click", "user_id": "u", "ad_id": "a"} | fields
    return {"topic": "events", "value": value, "arrived_at": arrived_at}


def request(arrived_at=None, **fields):
    return {"topic": "requests", "value": {"user_id": "u", "debug": True} | fields, "arrived_at": arrived_at}


def values(results, name):
    return [result["ads"][0]["features"][name] for result in results]


def traffic(count, seed=0):
    rng = random.Random(seed)
    for n in range(count):
        now, ad_id, user_id = T + n * MINUTE, rng.choice("abcdef"), rng.choice("uvw")
        if n < 6 or rng.random() < 0.05:
            value = {
                "ad_id": ad_id,
                "bid_micros": rng.randrange(1, 9) * 10**5,
                "attributes": {"category": user_id},
            }
            yield {"topic": "ads", "value": value, "arrived_at": now}
        elif rng.random() < 0.1:
            yield request(now, user_id=user_id)
        else:
            kind, late = rng.choice(["click", "impression"]), rng.choice([0, 0, 90]) * MINUTE
            yield event(now, type=kind, user_id=user_id, ad_id=ad_id, event_id=n // 2, timestamp=now - late)


def test_a_request_sees_exactly_the_earlier_lines(settings):
    results = replay([AD, request(T), event(T), request(), event(T), request(T + 65 * MINUTE)], settings)
    assert values(results, "recent") == [0, 1, 0]
    assert values(results, "ever") == [0, 1, 2]
    assert [result["timestamp"] for result in results] == [T, T, T + 65 * MINUTE]
    assert len({result["request_id"] for result in results}) == 3


def test_an_event_from_the_future_is_refused_by_its_arrival(settings):
    player = Replay(settings)
    lines = [AD, *(event(T, timestamp=t) for t in (T, T + YEAR, T + 1000)), request(T + 2000)]
    (result,) = player.play(read_recording(lines))
    assert result.ads[0].features["ever"] == 2
    assert [(letter.topic, letter.offset) for letter in player.dead_letters] == [("events", 3)]


def test_repeats_tombstones_and_bad_requests(settings):
    gone = {"topic": "ads", "key": "a", "value": None}
    lines = [AD, event(T, event_id="e"), request(), event(T + 1, event_id="e"), request()]
    *served, invalid, empty = replay([*lines, request(slots=-1), gone, request()], settings)
    assert values(served, "ever") == [1, 1]
    assert invalid["status"] == "invalid"
    assert (empty["status"], empty["ads"]) == ("ok", [])


def test_an_event_keeps_its_ad_as_it_was(settings):
    moved = {"topic": "ads", "value": {"ad_id": "a", "attributes": {"category": "hats"}}}
    results = replay([AD, event(T), event(T), moved, event(T + 1), request(), AD, request()], settings)
    assert values(results, "in_category") == [1, 2]


def test_batching_and_eviction_change_nothing(settings, monkeypatch):
    expected = replay(traffic(400), settings)
    monkeypatch.setattr("adloom.streams.playback.replay._BATCH", 1)
    monkeypatch.setattr("adloom.streams.playback.replay._EVICT_EVERY", 1)
    assert len(expected) > 20 and replay(traffic(400), settings) == expected


def test_rank_on_answers_each_such_event_before_the_next(settings):
    settings = load_settings(settings.root, {"rank_on": ["click"]})
    lines = [AD, event(T, event_id=1), event(T, type="view"), event(T, event_id=1), event(T + 1, event_id=2)]
    results = list(Replay(settings, debug=True).play(read_recording(lines)))
    assert [(r.request_id, r.ads[0].features["ever"]) for r in results] == [("event:1", 1), ("event:2", 2)]


def test_history_ends_where_the_recording_begins(settings):
    import_rows(settings, "events", [click(T - 9 * MINUTE)])
    archive_ads(settings, [logged_ad("a", T - MINUTE), logged_ad("later", T + MINUTE)])
    logged_late = click(T - 1, event_id="slow") | {"logged_at": T + 5}
    archive_events(
        settings, 0, [click(T - MINUTE, event_id="old"), logged_late, click(T + 6, event_id="both")]
    )
    lines = [request(T), event(T + 6, event_id="both"), event(T + 7, event_id="old"), request()]
    lines += [event(T + 8, timestamp=T - 10 * MINUTE), request()]
    results = replay(lines, settings, from_history=True)
    assert values(results, "ever") == [3, 4, 4]
    assert [result["counts"]["indexed"] for result in results] == [1, 1, 1]
    assert replay([request(T)], settings)[0]["ads"] == []


def test_another_features_file_or_model(settings):
    write_features(settings.root, "other.py", only="clicks.by().count()")
    (result,) = replay(
        [AD, event(T), request()], settings, features=settings.root / "other.py", model="baseline"
    )
    assert result["ads"][0]["features"] == {"only": 1}
    with pytest.raises(AdloomError, match="no model 'v9'"):
        replay([], settings, model="v9")
    assert not (settings.root / "data").exists()


def test_a_version_does_not_differ_from_itself(settings):
    found = compare(traffic(200), settings)
    assert found.requests > 10 and found.overlap == 1
    assert (found.changed_winners, found.changed_rankings, found.features_moved) == (0, 0, [])
    assert found.score_shifts["p_click"].mean_absolute == 0


def test_compare_names_the_features_that_moved_since_the_release(settings):
    release_features(settings)
    count = "clicks.by(user.id).count"
    write_features(settings.root, recent=f'{count}(window="3h")', ever=f"{count}()", new="ad.category")
    lines = [AD, event(T), event(T), request(debug=False), request(T + 120 * MINUTE, debug=False)]
    found = compare(lines, settings)
    (moved,) = found.features_moved
    assert (moved.name, moved.compared, moved.moved, moved.mean_absolute_shift) == ("recent", 2, 1, 2)
    assert (found.features_added, found.features_removed) == (["new"], ["in_category"])


def test_compare_sees_a_change_of_settings(settings):
    Releases(Storage(settings)).record_settings(settings)
    found = compare([AD, request(T)], load_settings(settings.root, {"auction.pricing": "first"}))
    assert found.score_shifts["price_micros"].mean == 1_000_000
