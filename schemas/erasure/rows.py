"""Rows without erased users. None is dropped, so offsets, counts and bills stay as they were.

Each function returns the very table that it was given if that has nothing to erase.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.attributes import CONTEXT_PREFIX
from adloom.schemas.edits import Row, edited, in_json
from adloom.schemas.erasure.record import ERASED, NAMED_ERASED, split_labels
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.mentions import digest_of, is_short_number, map_texts
from adloom.schemas.rows import Words
from adloom.schemas.tables import MADE_ID_PREFIX

_USERS = ("user_id", "decision_user_id")
_IDS = ("event_id", "request_id", "product_id")  # that may hold a user's
_KEPT_OF_A_REQUEST = ("slots", "floor_micros", "test")
_is_made = re.compile(rf"[0-9a-f]{{24}}-\d+|{MADE_ID_PREFIX}[\d-]+").fullmatch  # by an import or by intake
_is_ours = re.compile(r"(1\.[0-9a-f]{8}|2\.[\w-]{4})\.").match  # of decision ids


def without_users(dataset: str, table: pa.Table, erased: ErasedUsers) -> pa.Table:
    """For the rows of any dataset of the archive."""
    if dataset == "events":
        return events_without(table, erased)
    if dataset == "dead_letters":
        return _dead_letters_without(table, erased)
    return _outputs_without(table, erased) if "request_id" in table.schema.names else table


def events_without(events: pa.Table, erased: ErasedUsers) -> pa.Table:
    """For logged and imported events, or some of their columns `with_owners`."""
    schema = events.schema
    context = list(filter(_is_context, schema.names))
    texts = [name for name in (*_IDS, *context) if _can_hold_an_id(schema, name)]
    users, decisions = ([name for name in each if name in schema.names] for each in (_USERS, ["decision_id"]))
    found = [erased.rows_of(events[name]) for name in users]
    found += [erased.rows_mentioning(events[name]) for name in texts]
    if decisions and events["decision_id"].null_count < len(events):
        found += [erased.rows_sealing(events["decision_id"]), _unread_decisions(events, erased)]
    if not found:
        return events
    names = list(dict.fromkeys([*users, *decisions, *texts, *context]))
    read = [name for name in ("timestamp", "received_at", "decision_status") if name in schema.names]
    return edited(events, found, names, read, partial(_edit_event, erased, context))


def with_owners(columns: frozenset[str]) -> frozenset[str]:
    """These columns of events, and those that say whose a row is if erasure may change one of them."""
    is_edited = any(name in (*_USERS, *_IDS) or _is_context(name) for name in columns)
    return columns.union(_USERS) if is_edited else columns


def _is_context(column: str) -> bool:
    return column.startswith(CONTEXT_PREFIX) or column in ("query", "context_extra")


def _unread_decisions(events: pa.Table, erased: ErasedUsers) -> Words:
    """Of the rows whose decision id intake did not open: those of version 1, or that mention a user."""
    ids = events["decision_id"]
    is_unread = ids.is_valid()
    if "decision_time" in events.schema.names:
        is_unread = pc.and_(is_unread, events["decision_time"].is_null())
    ids = ids.take(rows := np.flatnonzero(is_unread.to_numpy()))
    version_1 = np.flatnonzero(pc.starts_with(ids, "1.").to_numpy())
    return rows.take(np.concatenate([version_1, erased.rows_mentioning(ids)]))


def _edit_event(erased: ErasedUsers, context: Sequence[str], row: Row) -> None:
    user, decided = (row[name] if row.get(name) in erased else None for name in _USERS)
    owners = [each for each in dict.fromkeys((user, decided)) if each]
    redact = partial(erased.redact, owners=owners)
    if owners:
        kept = erased.erasure_of(owners[0]).kept
        extra = in_json(row.get("context_extra"), partial(_only, kept)) if kept else None
        row |= {name: None for name in context if name not in kept}
        row["context_extra"] = None if extra == "{}" else extra
    if user:
        # An id that is active again leaves no new trail.
        is_later = (row.get("received_at") or row["timestamp"]) > erased.erasure_of(user).time
        row["user_id"] = None if is_later else erased.stand_in(user)
    if decided:
        row["decision_user_id"] = erased.stand_in(decided)
    if (id_ := row.get("decision_id")) and _is_ours(id_):
        row["decision_id"] = _opaque(erased.decision_id(id_, bool(decided)), erased.redact)
    elif id_:
        row["decision_id"] = _opaque(id_, redact)
    if (id_ := row.get("event_id")) and redact(id_) != id_:
        own, labels = split_labels(id_)
        if labels and (redact(labels) != labels or redact(own) == own):
            own, labels = id_, ""
        row["event_id"] = (own if _is_made(own) else digest_of(own)) + labels
    if row.get("request_id"):
        row["request_id"] = _opaque(
            row["request_id"], partial(erased.redact, owners=[decided] if decided else [])
        )
    if row.get("product_id"):
        row["product_id"] = erased.redact(row["product_id"])
    owners = [each for each in owners if not is_short_number(each)]
    each_text = partial(map_texts, edit=partial(erased.redact, owners=owners))
    for name in context:
        row[name] = in_json(row[name], each_text) if name == "context_extra" else each_text(row[name])


def _only(kept: Sequence[str], undeclared: Row) -> Row:
    """An attribute that was declared after its event was written is read from here."""
    return {name: value for name, value in undeclared.items() if CONTEXT_PREFIX + name in kept}


def _outputs_without(table: pa.Table, erased: ErasedUsers) -> pa.Table:
    """Results, retrievals and whatever else is kept of a request."""
    texts = [name for name in ("request_id", "request", "error", "warnings") if name in table.schema.names]
    users = [name for name in ["user_id"] if name in table.schema.names]
    found = [erased.rows_of(table[name]) for name in users]
    found += [erased.rows_mentioning(table[name]) for name in texts]
    if has_decisions := "request" in texts:
        is_unread = pc.invert(pc.starts_with(table["request"], "{")).fill_null(False)
        found.append(np.flatnonzero(is_unread.to_numpy()))
        ads = table["ads"].combine_chunks()
        features, parents = ads.flatten().field("features"), ads.value_parent_indices().to_numpy()
        found.append(parents[erased.rows_mentioning(features)])
        found.append(parents[erased.rows_sealing(ads.flatten().field("decision_id"))])
        for name in erased.holders if features.null_count < len(features) else ():
            has_it = pc.match_substring(features, f'"{name}').fill_null(False)
            found.append(parents[has_it.to_numpy(zero_copy_only=False)])
    return edited(table, found, [*users, *texts, *["ads"] * has_decisions], [], partial(_edit_output, erased))


def _edit_output(erased: ErasedUsers, row: Row) -> None:
    owners = [row["user_id"]] if row.get("user_id") in erased else []
    row["request_id"] = _opaque(row["request_id"], partial(erased.redact, owners=owners))
    if owners:
        row["user_id"] = erased.stand_in(owners[0])
    if "request" not in row:
        return
    if not row["request"].startswith("{"):  # it was refused unread, so like a dead letter it goes whole
        text = sent if isinstance(sent := msgspec.json.decode(row["request"]), str) else row["request"]
        if owners or erased.are_in(text.encode()):
            row |= {"request": '""', "error": ERASED}
    elif owners:
        asked = msgspec.json.decode(row["request"])
        kept = {name: asked[name] for name in _KEPT_OF_A_REQUEST if type(asked.get(name)) in (int, bool)}
        row["request"] = msgspec.json.encode({"user_id": row["user_id"], **kept}).decode()
        row |= {"error": row["error"] and ERASED, "warnings": []}
    else:
        row |= {name: map_texts(row.get(name), erased.redact) for name in ("error", "warnings")}
        request = in_json(row["request"], partial(_request_without, erased, row["user_id"]))
        if request != row["request"]:
            warnings = [each for each in row["warnings"] or () if each != NAMED_ERASED]
            row |= {"request": request, "warnings": [*warnings, NAMED_ERASED]}
    for ad in row["ads"]:
        ad["decision_id"] = erased.decision_id(ad["decision_id"], bool(owners))
        ad["features"] = None if owners else in_json(ad["features"], partial(_features_without, erased))


def _request_without(erased: ErasedUsers, user_id: str | None, request: Row) -> Row:
    """Another user's. Their own id may hold an erased one, and `explain` needs it."""
    own = {"user_id": user_id} if user_id and request.get("user_id") == user_id else {}
    return dict(map_texts(request, erased.redact)) | own


def _features_without(erased: ErasedUsers, served: Row) -> Row:
    return {
        name: map_texts(value, lambda each: erased.stand_in(each) if each in erased else each)
        if name.partition("@")[0] in erased.holders and _has_texts(value)
        else map_texts(value, erased.redact)
        for name, value in served.items()
    }


def _has_texts(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and any(map(_has_texts, value)))


def _dead_letters_without(table: pa.Table, erased: ErasedUsers) -> pa.Table:
    """A refused message has no known form, so one that names an erased user goes whole."""

    def edit(row: Row) -> None:
        row |= {"key": None, "value": None, "reason": ERASED}

    parts = zip(*(table[name].to_pylist() for name in ("key", "value", "reason")), strict=True)
    are_theirs = [
        erased.are_in(key or b"") or erased.are_in(value or b"") or erased.redact(reason) != reason
        for key, value, reason in parts
    ]
    return edited(table, [np.flatnonzero(are_theirs)], ["key", "value", "reason"], [], edit)


def _opaque(id_: str, redact: Callable[[str], str]) -> str:
    return id_ if redact(id_) == id_ else digest_of(id_)


def _can_hold_an_id(schema: pa.Schema, name: str) -> bool:
    if name not in schema.names:
        return False
    type_ = schema.field(name).type
    return (type_.value_type if pa.types.is_list(type_) else type_) in (pa.string(), pa.int64())
