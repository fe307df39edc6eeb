"""Times as epoch milliseconds, and durations such as "7d"."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from adloom.schemas.errors import AdloomError, quoted

UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
DAY_MS = UNIT_MS["d"]

# March 1973 to the year 5138. Any recent time in another unit falls outside.
MIN_TIME_MS = 10**11
MAX_TIME_MS = 10**14

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DURATION = re.compile(r"\s*(\d{1,15})\s*(ms|s|m|h|d|w)\s*", re.ASCII)


def parse_duration(text: str) -> int:
    """Milliseconds in a duration such as "500ms", "5m" or "7d"."""
    match = _DURATION.fullmatch(text) if isinstance(text, str) else None
    if match is None or (ms := int(match[1]) * UNIT_MS[match[2]]) >= MAX_TIME_MS:
        raise AdloomError(
            f'{quoted(text)} is not a duration; write a whole number and ms, s, m, h, d or w, as in "7d".'
        )
    return ms


def format_duration(ms: int) -> str:
    """The duration in the largest unit, up to days, that divides it."""
    unit = next(unit for unit in ("d", "h", "m", "s", "ms") if ms % UNIT_MS[unit] == 0)
    return f"{ms // UNIT_MS[unit]}{unit}"


def parse_time(value: object) -> int:
    """Epoch milliseconds from that number or from RFC 3339 text, which is UTC where it has no zone."""
    if isinstance(value, str):
        text = value.strip()
        if text.isascii() and text.isdigit() and len(text) <= 20:
            return _checked_ms(int(text))
        with suppress(ValueError):
            value = datetime.fromisoformat(text.upper())
    if isinstance(value, datetime):
        moment = value if value.tzinfo else value.replace(tzinfo=UTC)
        return (moment - _EPOCH) // timedelta(milliseconds=1)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _checked_ms(value)
    raise AdloomError(f"{quoted(value)} is not a time; send epoch milliseconds or RFC 3339 text.")


def format_time(ms: int) -> str:
    """RFC 3339 text in UTC."""
    moment = _EPOCH + timedelta(milliseconds=ms)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _checked_ms(number: float) -> int:
    if MIN_TIME_MS <= number < MAX_TIME_MS:
        return int(number)
    for unit, per_ms in (("seconds", 0.001), ("microseconds", 1000), ("nanoseconds", 1_000_000)):
        if MIN_TIME_MS * per_ms <= number < MAX_TIME_MS * per_ms:
            raise AdloomError(f"the time {number} looks like {unit}; send epoch milliseconds.")
    raise AdloomError(f"the time {quoted(number)} is out of range; send epoch milliseconds.")
