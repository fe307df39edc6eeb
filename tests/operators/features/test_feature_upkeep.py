"""Eviction in steps, and snapshots of the first format, against an engine that only folds.

With the release c12fbf5 first on PYTHONPATH, running this module writes `format_1.npz`.
"""

import random
from pathlib import Path

import numpy as np
import pytest

from adloom.operators.features import ad, event, events, user
from adloom.schemas.errors import AdloomError
from tests.operators.features.feature_helpers import (
    HOUR,
    MINUTE,
    T,
    compiled,
    engine_of,
    event_table,
    query_table,
)

FORMAT_1 = Path(__file__).with_name("format_1.npz")
_WINDOW = {"window": "1h"}
_BY_USER, _BY_TAG = events.by(user.id), events.where(event.type == "click").by(ad.tags)
GRAPHS = [
    compiled(each)
    for each in (
        _BY_USER.count(**_WINDOW),
        _BY_USER.sum(event.value, **_WINDOW),
        _BY_USER.stddev(event.value, **_WINDOW),
        _BY_USER.min(event.value, **_WINDOW),
        _BY_USER.decayed_sum(half_life="10m", **_WINDOW),
        _BY_USER.distinct(ad.id, **_WINDOW),
        _BY_USER.time_since_last(**_WINDOW),
        _BY_USER.last(event.id, n=5, window="2h"),
        _BY_TAG.count(**_WINDOW),
        _BY_TAG.last(ad.id, **_WINDOW),
        events.by(ad.id).count(),
        events.by(ad.id).max(event.value),
        events.by().last(event.id, n=3),
    )
]
IDS = [graph.id for graph in GRAPHS]


def subject(rng, now):
    """Users and tags come and go with the time."""
    recent = (now - T) // MINUTE
    tags = [f"t{recent // 4 + rng.randrange(9)}" for _ in range(rng.randrange(3))]
    return {
        "user_id": f"u{recent + int(rng.expovariate(0.03))}",
        "ad_id": f"a{rng.randrange(9)}",
        "ad__tags": tags,
    }


def batch(rng, now, count):
    return event_table(
        subject(rng, now)
        | {
            "event_id": f"{rng.random()}" * rng.randint(1, 3),
            "type": rng.choice(["click", "impression"]),
            "timestamp": now - int(rng.expovariate(1 / (20 * MINUTE))),
            "value": rng.choice([None, rng.random()]),
        }
        for _ in range(count)
    )


def assert_agree(engine, reference, rng, now):
    asked = query_table(subject(rng, now - rng.randrange(2 * HOUR)) | {"timestamp": now} for _ in range(60))
    found, expected = (each.values(asked, IDS) for each in (engine, reference))
    assert not found.failed
    for id_ in IDS:
        assert found.column(id_) == expected.column(id_)


@pytest.mark.parametrize("seed", range(3))
def test_folds_queries_snapshots_and_releases_may_come_between_the_steps_of_an_eviction(seed, monkeypatch):
    from adloom.operators.features import group, texts
    from adloom.operators.tasks import run_now

    for module, name, value in [(group, "SWEEP_BUDGET", 300), (texts, "_STEP", 40), (texts, "_MIN_TEXTS", 9)]:
        monkeypatch.setattr(module, name, value)
    rng, engine, reference, task, paused = (
        random.Random(seed),
        engine_of(*GRAPHS),
        engine_of(*GRAPHS),
        iter(()),
        0,
    )
    for now in range(T, T + 12 * HOUR, 4 * MINUTE):
        logged = batch(rng, now, rng.randrange(60))
        engine.fold(logged)
        reference.fold(logged)
        for _ in range(rng.randrange(12)):
            if next(task, "ended") == "ended":
                task = engine.evicting(now)
                break
        else:
            paused += 1
        if (chance := rng.random()) < 0.03:
            engine.restore(run_now(engine.snapshot()))
        elif chance < 0.06:
            engine.switch(GRAPHS)
        assert_agree(engine, reference, rng, now)
    engine.evict(now)
    assert paused > 30 and engine.nbytes < reference.nbytes / 3


def history():
    rng = random.Random(0)
    return [batch(rng, now, 50) for now in range(T, T + HOUR, 10 * MINUTE)]


def test_a_snapshot_of_the_first_format_opens_whole_and_goes_on():
    rng, engine, reference = random.Random(1), engine_of(*GRAPHS), engine_of(*GRAPHS)
    for logged in history():
        reference.fold(logged)
    arrays = dict(np.load(FORMAT_1))
    assert arrays["format"][0] == 1
    engine.restore(arrays)
    assert engine.missing(GRAPHS) is None
    for now in range(T + HOUR, T + 4 * HOUR, 20 * MINUTE):
        assert_agree(engine, reference, rng, now)
        engine.evict(now)
        engine.fold(logged := batch(rng, now, 50))
        reference.fold(logged)
    with pytest.raises(AdloomError, match="damaged"):
        engine.restore(arrays | {name: arrays[name][:-1] for name in arrays if name.endswith(".table")})


if __name__ == "__main__":
    released = engine_of(*GRAPHS)
    for table in history():
        released.evict(T)
        released.fold(table)
    np.savez_compressed(FORMAT_1, **released.snapshot())
