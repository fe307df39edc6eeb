"""The time at which rows enter the log."""

import logging

import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.times import format_time
from adloom.storage.clock import SteadyClock

# Rather than go back, `logged_at` stands still for up to this long.
_MOST_AHEAD_MS = 15 * 60_000

log = logging.getLogger(__name__)


class LogClock(SteadyClock):
    """Each `logged_at`, which never decreases unless both this clock and Kafka's timestamps show it wrong."""

    def after(self, last: int, tables: list[pa.Table]) -> int:
        """The time for these rows, in a partition whose newest were logged at `last`."""
        arrived = max(map(_newest_arrival, tables), default=0)
        now = self.now(arrived)
        if not arrived or last <= max(now, arrived) + _MOST_AHEAD_MS:
            return max(last, now)
        log.warning(
            "The log's last rows are stamped %s, by a clock that was fast; it goes on from %s.",
            format_time(last),
            format_time(max(now, arrived)),
        )
        return max(now, arrived)

    def believed(self, rows: pa.Table) -> pa.Table:
        """Rows of the log, with any `logged_at` that has not come yet put back to the present."""
        times = pc.min_element_wise(rows["logged_at"], max(self.now(), _newest_arrival(rows)))
        return rows.set_column(rows.schema.get_field_index("logged_at"), "logged_at", times)


def _newest_arrival(rows: pa.Table) -> int:
    return pc.max(rows["received_at"]).as_py() or 0
