"""Where an erased id is found, and what is left alone."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from adloom.schemas.decisions import Decision, Signer
from adloom.schemas.erasure.rows import events_without
from adloom.schemas.erasure.search import ANYWHERE, IdSearch
from adloom.schemas.erasure.users import ErasedUsers, new_erasure, word_of
from adloom.schemas.requests import check_request, parse_request
from adloom.schemas.tables import event_schema

T = 1_767_268_800_000
SIGNER = Signer(["k" * 32])
ERASED = ErasedUsers(
    [(new_erasure(["user-12", "17", "london", "zoë@example.com"], T, ["query"], []), b"k")], SIGNER
)
STAND_IN = ERASED.stand_in("user-12")


def scrubbed(attributes, *rows):
    rows = [{"event_id": "e", "timestamp": T, "received_at": T} | row for row in rows]
    table = events_without(pa.Table.from_pylist(rows, event_schema(attributes)), ERASED)
    assert events_without(table, ERASED) is table
    return [{name: row[name] for name in given} for row, given in zip(table.to_pylist(), rows, strict=True)]


def test_the_search_finds_what_a_plain_one_does():
    pick = random.Random(0)
    ids = {"".join(pick.choices("ab", k=pick.randint(1, 40))) for _ in range(60)}
    search = IdSearch(np.array([word_of(each) for each in ids]), set(map(len, ids)))
    text = "".join(pick.choices([*ids, "a", "b", "c"], k=50))
    plain = [[at, at + len(id_)] for at in range(len(text)) for id_ in ids if text.startswith(id_, at)]
    assert sorted(search.spans_in(text.encode(), ANYWHERE)) == sorted(plain)


def test_another_users_event_loses_only_distinctive_ids(attributes):
    same = {"user_id": "user-123", "ad_id": "17", "event_id": "17", "query": "london 17 user-123"}
    same |= {"context__country": "london", "context__age": 17, "context_extra": '{"a": 17}'}
    named = {"user_id": "u", "context__segments": ["x", "of_user-12"], "context_extra": '{"user-12":1}'}
    first, second = scrubbed(attributes, same, named)
    assert first.items() >= same.items()
    assert second["context__segments"] == ["x", f"of_{STAND_IN}"]
    assert json.loads(second["context_extra"]) == {STAND_IN: 1}


def test_an_own_event_keeps_only_the_context_that_is_counted_and_its_labels(attributes):
    own = {
        "user_id": "17",
        "event_id": "17/1",
        "query": "iphone 17",
        "context__age": 30,
        "context_extra": "{}",
    }
    shown, clicked, later = scrubbed(
        attributes, own, own | {"event_id": "17/1:click"}, own | {"received_at": T + 1}
    )
    assert (shown["query"], shown["context__age"], shown["context_extra"]) == ("iphone 17", None, None)
    assert shown["event_id"].startswith("erased-") and clicked["event_id"] == shown["event_id"] + ":click"
    assert (shown["user_id"], later["user_id"]) == (ERASED.stand_in("17"), None)


def test_erased_decision_ids_sort_as_they_did_and_others_stay(attributes):
    users = ["user-12", "17", "other", None] * 50
    ids = SIGNER.sign_all(Decision(T, f"r{at}", user, "a", "c", 1, "cpc", 5) for at, user in enumerate(users))
    after = [
        row["decision_id"]
        for row in scrubbed(attributes, *({"user_id": "17", "decision_id": each} for each in ids))
    ]
    assert np.argsort(after).tolist() == np.argsort(ids).tolist()
    assert [SIGNER.check(each, T)[0] for each in after] == ["forged", "forged", "valid", "valid"] * 50


@pytest.mark.parametrize(
    ("message", "is_theirs"),
    [
        (b'{"user_id": 17, "position": "x"}', True),
        (b'{"user_id": "u", "position": 17}', False),
        (b'{"user_id": "user-123"', False),
        (b"click,17,a", True),
        (b"click,170,2026-01-17", False),
        (b'{"to": "zo\\u00eb@example.com"}', True),
        (b"/unsubscribe?zo%C3%AB%40example.com", True),
        (b"\x00\x00\x01Buser-12a", True),
    ],
)
def test_a_message_of_unknown_form_is_searched(message, is_theirs):
    assert ERASED.are_in(message) == is_theirs


def test_an_unpersonalized_request_keeps_nothing_of_its_user(attributes):
    sent = {"user_id": "user-12", "attributes": {"country": "de", "via": "user-12@x"}, "extra": ["user-12"]}
    request = check_request(sent | {"personalize": False}, "r", attributes, 5)
    assert (request.user_id, request.personalize, request.attributes) == (None, False, {"country": "de"})
    assert "user-12" not in repr(request)
    assert ERASED.checked(check_request(sent, "r", attributes, 5)) == request
    assert check_request(sent | {"personalize": True}, "r", attributes, 5).user_id == "user-12"
    for bad in (
        b'{"user_id": "user-12", "personalize": "no"}',
        b'{"user_id": "user-12", "personalize": false',
    ):
        request = parse_request(bad, "r", attributes, 5)
        assert request.error and "user-12" not in repr(request)


def test_an_event_that_is_made_to_be_awkward_loses_the_id_too(attributes):
    deep = {"context_extra": '{"a":' * 600 + '"user-12"' + "}" * 600}
    rows = scrubbed(attributes, deep, {"decision_id": "2.abcd.user-12"}, {"event_id": "user-12"})
    assert "user-12" not in repr(rows)
