import re

import msgspec
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adloom.schemas.decisions import Decision, Signer, new_key
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import load_settings
from adloom.schemas.tables import event_schema

T = 1_767_268_800_000
KEY, OLD_KEY = "k" * 32, "o" * 32
DECISION = Decision(T, "r1", "u1", "a1", "c1", 2, "cpc", 750_000)
SIGNER = Signer([KEY], 1000)


def test_the_format_never_changes():
    assert (
        SIGNER.sign(DECISION)
        == "1.b3f35e39.mM8AAAGbeW3WAKJyMaJ1MaJhMaJjMQKjY3BjzgALcbA.mbo_3gEjcd7SNKTIpBAcEQ-V"
    )


@given(st.text(max_size=512), st.none() | st.text(max_size=512), st.integers(0, 10**15))
def test_any_decision_comes_back_whole_from_an_id_that_fits_a_url(text, optional, price):
    decision = Decision(T, text, optional, text, optional, 1, "cpm", price)
    signed = SIGNER.sign(decision)
    assert re.fullmatch(r"[\w.-]+", signed, re.ASCII)
    assert SIGNER.check(signed, T) == ("valid", decision)


def test_an_id_has_one_spelling():
    signed = SIGNER.sign(DECISION)
    edits = {
        signed[:at] + new + signed[at + cut :]
        for at in range(len(signed) + 1)
        for new in ("", *"AB=. é")
        for cut in (0, 1)
    }
    assert {SIGNER.check(edit, T) for edit in edits - {signed}} == {("forged", None)}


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
    settings = load_settings(tmp_path)
    assert Signer.from_settings(settings).sign(DECISION) == Signer([OLD_KEY]).sign(DECISION)
    assert OLD_KEY not in f"{settings!r}{settings.model_dump()}"


@pytest.mark.parametrize(
    ("overrides", "error"),
    [({"auction.key": "short"}, "at least 32"), ({"auction.key_file": "absent"}, "cannot read")],
)
def test_a_key_that_was_meant_but_is_unusable_is_an_error(tmp_path, overrides, error):
    with pytest.raises(AdloomError, match=error):
        Signer.from_settings(load_settings(tmp_path, overrides))
