"""Times as people write them: epoch numbers in any unit, ISO text, and local spellings of dates."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.errors import quoted
from adloom.schemas.mapping.numbers import Ambiguous
from adloom.schemas.settings.mapping import TimeOptions
from adloom.schemas.times import DAY_MS, MAX_TIME_MS, MIN_TIME_MS, UNIT_MS, parse_time

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIT_MS = {unit: Decimal(1000) / per for unit, per in _PER_SECOND.items()} | UNIT_MS
# Dates with no marks, such as 20130606000104, of the lengths that no epoch time from 2001 to 2030 has.
_DAY_HOUR = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])"
_COMPACT = (
    rf"^(19[7-9]|20[0-3])\d{_DAY_HOUR}([0-5]\d([0-5]\d(\d{{3}}){{0,2}})?)?(\.\d+)?$"
    rf"|^[1-9]\d{_DAY_HOUR}[0-5]\d[0-5]\d(\d{{3}}){{0,2}}$"
)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_EPOCH_NUMBER = re.compile(r"\d{1,20}(?:[.,](\d{1,20}))?(?:E\+?(\d{1,2}))?", re.ASCII)
_WEEKDAY = r"(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?"
_CLOCK = (
    r"(?:(?:T|,? +|:)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r" ?(?P<half>AM|PM)? ?(?P<utc>Z|UTC|GMT)?(?P<offset>[+-]\d\d(?::?\d\d)?)?)?"
)
_SPELLINGS = [
    re.compile(_WEEKDAY + date + _CLOCK, re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        r"(?P<first>\d\d?)(?P<mark>[-/.])(?P<other>\d\d?)[-/.](?P<year>\d{4})",
        r"(?P<day>\d\d?)\.?[-/ ](?P<month>[A-Z]{3})[A-Z]*\.?[-/ ](?P<year>\d{4})",
        r"(?P<month>[A-Z]{3})[A-Z]*\.? (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]
# Dates that can be read only with the day first, and only with the month first.
_PROOF = {True: r"^(1[3-9]|[23]\d)[-/.]\d\d?[-/.]\d{4}", False: r"^\d\d?[-/.](1[3-9]|[23]\d)[-/.]\d{4}"}


class TimeParser:
    """A reader of one file's or topic's times, as epoch milliseconds."""

    def __init__(self, options: TimeOptions) -> None:
        self._options, self._day_first = options, options.day_first
        self._zone = UTC if options.zone == "UTC" else ZoneInfo(options.zone)
        self._has_epochs = options.unit is not None

    def learn(self, cells: pa.Array) -> None:
        if self._has_epochs and not pc.ascii_is_decimal(cells).false_count:
            return
        # Most files have ISO dates, which prove nothing.
        cells = cells.filter(pc.not_equal(pc.find_substring(cells, "-"), 4))
        if not self._has_epochs:
            numbers = cells.filter(pc.match_substring_regex(cells, r"^\d{9}"))
            compact = pc.match_substring_regex(numbers, _COMPACT)
            self._has_epochs = compact.false_count > compact.true_count
        if self._day_first is None:
            counts = {key: pc.match_substring_regex(cells, proof).true_count for key, proof in _PROOF.items()}
            if counts[True] != counts[False]:
                self._day_first = counts[True] > counts[False]

    def read_plain(self, cells: pa.Array) -> pa.Array | None:
        """The times, where all are whole numbers in one unit or ISO text; None where any needs `read`."""
        if self._options.format or self._options.origin or cells.null_count == len(cells):
            return None
        # Arrow is slow to fail, so the first cell picks the one way to try.
        first = cells.drop_null()[0].as_py()
        with suppress(pa.ArrowInvalid):
            if first.isascii() and first.isdigit():
                unit = self._options.unit or _unit_of(Decimal(first))
                if unit not in _PER_SECOND or not self._has_epochs:
                    return None
                numbers, per_second = cells.cast(pa.int64()), _PER_SECOND[unit]
                ms = (
                    pc.multiply_checked(numbers, 1000)
                    if unit == "s"
                    else pc.divide(numbers, per_second // 1000)
                )
                return _if_in_range(ms)
            zones = ["UTC", None] if self._zone is UTC else ["UTC"]
            for zone in zones:
                with suppress(pa.ArrowInvalid):
                    pa.array([first]).cast(pa.timestamp("us", zone))
                    return _if_in_range(
                        pc.divide(cells.cast(pa.timestamp("us", zone)).cast(pa.int64()), 1000)
                    )
        return None

    def read(self, cell: str) -> int:
        text = " ".join(cell.upper().split())
        if self._options.format:
            ms = self._epoch_ms(self._by_format(cell, self._options.format))
        elif number := _EPOCH_NUMBER.fullmatch(text):
            ms = self._from_number(number)
        else:
            ms = self._epoch_ms(self._spelled(cell, text))
        if not MIN_TIME_MS <= ms < MAX_TIME_MS:
            raise ValueError(
                f"{quoted(cell)} is before 1973 or far ahead; check `unit`, `origin` and `format` "
                "under [time] in a mapping, or name it under `null` if it means no time"
            )
        return ms

    def _epoch_ms(self, moment: datetime) -> int:
        return parse_time(moment if moment.tzinfo else moment.replace(tzinfo=self._zone))

    def _by_format(self, cell: str, format_: str) -> datetime:
        try:
            return datetime.strptime(cell, format_)
        except (ValueError, re.error):
            raise ValueError(
                f"{quoted(cell)} does not fit {format_!r}; check `format` under [time]"
            ) from None

    def _from_number(self, match: re.Match[str]) -> int:
        text, fraction, exponent = match[0], match[1] or "", match[2]
        if exponent and len(fraction) < 6 and text.count("E+"):
            raise ValueError(
                f"{quoted(text)} has lost digits, as in a spreadsheet; export the column as text"
            )
        number = Decimal(text.replace(",", "."))
        if not self._has_epochs and re.match(_COMPACT, text):
            raise Ambiguous(
                text,
                'under [time] in a mapping, set `format` for a date (such as "%Y%m%d%H%M%S%f") '
                "or `unit` for an epoch time",
            )
        unit = self._options.unit or _unit_of(number)
        if unit is None:
            raise ValueError(
                f"{quoted(text)} is not a time by itself; under [time] in a mapping set `format` (such as "
                '"%Y%m%d"), `unit` ("spreadsheet" for serial dates), or `unit` and an `origin` to count from'
            )
        if unit != "spreadsheet":
            return (self._options.origin or 0) + int(number * _UNIT_MS[unit])
        days = min(number, Decimal(2_000_000))
        return self._epoch_ms(_SPREADSHEET_EPOCH + timedelta(milliseconds=round(days * DAY_MS)))

    def _spelled(self, cell: str, text: str) -> datetime:
        with suppress(ValueError):
            return datetime.fromisoformat(text)
        match = next(filter(None, (spelling.fullmatch(text) for spelling in _SPELLINGS)), None)
        if match:
            with suppress(ValueError):
                return datetime.fromisoformat(self._as_iso(cell, match.groupdict()))
        raise ValueError(
            f"{quoted(cell)} is not a time; write it like 2026-01-31T12:00:00Z, or set `format` under [time]"
        )

    def _as_iso(self, cell: str, parts: dict[str, str]) -> str:
        if "first" in parts:
            first, other = int(parts["first"]), int(parts["other"])
            # Dates with points have the day first wherever they are used.
            if (
                self._day_first is None
                and parts["mark"] != "."
                and first != other
                and max(first, other) <= 12
            ):
                raise Ambiguous(cell, "set `day_first` to true or false under [time] in a mapping")
            day, month = (other, first) if self._day_first is False else (first, other)
        else:
            name = parts["month"].lower()
            day, month = int(parts["day"]), int(name) if name.isdigit() else _MONTHS.index(name) + 1
        hour = int(parts["hour"] or 0)
        if parts["half"]:
            hour = hour % 12 + (12 if parts["half"] == "PM" else 0)
        clock = f"{hour:02d}:{parts['minute'] or '00'}:{parts['second'] or '00'}.{parts['fraction'] or '0'}"
        zone = parts["offset"] or ("Z" if parts["utc"] else "")
        return f"{parts['year']}-{month:02d}-{day:02d}T{clock}{zone}"


def _unit_of(number: Decimal) -> str | None:
    """The one unit in which the number is a time between 1973 and 5138."""
    fits = (unit for unit, per in _PER_SECOND.items() if MIN_TIME_MS <= number * 1000 / per < MAX_TIME_MS)
    return next(fits, None)


def _if_in_range(ms: pa.Array) -> pa.Array | None:
    values = np.asarray(ms.drop_null())
    return ms if values.min() >= MIN_TIME_MS and values.max() < MAX_TIME_MS else None
