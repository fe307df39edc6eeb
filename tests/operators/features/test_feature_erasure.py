"""Editing erased users out of feature state, against a fold of the events without them."""

import random

import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.features import ad, context, cross, erasure, event, events, hour, user
from adloom.operators.features.kernels.rows import KEY_SALT
from adloom.operators.features.scopes import Scope, gives_user_ids, scopes
from adloom.operators.tables.users import mixed
from adloom.operators.tasks import run_now
from adloom.schemas.erasure.rows import events_without
from adloom.schemas.erasure.users import ErasedUsers, new_erasure, word_of
from tests.operators.features.feature_helpers import (
    DAY,
    HOUR,
    T,
    compiled,
    engine_of,
    event_table,
    query_table,
)

GONE = ["victim-0", "victim-1", "7"]
USERS = [*GONE, *(f"other-{number}" for number in range(40))]
ADS = ["7", "a", "b"]  # one has the id of an erased user
EARLIER = {"window": "1d", "offset": "1h"}
BY_USER = [
    events.by(user.id).count(),
    events.by(user.id).last(context.country, n=3, window="7d"),
    events.by(user.id).quantile(event.value, 0.5),
    events.by(user.id).top(ad.id, n=2),
]
BY_USER_AND_MORE = [
    events.by(user.id, ad.id).count(),
    events.by(user.id, ad.category, hour()).sum(event.value),
    events.by(user.id, ad.tags).count(window="7d"),
    events.by(user.id, context.member).first(ad.id),
]
SHARED = [
    events.by(ad.id).count(),
    events.by(ad.id).distinct(user.id),
    events.by(ad.id).distinct(user.id, **EARLIER),
    events.by(ad.id).last(user.id, n=50),
    events.by(ad.id).last(user.id, n=5, **EARLIER),
    events.by(ad.id).first(user.id),
    events.by(ad.id).top(user.id, n=50),
    events.by(ad.id).last(context.country, n=50),
    events.by().last(ad.id, n=20),
]


def erased_users(ids=GONE):
    return ErasedUsers([(new_erasure(ids, T + DAY, ["context__country", "context__member"], []), b"key")])


def traffic(count, seed=0, users=USERS):
    pick = random.Random(seed)
    rows = []
    for number in range(count):
        user_id, ad_id = pick.choice(users), pick.choice(ADS)
        rows.append({
            "event_id": f"{user_id}/{seed}/{number}", "user_id": user_id, "ad_id": ad_id,
            "timestamp": T - 3 * HOUR + 1000 * number + seed, "value": pick.randrange(9),
            "ad__category": f"of-{ad_id}", "ad__tags": ["all", ad_id], "context__member": pick.random() < 0.5,
            "context__country": pick.choice(["de", "fr", "friend of victim-1", f"home of {user_id}"]),
        })  # fmt: skip
    return event_table(rows)


def values(engine, graphs, users):
    rows = [
        {"user_id": user_id, "ad_id": ad_id, "ad__category": f"of-{ad_id}", "ad__tags": ["all", ad_id]}
        | {"context__member": True, "timestamp": T - HOUR}
        for user_id in users
        for ad_id in ADS
    ]
    found = engine.values(query_table(rows), [graph.id for graph in graphs])
    return [found.column(graph.id).to_pylist() for graph in graphs]


def stored_bytes(engine):
    return b"".join(array.tobytes() for array in run_now(engine.snapshot()).values())


@pytest.mark.parametrize(
    ("expression", "scope"),
    [
        (events.by(user.id).count(), Scope.USER),
        (events.by(ad.category, user.id).last(user.id), Scope.USER),
        (events.by(ad.id).distinct(user.id), Scope.MIXED),
        (events.by(user.id.fill_null(context.country)).count(), Scope.MIXED),
        (events.by(cross(user.id, buckets=10)).count(), Scope.MIXED),
        (events.where(~user.id.is_null()).by(ad.id).count(), Scope.GLOBAL),
        (events.by().count(), Scope.GLOBAL),
    ],
)
def test_each_aggregate_is_marked(expression, scope):
    assert list(scopes([compiled(expression)]).values()) == [scope]


def test_a_feature_gives_user_ids_only_if_its_text_can_be_one():
    given = [user.id, events.by(ad.id).last(user.id, n=2), events.by(ad.id).top(user.id, n=2)[0]]
    others = [events.by(user.id).last(ad.id), events.by(ad.id).distinct(user.id), cross(user.id, buckets=9)]
    assert [gives_user_ids(compiled(each)) for each in given + others] == [True] * 3 + [False] * 3


def test_edited_state_is_that_of_the_events_without_the_users(monkeypatch):
    monkeypatch.setattr(erasure, "_STEP", 16)
    own = [compiled(each) for each in BY_USER + BY_USER_AND_MORE]
    graphs, erased = own + [compiled(each) for each in SHARED], erased_users()
    before, later = traffic(1500), events_without(traffic(600, seed=1), erased)
    edited, folded = engine_of(*graphs), engine_of(*graphs)
    edited.fold(before)
    folded.fold(pa.concat_tables([events_without(before, erased), later]))
    assert b"victim" in stored_bytes(edited)

    fresh, search = edited.entangled(T, erased.words)  # as if every event had expired
    assert fresh is None and search.needs_events
    search.see(before.filter(pa.compute.field("user_id") == "other-0"))
    pieces = iter(later.to_batches(2))
    for _ in edited.erasing(erased, search.found()):  # with folds and evictions between its steps
        if batch := next(pieces, None):
            edited.fold(pa.Table.from_batches([batch]))
            next(edited.evicting(T - 4 * HOUR), None)
    edited.fold(pa.Table.from_batches(list(pieces), later.schema))

    ours, theirs = values(edited, graphs, USERS), values(folded, graphs, USERS)
    assert [at for at in range(len(graphs)) if ours[at] != theirs[at]] == []
    assert values(edited, own, GONE) == values(edited, own, ["nobody"] * len(GONE))
    stored = stored_bytes(edited)
    assert stored.count(b"victim") == 0
    words = np.array([word_of(id_) for id_ in GONE[:2]])
    with_ad = [mixed(mixed(words) ^ word_of("a")), mixed(mixed(np.array([word_of("a")])) ^ words)]
    keys = np.concatenate([mixed(words), *with_ad]) ^ KEY_SALT | 1
    for word in np.concatenate([words, mixed(words) >> 1 & 2**63 - 1, keys]):
        assert stored.count(word.tobytes()) == 0


def test_stores_whose_events_are_kept_are_folded_again():
    graphs = [compiled(events.by(user.id, ad.id).count(window=each)) for each in ("1d", "30d")]
    graphs += [compiled(events.by(user.id).count()), compiled(events.by(ad.id).count())]
    engine, erased = engine_of(*graphs), erased_users()
    engine.fold(rows := traffic(300))
    engine.evict(T - HOUR)
    assert len(engine.entangled(None, erased.words)[0].bytes_in_use()) == 2
    fresh, search = engine.entangled(T - 7 * DAY, erased.words)
    assert len(fresh.bytes_in_use()) == 1 and search and not search.needs_events

    others = values(engine, graphs, USERS[3:])
    fresh.fold(events_without(rows, erased))
    engine.take_over(fresh)
    search.see(pa.table({"ad_id": ADS}))
    run_now(engine.erasing(erased, search.found()))
    assert values(engine, graphs, USERS[3:]) == others
    assert values(engine, graphs[:3], GONE) == [[0] * 9] * 3


def test_a_full_sketch_keeps_its_estimate():
    graph, users = compiled(events.by().distinct(user.id)), [f"user-{number}" for number in range(5000)]
    engine, erased = engine_of(graph), erased_users(users[::2])
    engine.fold(event_table([{"user_id": each} for each in users]))
    ((before, *_),) = values(engine, [graph], ["u"])
    run_now(engine.erasing(erased, {}))
    assert values(engine, [graph], ["u"])[0][0] == pytest.approx(before, abs=1)
    assert not np.isin(
        mixed(erased.words) >> 1 & 2**63 - 1, np.frombuffer(stored_bytes(engine), np.int64)
    ).any()
