import json
import mmap
import random
import weakref

import pyarrow as pa
import pytest

from adloom.operators.cutover import Cutover
from adloom.operators.intake import admit, by_partition, partition_of
from adloom.operators.tables.catalog import Catalog
from adloom.operators.tables.deduplicator import Deduplicator
from adloom.schemas.codecs.decoder import Decoder
from adloom.schemas.decisions import Decision, Signer, new_key
from adloom.storage.ad_history import AdHistory

T = 1767268800000


def ids_at(ids, time):
    same = {"type": "click", "user_id": "u", "ad_id": "a", "received_at": time, "logged_at": time}
    columns = {name: pa.repeat(value, len(ids)) for name, value in same.items()}
    return pa.table({"event_id": pa.array(ids, pa.string()), **columns})


@pytest.mark.parametrize("horizon", [0, 1, 40, 10**6])
def test_repeats_are_dropped_as_a_dictionary_would(horizon):
    draw, seen, logged, now = random.Random(horizon), Deduplicator(horizon), {}, T
    for _ in range(150):
        now += draw.randrange(3)
        ids = [str(draw.randrange(20_000)) for _ in range(draw.randrange(400))]
        expected = []
        for each in ids:
            if each not in logged or now - logged[each] >= horizon:
                logged[each] = now
                expected.append(each)
        assert seen.fresh(ids_at(ids, now))["event_id"].to_pylist() == expected


def test_ids_past_the_horizon_free_their_memory():
    seen = Deduplicator(5)
    for step in range(200):
        seen.fresh(ids_at([f"{step}-{number}" for number in range(1000)], T + step))
    assert seen.nbytes <= 32 * 6000


def test_an_outgrown_table_goes_back_to_the_system():
    seen = Deduplicator(10**6)
    seen.fresh(ids_at(list(map(str, range(10_000))), T))
    mapping = weakref.ref(seen._slots.base)
    assert isinstance(mapping(), mmap.mmap)
    seen.fresh(ids_at(list(map(str, range(10_000, 30_000))), T))
    assert mapping() is None


def test_events_that_only_share_an_id_all_count_once(attributes):
    shown = {"event_id": "e", "type": "impression", "user_id": "u", "ad_id": "a"}
    others = [{"type": "click"}, {"ad_id": "b"}, {"user_id": "v"}, {"user_id": "a", "ad_id": "u"}]
    values, seen = [shown, *(shown | other for other in others)], Deduplicator(1000)
    counts = [len(seen.fresh(Decoder(attributes).decode("events", values * 2, T + n).table)) for n in (0, 1)]
    assert counts == [5, 0]


def test_an_offset_that_is_used_again_names_another_event(attributes):
    decoder, seen, click = Decoder(attributes), Deduplicator(1000), {"type": "click", "user_id": "u"}
    assert [len(seen.fresh(decoder.decode("events", [click], at).table)) for at in (T, T, T + 1)] == [1, 0, 1]


def test_admit_cuts_over_verifies_and_joins(attributes):
    decoder, catalog, signer = Decoder(attributes), Catalog(attributes), Signer([new_key()], 1000)
    catalog.apply(decoder.decode("ads", [{"ad_id": "a", "attributes": {"tags": ["x"]}}], T).table)
    decision = signer.sign(Decision(T, "r", "u", "a", None, 1, "cpc", 5))
    values = [
        {"type": "click", "user_id": "u", "timestamp": T - 1},
        b"bad",
        {"type": "click", "user_id": "u", "decision_id": decision},
        {"type": "click", "ad_id": "other", "decision_id": "forged"},
    ]
    admitted = admit(decoder.decode("events", values, T), catalog, 9, signer, Cutover(T, 1000, []))

    assert [(refusal.index, refusal.code) for refusal in admitted.refusals] == [(0, "cutover"), (1, "format")]
    assert admitted.sources.tolist() == [2, 3]
    names = ["ad_id", "decision_status", "known_ad", "ad__tags", "catalog_offset"]
    assert [tuple(row.values()) for row in admitted.table.select(names).to_pylist()] == [
        ("a", "valid", True, ["x"], 9),
        ("other", "forged", False, None, 9),
    ]


def test_an_imported_event_that_is_sent_again_counts_once(attributes):
    def click(name, time=None):
        return {"type": "click", "user_id": "u", "event_id": name, "timestamp": time}

    decoder = Decoder(attributes)
    imported = decoder.decode(
        "events", [click("old", T - 1001), click("e0:click", T - 5), click("e1", T)], T
    ).table
    live = [
        click("e1", T),
        click("e1"),
        click("e0", T + 1),
        click("e2", T),
        click("old"),
        click("e1", T + 1001),
    ]
    kept = Cutover(T, 1000, [imported]).refuse_imported(decoder.decode("events", live, T + 10**6))
    assert (kept.sources.tolist(), {refusal.code for refusal in kept.refusals}) == ([3, 4, 5], {"cutover"})


def test_an_event_copies_its_ad_but_for_the_bulk(attributes):
    decoder, catalog, bulk = Decoder(attributes), Catalog(attributes), "é" * 30_000
    ads = {
        "small": {"category": "shoes", "tags": ["x"], "colour": "red"},
        "large": {"category": bulk, "tags": ["x", bulk], "story": bulk, "colour": "red", "size": [1, 2]},
        "only bulk": {"category": "hats", "story": bulk},
    }
    table = decoder.decode("ads", [{"ad_id": name, "attributes": ad} for name, ad in ads.items()], T).table
    catalog.apply(table)
    events = decoder.decode("events", [{"type": "click", "ad_id": name} for name in [*ads, "?", "large"]], T)
    large = None, None, {"colour": "red", "size": [1, 2]}
    expected = [("shoes", ["x"], {"colour": "red"}), large, ("hats", None, None), (None, None, None), large]
    for joined in admit(events, catalog, 0, Signer(), None).table, AdHistory(table).join(events.table):
        rows = joined.to_pylist()
        assert [
            (r["ad__category"], r["ad__tags"], json.loads(r["ad_extra"] or "null")) for r in rows
        ] == expected


def test_events_are_split_by_user_or_else_by_ad_and_keep_their_order():
    keys = [f"k{number % 13}" for number in range(200)]
    users = [key if number % 2 else None for number, key in enumerate(keys)]
    ads = ["same" if number % 2 else key for number, key in enumerate(keys)]
    events = pa.table({"user_id": users, "ad_id": ads, "number": range(200)})
    targets = partition_of(pa.table({"user_id": keys, "ad_id": keys}), 4).tolist()
    assert {partition: rows["number"].to_pylist() for partition, rows in by_partition(events, 4)} == {
        partition: [number for number in range(200) if targets[number] == partition]
        for partition in set(targets)
    }
