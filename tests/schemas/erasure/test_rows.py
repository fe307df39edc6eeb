"""Where an erased id is found, and what is left alone."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from adloom.schemas.decisions import Decision, Signer
from adloom.schemas.erasure.record import NAMED_ERASED
from adloom.schemas.erasure.rows import events_without, without_users
from adloom.schemas.erasure.search import ANYWHERE, IdSearch
from adloom.schemas.erasure.users import ErasedUsers, new_erasure, word_of
from adloom.schemas.requests import check_request, parse_request
from adloom.schemas.tables import RESULT_SCHEMA, event_schema

T = 1_767_268_800_000
SIGNER = Signer(["k" * 32])
IDS = ["user-12", "17", "london", "zoë@example.com", "5550001234", 'bob "x" 1', "user_id", "impression"]
ERASED = ErasedUsers([(new_erasure(IDS, T, ["query"], []), b"k")], SIGNER)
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


def test_a_long_number_is_found_in_another_users_attribute(attributes):
    after = scrubbed(attributes, *({"context__age": each} for each in (5550001234, 5550001235, None, 17)))
    assert [row["context__age"] for row in after] == [None, 5550001235, None, 17]


def result_after(request, user_id=None):
    row = {"request_id": "r", "user_id": user_id, "request": json.dumps(request), "ads": [], "warnings": []}
    table = without_users("results", pa.Table.from_pylist([row], RESULT_SCHEMA), ERASED)
    assert without_users("results", table, ERASED) is table
    return json.loads(table["request"][0].as_py()), table["warnings"][0].as_py()


def test_another_users_request_keeps_its_own_id_and_says_when_it_changed():
    own = {"user_id": "user-12.b", "attributes": {"page": "impression"}}
    assert result_after(own, "user-12.b") == (own, [])
    named = own | {"attributes": {"age": 5550001234}}
    assert result_after(named, "user-12.b") == (own | {"attributes": {"age": None}}, [NAMED_ERASED])


@pytest.mark.parametrize("sent", ['{"user": 17,', '{"user": "zo\\u00eb@example.com"', [{"user": 17}]])
def test_a_request_that_was_refused_unread_goes_whole(sent):
    assert result_after(sent) == ("", []) and result_after('{"user": 170,') == ('{"user": 170,', [])


def test_a_decision_stays_whose_request_id_only_begins_like_an_erased_id():
    other, named = (
        SIGNER.sign(Decision(T, each, "u", "a", "c", 1, "cpc", 5)) for each in ("user-123", "user-12/3")
    )
    assert not ERASED.is_in_decision(other) and ERASED.rows_sealing(pa.array([other, named])).tolist() == [1]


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
        (b'{"user": "user-123"', False),
        (b'{"user_id": "u", "type": "impression"}', False),
        ('{"user_id": "mary.zoë@example.com"}'.encode(), False),
        (b'{"user_id": "user-12.b", "to": "user-12"}', True),
        (b'click,"bob ""x"" 1",a', True),
        (b"/to?bob+%22x%22+1", True),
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
    sent["filter"] = {"not": {"attribute": "advertiser_id", "in": ["user-12"]}}
    sent["candidates"] = ["a", {"ad_id": "b", "attributes": {"for": "user-12"}}]
    request = check_request(sent | {"personalize": False}, "r", attributes, 5)
    assert (request.user_id, request.personalize, request.attributes) == (None, False, {"country": "de"})
    assert "user-12" not in repr(request)
    assert ERASED.checked(check_request(sent, "r", attributes, 5)) == request and request.error is None
    numeric = {"user_id": 5550001234, "filter": {"attribute": "advertiser_id", "in": [5550001234]}}
    request = check_request(numeric | {"personalize": False}, "r", attributes, 5)
    assert request.error is None and "5550001234" not in repr(request)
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
