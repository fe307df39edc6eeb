"""Days in any time zone, as quarters of an hour."""

from datetime import date, datetime, time, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from adloom.schemas.times import UNIT_MS

# Every time zone's day starts on a quarter of an hour, so sums kept by the quarter suit any zone.
QUARTER_MS = 15 * UNIT_MS["m"]
QUARTERS_A_DAY = 96


def local_time(quarter: int, timezone: str) -> datetime:
    return datetime.fromtimestamp(quarter * QUARTER_MS // 1000, ZoneInfo(timezone))


def local_date(quarter: int, timezone: str) -> date:
    return local_time(quarter, timezone).date()


@lru_cache(maxsize=16_384)
def local_day(quarter: int, timezone: str) -> range:
    """The quarters of the local day that holds this one."""
    return quarters_of(local_date(quarter, timezone), timezone)


def quarters_of(day: date, timezone: str) -> range:
    start, stop = (
        int(datetime.combine(each, time(), ZoneInfo(timezone)).timestamp()) * 1000 // QUARTER_MS
        for each in (day, day + timedelta(days=1))
    )
    return range(start, stop)
