"""Spans of checked JSON as epoch milliseconds."""

from typing import Any

import numpy as np
import pyarrow as pa

from adloom.kernels.jit import compiled, inlined
from adloom.schemas.codecs.plain.tokens import (
    COLON,
    DECIMAL,
    LOWER_CASE,
    MINUS,
    NATURAL,
    PLUS,
    POINT,
    VERBATIM,
    ZERO,
    Bytes,
    Spans,
    bounds_of,
    byte_at,
    fetch_ahead,
    is_digit,
)
from adloom.schemas.codecs.plain.values import read_texts
from adloom.schemas.times import DAY_MS, MAX_TIME_MS, MIN_TIME_MS

_NS_PER_MS = 10**6
_MOST_DIGITS = 20  # as in `parse_time`
_LAYOUT = np.frombuffer(b"0000-00-00T00:00:00", np.uint8)
_T, _Z, _SPACE = b"tz "
_DATE_LENGTH, _OFFSET_LENGTH = len("0000-00-00"), len("+00:00")
_DAYS_BEFORE = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])  # each month, in a common year


def read_times(data: Bytes, spans: Spans, ns_per_unit: int) -> Spans:
    """Each number in that unit and each RFC 3339 time. Anything else gives a negative number."""
    times = np.empty(len(spans), np.int64)
    _read(data, spans, max(1, ns_per_unit // _NS_PER_MS), max(1, _NS_PER_MS // ns_per_unit), times)
    if len(rows := np.flatnonzero(spans & DECIMAL)):
        ms = read_texts(data, spans[rows]).cast(pa.float64()).to_numpy()
        ms = ms if ns_per_unit == _NS_PER_MS else np.rint(ms * ns_per_unit / _NS_PER_MS)
        times[rows] = np.where((ms >= MIN_TIME_MS) & (ms < MAX_TIME_MS), ms, -1)
    return times


@compiled
def _read(data: Any, spans: Any, factor: int, divisor: int, times: Any) -> None:
    for row in range(len(spans)):
        fetch_ahead(data, spans, row)
        start, end = bounds_of(spans[row])
        if not spans[row] & (NATURAL | VERBATIM):
            times[row] = -1
        elif end - start >= len(_LAYOUT) and byte_at(data, start + 4) == MINUS:
            times[row] = _rfc_3339(data, start, end)
        else:
            number = _number(data, start, end) if end - start <= _MOST_DIGITS else -1
            ms = min(number // divisor if divisor > 1 else number, MAX_TIME_MS) * factor
            times[row] = ms if number >= 0 and MIN_TIME_MS <= ms < MAX_TIME_MS else -1


@inlined
def _number(data: Any, start: int, end: int) -> int:
    """What these digits spell, or -1 if there is anything else or too much."""
    number = 0
    for at in range(start, end):
        if not is_digit(byte_at(data, at)) or number >= 9 * 10**17:
            return -1
        number = 10 * number + byte_at(data, at) - ZERO
    return number


@inlined
def _pair(data: Any, at: int) -> int:
    return 10 * byte_at(data, at) + byte_at(data, at + 1) - 11 * ZERO


@inlined
def _rfc_3339(data: Any, start: int, end: int) -> int:
    fits = byte_at(data, start + _DATE_LENGTH) in (_T, _T - LOWER_CASE, _SPACE)
    for place in range(len(_LAYOUT)):
        byte = byte_at(data, start + place)
        fits &= is_digit(byte) if _LAYOUT[place] == ZERO else byte == _LAYOUT[place] or place == _DATE_LENGTH
    year = 100 * _pair(data, start) + _pair(data, start + 2)
    days = _epoch_days(year, _pair(data, start + 5), _pair(data, start + 8))
    hour, minute, second = _pair(data, start + 11), _pair(data, start + 14), _pair(data, start + 17)
    if not (fits and days >= 0 and hour < 24 and minute < 60 and second < 60):
        return -1
    ms, at = days * DAY_MS + ((hour * 60 + minute) * 60 + second) * 1000, start + len(_LAYOUT)
    if byte_at(data, at) == POINT and is_digit(byte_at(data, at + 1)):
        at, weight = at + 1, 100
        while is_digit(byte_at(data, at)):
            ms, at, weight = ms + weight * (byte_at(data, at) - ZERO), at + 1, weight // 10
    sign = byte_at(data, at)
    if at == end or (at + 1 == end and sign | LOWER_CASE == _Z):
        return ms
    if at + _OFFSET_LENGTH != end or sign not in (PLUS, MINUS) or byte_at(data, at + 3) != COLON:
        return -1
    hour, minute = _number(data, at + 1, at + 3), _number(data, at + 4, end)
    if not (0 <= hour < 24 and 0 <= minute < 60):
        return -1
    return ms + (hour * 60 + minute) * (-60_000 if sign == PLUS else 60_000)


@inlined
def _epoch_days(year: int, month: int, day: int) -> int:
    """Days since 1970, or a negative number for an earlier date and for one that does not exist."""
    if not 1 <= month <= 12:
        return -1
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    first, end = _DAYS_BEFORE[month - 1] + (leap and month > 2), _DAYS_BEFORE[month] + (leap and month > 1)
    past = year - 1
    before_year = 365 * past + past // 4 - past // 100 + past // 400 - 719_162
    return int(before_year + first + day - 1) if 1 <= day <= end - first else -1
