import operator
import random
import re
from base64 import urlsafe_b64decode
from collections import Counter
from itertools import combinations
from uuid import UUID

import msgspec
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adloom.schemas.attributes import Attributes
from adloom.schemas.decisions import Decision, Signer, new_key, version2
from adloom.schemas.decisions.payload import pack
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import load_settings
from adloom.schemas.tables import event_schema

T = 1_767_268_800_000
KEY, OLD_KEY = "k" * 32, "o" * 32
DECISION = Decision(T, "r1", "u1", "a1", "c1", 2, "cpc", 750_000)
SIGNER = Signer([KEY], 1000)
VERSION_1 = "1.b3f35e39.mM8AAAGbeW3WAKJyMaJ1MaJhMaJjMQKjY3BjzgALcbA.mbo_3gEjcd7SNKTIpBAcEQ-V"
VERSION_2 = "2.mj4h.4SabUYDorazmLwEFbUaxcX_2TfFP9XHPx6Yvvpl0qQlo_kgX9lomug_8eQG2"
COLUMNS = ["decision_time", "request_id", "decision_user_id", "decision_ad_id", "decision_campaign_id"]
COLUMNS += ["decision_position", "bid_type", "price_micros", "pace_steps", "paced_ppm", "repeat_window_ms"]

UUIDS = st.uuids().map(str)
IDS = st.text(max_size=512) | st.binary(max_size=40).map(bytes.hex) | UUIDS | UUIDS.map(str.upper)
DECISIONS = st.builds(
    Decision,
    st.integers(0, 10**14 - 1),
    IDS,
    st.none() | IDS,
    IDS,
    st.none() | IDS,
    st.integers(0, 2**31 - 1),
    st.sampled_from(["cpc", "cpm"]),
    st.integers(0, 10**15),
    st.sampled_from([None, "control", "treatment"]),
    st.booleans(),
    st.booleans(),
    pace_steps=st.integers(0, 1023),
    paced_ppm=st.integers(0, 10**6),
    repeat_window_ms=st.integers(0, 2**34 - 1),
)


def assert_verify_agrees_with_check(signer, ids, ad_ids=(None,)):
    rows = [{"decision_id": id_, "ad_id": ad_id, "received_at": T} for ad_id in ad_ids for id_ in ids]
    events = pa.Table.from_pylist([{}, *rows], event_schema(Attributes()))[1:]
    verified = signer.verify(events)
    verified.validate(full=True)
    for row, found in zip(rows, verified.select(["decision_status", *COLUMNS]).to_pylist(), strict=True):
        id_ = row["decision_id"]
        status, decision = (None, None) if id_ is None else signer.check(id_, T, row["ad_id"])
        fields = msgspec.structs.astuple(decision) if decision else [None] * 11
        assert list(found.values()) == [status, *fields[:8], *fields[-3:]]
    return Counter(verified["decision_status"].to_pylist())


def test_the_formats_never_change():
    assert SIGNER.sign(DECISION) == VERSION_2
    assert SIGNER.check(VERSION_1, T) == SIGNER.check(VERSION_2, T) == ("valid", DECISION)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(DECISIONS, min_size=1, max_size=5))
def test_any_decision_comes_back_whole_from_an_id_that_fits_a_url(decisions):
    decisions.append(msgspec.structs.replace(decisions[-1], ad_id="the same request's next"))
    ids = SIGNER.sign_all(decisions)
    for decision, signed in zip(decisions, ids, strict=True):
        assert signed == SIGNER.sign(decision)
        assert re.fullmatch(r"[\w.-]+", signed, re.ASCII)
        assert SIGNER.check(signed, decision.time) == ("test" if decision.test else "valid", decision)
    assert_verify_agrees_with_check(SIGNER, ids)


def test_an_id_shows_nothing_of_its_user_or_price():
    decisions = [Decision(T, "r", "someone", "a", "c", 1, "cpc", price) for price in (0, 1, 10**15)]
    sealed = [urlsafe_b64decode(id_.split(".")[2]) for id_ in SIGNER.sign_all(decisions)]
    assert len(set(map(len, sealed))) == 1
    for one, other in combinations(sealed, 2):
        assert b"someone" not in one
        assert sum(map(operator.eq, one, other)) <= 2


def test_a_batch_may_mix_versions_keys_and_verdicts():
    old = msgspec.structs.replace(DECISION, time=T - 1000, user_id=None)
    ids = [None, VERSION_1, "", Signer([OLD_KEY]).sign(old), VERSION_2, Signer().sign(DECISION), "x" * 10**5]
    verdicts = assert_verify_agrees_with_check(Signer([KEY, OLD_KEY], 1000), ids, [None, "a1", "other"])
    assert verdicts == {None: 3, "valid": 4, "expired": 2, "mismatched": 3, "forged": 9}
    assert assert_verify_agrees_with_check(Signer(), ids) == {None: 1, "unsigned": 2, "forged": 4}


def test_with_no_key_any_payload_can_arrive_and_a_batch_reads_it_as_one_check_does(monkeypatch):
    draw = random.Random(0)
    whole = next(pack([Decision(T, "ab" * 8, str(UUID(int=7)), "Zoë", None, 300, "cpm", 10**15)]))
    payloads = [whole[:cut] for cut in range(len(whole))] + [whole + b"added by a later release"]
    for _ in range(3000):
        payload = bytearray(whole)
        payload[draw.randrange(len(whole))] = draw.choice([0, 3, 128, 255, draw.randrange(256)])
        payloads.append(bytes(payload))
    monkeypatch.setattr(version2, "pack", iter)
    ids, verdicts = Signer().sign_all(payloads), Counter()
    for start in range(0, len(ids), 10):  # few at a time, as text that is not UTF-8 slows its whole batch
        verdicts += assert_verify_agrees_with_check(Signer(), ids[start : start + 10])
    assert min(verdicts["unsigned"], verdicts["forged"]) > 300


@pytest.mark.parametrize("signed", [VERSION_1, VERSION_2])
def test_an_id_has_one_spelling(signed):
    edits = {
        signed[:at] + new + signed[at + cut :]
        for at in range(len(signed) + 1)
        for new in ("", "AAAA", "====", *"AB=.+/ \né")
        for cut in (0, 1, 4)
    }
    assert set(assert_verify_agrees_with_check(SIGNER, edits - {signed})) == {"forged"}


def test_verdicts():
    signed = SIGNER.sign(DECISION)
    assert SIGNER.check(signed, T + 999, "a1") == ("valid", DECISION)
    assert SIGNER.check(signed, T + 1000) == ("expired", DECISION)
    assert SIGNER.check(signed, T, "another ad") == ("mismatched", None)
    assert SIGNER.check(Signer([OLD_KEY]).sign(DECISION), T) == ("forged", None)
    assert SIGNER.check(Signer().sign(DECISION), T) == ("forged", None)
    assert Signer([KEY, OLD_KEY]).check(Signer([OLD_KEY]).sign(DECISION), T) == ("valid", DECISION)
    assert Signer([KEY, OLD_KEY]).sign(DECISION) == signed


def test_with_no_key_an_id_still_ties_but_is_never_valid():
    keyless = Signer()
    assert keyless.check(keyless.sign(DECISION), T) == ("unsigned", DECISION)
    too_large = keyless.sign(msgspec.structs.replace(DECISION, position=2**40))
    for text in ("", "1...", "1..AAAA.", "1..kZGRkQ.", "x" * 10**6, too_large):
        assert keyless.check(text, T) == ("forged", None)


def test_verify_fills_the_columns_and_what_the_event_left_out(attributes):
    signed = SIGNER.sign(DECISION)
    rows = [{"user_id": "u9"}, {"user_id": "u1", "decision_id": signed}, {"ad_id": "a1", "decision_id": "x"}]
    events = pa.Table.from_pylist([row | {"received_at": T} for row in rows], event_schema(attributes))
    verified = SIGNER.verify(events)
    assert verified.schema.equals(events.schema, check_metadata=True)
    assert verified.select(
        ["decision_status", "request_id", "user_id", "ad_id", "position", "price_micros"]
    ).to_pydict() == {
        "decision_status": [None, "valid", "forged"],
        "request_id": [None, "r1", None],
        "user_id": ["u9", "u1", None],
        "ad_id": [None, "a1", "a1"],
        "position": [None, 2, None],
        "price_micros": [None, 750_000, None],
    }


def test_keys_come_from_the_file_or_the_environment_and_are_never_dumped(tmp_path, monkeypatch):
    assert not Signer.from_settings(load_settings(tmp_path)).has_key
    (tmp_path / "decision.key").write_bytes(f"\ufeff{KEY}\r\n{new_key()}\r\n".encode())
    assert Signer.from_settings(load_settings(tmp_path)).sign(DECISION) == SIGNER.sign(DECISION)
    monkeypatch.setenv("ADLOOM_AUCTION_KEY", f"{OLD_KEY},{KEY}")
    loaded = load_settings(tmp_path)
    assert Signer.from_settings(loaded).sign(DECISION) == Signer([OLD_KEY]).sign(DECISION)
    assert OLD_KEY not in f"{loaded!r}{loaded.model_dump()}"


@pytest.mark.parametrize(
    ("overrides", "error"),
    [({"auction.key": "short"}, "at least 32"), ({"auction.key_file": "absent"}, "cannot read")],
)
def test_a_key_that_was_meant_but_is_unusable_is_an_error(tmp_path, overrides, error):
    with pytest.raises(AdloomError, match=error):
        Signer.from_settings(load_settings(tmp_path, overrides))
