"""The wall clock, and a guard against one that is wrong."""

import logging
import time

from adloom.schemas.times import format_time

# Clocks that differ by more than this cannot both be right.
CLOCK_SKEW_MS = 60_000

log = logging.getLogger(__name__)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class SteadyClock:
    """The wall clock, which may jump ahead only as far as another machine's time bears out."""

    def __init__(self) -> None:
        self._last = now_ms(), time.monotonic()
        self._is_ahead = False

    def now(self, witness: int = 0) -> int:
        """`witness` is a time that has come by another clock, such as a message's Kafka timestamp."""
        (then, ticks_then), wall, ticks = self._last, now_ms(), time.monotonic()
        expected = max(then + round((ticks - ticks_then) * 1000), witness)
        was_ahead, self._is_ahead = self._is_ahead, wall > expected + CLOCK_SKEW_MS
        if self._is_ahead and not was_ahead:
            log.warning(
                "This machine's clock jumped to %s, so %s is used in its place; check the clock.",
                format_time(wall),
                format_time(expected),
            )
        self._last = (now := expected if self._is_ahead else wall), ticks
        return now
