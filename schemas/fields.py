"""The fields that a mapping can fill, each with the way that its text is read."""

from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from adloom.schemas.attributes import Attributes, AttributeType
from adloom.schemas.messages import INPUTS, Id, Request, Time

MessageKind = Literal["ads", "campaigns", "events", "requests", "queries"]

ATTRIBUTE = "attributes."
_BY_NAME = {"type": "word", "query": "string"}
_BY_NAME |= dict.fromkeys(["bid_micros", "daily_budget_micros", "lifetime_budget_micros"], "money")
_BY_NAME |= dict.fromkeys(["keywords", "negative_keywords", "candidates"], "items")
_BY_ANNOTATION: dict[Any, str] = {Id | None: "id", Time | None: "time"}
_BY_TYPE: dict[Any, str] = {str: "string", int: "int", float: "float", bool: "bool", list: "string[]"}


def _field_types(message: type) -> dict[str, str]:
    """Each field's type: one that an attribute may have, or id, word, money, time, json or items."""
    types, bare = {}, get_type_hints(message)
    for name, annotation in get_type_hints(message, include_extras=True).items():
        given = get_args(bare[name])[0] if NoneType in get_args(bare[name]) else bare[name]
        origin = get_origin(given) or given
        basic = "word" if origin is Literal else _BY_TYPE.get(origin, "json")
        types[name] = _BY_NAME.get(name) or _BY_ANNOTATION.get(annotation | None, basic)
    return types


FIELDS: dict[MessageKind, dict[str, str]] = {
    **{kind: _field_types(message) for kind, message in INPUTS.items()},
    # `after` is a place in the log, which no file knows.
    "requests": {name: type_ for name, type_ in _field_types(Request).items() if name != "after"},
    "queries": {"timestamp": "time", "user_id": "id", "ad_id": "id", "query": "string", "attributes": "json"},
}


def declared_types(kind: MessageKind, attributes: Attributes) -> dict[str, AttributeType]:
    """The attributes that the project declares for this kind of message."""
    if kind == "campaigns":
        return {}
    return attributes.ad_types if kind == "ads" else attributes.context_types
