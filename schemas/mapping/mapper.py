"""Adapting a team's own messages to adloom's fields."""

from contextlib import suppress
from typing import Any

from adloom.schemas.settings.intake import FieldMapping

_TIME_FIELDS = ("timestamp", "starts_at", "ends_at")
_NS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_ATTRIBUTE = "attributes."


def apply_mapping(mapping: FieldMapping, source: dict[str, Any]) -> dict[str, Any]:
    """Rename, then translate values, then fill defaults. Fields that it does not name pass through."""
    message = dict(source)
    for target, path in mapping.fields.items():
        if (value := _follow(source, path)) is not None:
            _put(message, target, value)
    for target, translations in mapping.values.items():
        if (text := _as_key(_follow(message, target))) in translations:
            _put(message, target, translations[text])
    if mapping.time_unit != "ms":
        for name in _TIME_FIELDS:
            if name in message:
                message[name] = _to_ms(message[name], mapping.time_unit)
    for target, value in mapping.defaults.items():
        if _follow(message, target) is None:
            _put(message, target, value)
    return message


def _follow(value: Any, path: str) -> Any:
    """The value at a dotted path. A key that itself holds dots is found too."""
    while isinstance(value, dict):
        if path in value:
            return value[path]
        head, dot, path = path.partition(".")
        if not dot:
            break
        value = value.get(head)
    return None


def _put(message: dict[str, Any], target: str, value: Any) -> None:
    if target.startswith(_ATTRIBUTE):
        held = message.get("attributes")
        others = held if isinstance(held, dict) else {}
        message["attributes"] = {**others, target.removeprefix(_ATTRIBUTE): value}
    else:
        message[target] = value


def _as_key(value: Any) -> str | None:
    """A value as TOML would spell it in a key."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | int) else None


def _to_ms(value: Any, unit: str) -> Any:
    """Anything but a number is left for the usual check of times."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, str):
            value = int(value) if value.isdigit() else float(value)
        if type(value) is int:
            return value * _NS_PER_UNIT[unit] // 10**6
        if type(value) is float:
            return round(value * _NS_PER_UNIT[unit] / 10**6)
    return value
