"""A user's id inside other values, such as an address or an attribute."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

from adloom.schemas.messages import Event, Request

LEAST_DISTINCTIVE, LEAST_DIGITS = 6, 10
STAND_IN = "erased-"  # how every id begins that has taken the place of another
# Nearly every message has these, whoever sent it.
_OWN_WORDS = {*Event.__struct_fields__, *Request.__struct_fields__, "attribute", "impression", "conversion"}


def is_distinctive(user_id: str) -> bool:
    """Whether a text that holds this id is about its user. `17` and `london` may be anything."""
    least = LEAST_DIGITS if user_id.isdigit() else 8 if user_id.isalpha() else LEAST_DISTINCTIVE
    return len(user_id) >= least and user_id not in _OWN_WORDS


def is_short_number(user_id: str) -> bool:
    """Whether an attribute of the user's that equals this id is as likely an age or a category."""
    return user_id.isdigit() and not is_distinctive(user_id)


def replace_id(text: str, user_id: str, other: str) -> str:
    """For a text that is the user's own. An id that is not distinctive counts only as a whole word."""
    if user_id not in text or is_distinctive(user_id):
        return text.replace(user_id, other)
    return re.sub(rf"(?<![^\W_]){re.escape(user_id)}(?![^\W_])", lambda _: other, text)


def digest_of(id_: str) -> str:
    """For an event's or a request's id that holds a user's. It has no key, so repeats are always found."""
    return STAND_IN + hashlib.blake2b(id_.encode(), digest_size=16).hexdigest()


def map_texts(value: Any, edit: Callable[[str], str], blank: int | None = None) -> Any:
    """Parsed JSON with each text and name edited. A whole number that would be edited becomes `blank`."""
    if isinstance(value, str):
        return edit(value)
    if isinstance(value, list):
        return [map_texts(item, edit, blank) for item in value]
    if isinstance(value, dict):
        return {edit(name): map_texts(item, edit, blank) for name, item in value.items()}
    return blank if type(value) is int and edit(str(value)) != str(value) else value


def anonymized(value: Any, user_id: str, blank: int | None = None) -> Any:
    """Parsed JSON of the user's own, without their id."""
    if is_short_number(user_id):
        return value
    return map_texts(value, lambda text: replace_id(text, user_id, "anonymous"), blank)
