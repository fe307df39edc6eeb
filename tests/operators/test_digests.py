"""A shard that folds digests of the others' events, against one that folds those events."""

import random

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from adloom.operators.digests import decode_digests, encode_digest, joined
from adloom.operators.features import ad, context, event, events, feature, user
from adloom.operators.features.compiler import compile_feature
from adloom.operators.features.kernels.rows import KEY_SALT
from adloom.operators.intake import partition_of
from adloom.operators.state import State
from adloom.operators.tables.sorted_runs import keys_of
from adloom.operators.tables.users import are_held, may_be_held, mixed
from adloom.operators.tasks import run_now
from adloom.schemas.attributes import Attributes
from adloom.schemas.erasure.users import ErasedUsers, new_erasure
from adloom.schemas.messages import Positions, ReleaseNumbers
from adloom.schemas.settings import Settings
from adloom.schemas.shards import Shard
from adloom.schemas.tables import CAMPAIGN_SCHEMA, event_schema
from adloom.streams.worker.log import Merged
from adloom.streams.worker.replica import Replica

T, MINUTE = 1_767_268_800_000, 60_000
OWN = Shard(0, 2)
USERS = [name for number in range(16) if not OWN.holds(name := f"shopper-{number:04}")]
SETTINGS = Settings(
    attributes={"ad": {"brand": "string"}, "context": {"country": "string", "page": "string"}}
)
SCHEMA = event_schema(SETTINGS.attributes)
OF_ADS = {
    "clicks": events.where(event.type == "click").by(ad.brand).count(window="1h"),
    "own": events.by(user.id, context.page).count(),
}
OF_PEOPLE = OF_ADS | {
    "by_country": events.by(ad.id, context.country).sum(event.value),
    "visitors": events.by(ad.id).distinct(user.id),
    "last_page": events.by(ad.id).last(context.page),
}


def replica_of(features):
    graphs = {
        name: compile_feature(feature(each, name=name), SETTINGS.attributes)
        for name, each in features.items()
    }
    state = State(SETTINGS, graphs, shard=OWN)
    terms = {"timestamp": T, "received_at": T, "daily_budget_micros": 9000, "pacing": "even"}
    state.fold_campaigns(pa.Table.from_pylist([{"campaign_id": "c1"} | terms], CAMPAIGN_SCHEMA))
    return Replica(state, Positions(0, (0, 0), ()), ReleaseNumbers(1, 0))


def random_events(pick, count):
    """Of few decisions, so that they are shown, clicked and voided again and again."""
    rows = []
    for _ in range(count):
        terms, at = random.Random(number := pick.randrange(60)), T + pick.randrange(40 * MINUTE)
        user_id, ad_id = terms.choice([*USERS, None]), terms.choice("abc")
        row = {
            "event_id": f"e{pick.random()}",
            "type": pick.choices(["impression", "click", "conversion", "void"], [8, 6, 1, 1])[0],
            "user_id": user_id,
            "ad_id": ad_id,
            "ad__brand": terms.choice(["x", "y", None]),
            "context__country": pick.choice(["de", "fr"]),
            "context__page": pick.choice(["home", f"profile of {pick.choice(USERS)}"]),
            "value": pick.randrange(9),
        } | dict.fromkeys(("timestamp", "received_at", "logged_at"), at)
        decision = {
            "decision_id": f"2.abcd.{number:08}" + "x" * 40,
            "decision_status": terms.choices(["valid", "test", "expired"], [8, 1, 1])[0],
            "decision_time": T - terms.randrange(40 * MINUTE),
            "decision_user_id": user_id,
            "decision_ad_id": ad_id,
            "decision_campaign_id": (campaign := terms.choice(["c1", "c2", None])),
            "bid_type": terms.choice(["cpc", "cpc", "cpm"]),
            "price_micros": terms.randrange(1000),
            "repeat_window_ms": terms.choice([None, 10 * MINUTE]),
            "paced_ppm": terms.randrange(10**6) if campaign == "c1" else None,
            "pace_steps": terms.randrange(9),
        }
        rows.append(row | decision if pick.random() < 0.9 else row)
    return pa.Table.from_pylist(rows, SCHEMA)


def digested(replica, tables):
    columns = replica.digest_columns()
    wanted = pa.schema(field for field in SCHEMA if field.name in columns)
    # Intake's columns may be more, and may change between two digests.
    encoded = [encode_digest(table, columns | {"value"} if len(table) > 5 else columns) for table in tables]
    table, sales = joined(list(decode_digests(encoded, wanted)), wanted.names)
    return Merged("events", table, {}, sales)


def observed(replica):
    state, now = replica.state, T + 41 * MINUTE
    queries = [
        {"timestamp": now, "ad_id": ad_id, "ad__brand": brand, "context__country": country}
        for ad_id, brand in zip("abc", "xyx", strict=True)
        for country in ("de", "fr")
    ]
    ids = [graph.id for graph in state.graphs.values()]
    values = state.features.values(pa.Table.from_pylist(queries, SCHEMA), ids)
    campaigns = state.ledger.campaigns
    assert not state.ledger.failed and not values.failed
    return (
        [values.column(each).to_pylist() for each in ids],
        state.ledger.charged_micros(),
        campaigns.stopped(now),
        campaigns.pacer.describe("c1", now),
        campaigns.pacer.traffic.counts,
    )


@pytest.mark.parametrize("features", [OF_ADS, OF_PEOPLE], ids=["ads", "people"])
@pytest.mark.parametrize("seed", range(6))
def test_digests_give_the_state_that_their_events_do_through_an_erasure(features, seed):
    pick, plain, quick = random.Random(seed), replica_of(features), replica_of(features)
    for step in range(12):
        if step == 5:
            erased = ErasedUsers([(new_erasure(USERS[:2], T + 20 * MINUTE, ["context__country"], []), b"k")])
            plain.suppress(erased), quick.suppress(erased)
        tables = [random_events(pick, pick.choice([1, 5, 30])) for _ in range(pick.randint(1, 3))]
        for table in tables:
            plain.fold(Merged("events", table, {}), live=False)
        batch = digested(quick, tables)
        assert quick.can_fold(batch)
        quick.fold(batch, live=False)
        assert observed(quick) == observed(plain)
    assert set(plain.state.ledger.charged_micros()) == {"c1", "c2", ""}


def test_a_digest_names_no_user_unless_everybodys_aggregates_read_what_erasure_changes():
    data = encode_digest(random_events(random.Random(0), 200), replica_of(OF_ADS).digest_columns())
    assert b"shopper" not in data and b"2.abcd" not in data


def test_a_digest_is_not_used_for_more_than_it_holds():
    lean, wide, table = replica_of(OF_ADS), replica_of(OF_PEOPLE), random_events(random.Random(0), 9)
    batch = digested(lean, [table])
    assert not wide.can_fold(batch)
    with lean.tap():
        assert not lean.can_fold(batch) and lean.digest_columns() is None

    data, brand = encode_digest(table, lean.digest_columns()), SCHEMA.field("ad__brand")
    declared_anew = event_schema(Attributes(ad={"brand": "text"})).field("ad__brand")
    newer = msgspec.msgpack.encode([2, *msgspec.msgpack.decode(data)[1:]])
    damaged = msgspec.msgpack.encode([1, 0, b"damaged", [], 0, []])
    assert all(decode_digests([data], pa.schema([brand])))
    for each, field in (
        (data, SCHEMA.field("value")),
        (data, declared_anew),
        (newer, brand),
        (b"", brand),
        (damaged, brand),
    ):
        assert list(decode_digests([each], pa.schema([field]))) == [None]


def test_charges_past_64_bits_are_summed_exactly():
    click = {"type": "click", "decision_status": "valid", "bid_type": "cpc", "price_micros": 10**15}
    rows = [click | {"decision_id": f"d{number}", "decision_time": T} for number in range(20)]
    (state := replica_of({}).state).fold_events(pa.Table.from_pylist(rows, SCHEMA))
    assert state.ledger.charged_micros() == {"": 20 * 10**15} and run_now(state.ledger.snapshot())


def test_a_partition_is_a_shard_and_a_stored_key_fits_its_own_shard_and_one_more():
    ids = pa.array([f"user-{number}" for number in range(4000)])
    partitions, words = partition_of(pa.table({"user_id": ids, "ad_id": ids}), 8), keys_of(ids)
    stored = (mixed(words) ^ KEY_SALT | 1) ^ KEY_SALT
    for shard in Shard.all(8):
        held, maybe = are_held(words, shard), may_be_held(stored, shard)
        assert np.array_equal(held, partitions == shard.number)
        assert maybe[held].all() and maybe.mean() < 2.2 / 8
