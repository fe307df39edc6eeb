import pytest

from adloom.offline.features.lifecycle import release_features
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Counts, Positions, ReleaseNumbers, Result
from adloom.schemas.settings import load_settings
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases
from adloom.streams.playback.rebuild import Rebuilder
from tests.archives import (
    T,
    answer_again,
    archive_ads,
    archive_events,
    click,
    logged_ad,
    new_project,
    write_features,
)


@pytest.fixture
def settings(tmp_path):
    """Partition 0 has clicks worth 1 and partition 1 clicks worth 10, so a total spells the positions."""
    settings = new_project(tmp_path, total="clicks.by(ad.id).sum(event.value)")
    release_features(settings)
    archive_ads(settings, [logged_ad("a", T), logged_ad("b", T)])
    for partition, value in enumerate([1, 10]):
        archive_events(settings, partition, [click(T + n, value=value) for n in range(9)], per_file=4)
    return settings


def result(events, catalog=1, **releases):
    numbers, positions = ReleaseNumbers(**{"features": 1} | releases), Positions(catalog, events)
    return Result("r", None, T + 99, "ok", "baseline", numbers, positions, {"debug": True}, Counts(), [])


def test_two_workers_that_overtake_each_other_each_keep_one_state(settings):
    rebuilder, states = Rebuilder(settings), set()
    for first, second in [(2, 0), (0, 2), (4, 1), (1, 5), (6, 6), (9, 3), (6, 9)]:
        past = result((first, second))
        assert answer_again(rebuilder, past).ads[0].features == {"total": first + 10 * second}
        states.add(rebuilder.state_at(past))
    assert len(states) == 2


def test_a_result_gets_the_catalogue_and_the_releases_of_its_time(settings):
    floored = load_settings(settings.root, {"auction.floor_micros": 10**12})
    number = Releases(Storage(settings)).record_settings(floored)
    write_features(settings.root, total="clicks.by(ad.id).count()")
    release_features(settings)
    rebuilder = Rebuilder(settings)
    pasts = [result((1, 1), 2, features=2), result((1, 1)), result((1, 1), settings=number)]
    totals = [[ad.features["total"] for ad in answer_again(rebuilder, past).ads] for past in pasts]
    assert totals == [[2, 0], [11], []]


def test_a_result_that_the_archive_does_not_cover_is_refused(settings):
    with pytest.raises(AdloomError, match="let intake run"):
        Rebuilder(settings).state_at(result((10, 0)))
    Storage(settings).delete(Storage(settings).list("archive/events")[0])
    with pytest.raises(AdloomError, match="lacks offsets 0 to 3"):
        Rebuilder(settings).state_at(result((9, 0)))
