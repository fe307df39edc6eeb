"""The flags `--since` and `--until`."""

from contextlib import suppress

from adloom.schemas.errors import AdloomError, UsageError, quoted
from adloom.schemas.times import MAX_TIME_MS, parse_duration, parse_time


def parse_since(text: str | None) -> tuple[int, int]:
    """The earliest time, and the longest span."""
    if not text:
        return 0, MAX_TIME_MS
    with suppress(AdloomError):
        return 0, parse_duration(text)
    return _time("--since", text, " or 7d"), MAX_TIME_MS


def parse_until(text: str | None) -> int:
    return _time("--until", text) if text else MAX_TIME_MS


def _time(flag: str, text: str, other_form: str = "") -> int:
    try:
        return parse_time(text)
    except AdloomError:
        raise UsageError(
            f"{flag} {quoted(text)} is not a time; write it like 2026-01-31T12:00:00Z{other_form}."
        ) from None
