"""Ads and campaigns that are stamped ahead of their arrival, and would hold off the next edits."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_IDS = {"ads": "ad_id", "campaigns": "campaign_id"}
_MOST_KEPT = 100_000  # before those whose time has come are dropped

Held = tuple[tuple[str, str], tuple[int, int]]  # a kind and an id, with its timestamp and arrival


class EarlyStamps:
    """A message with no time of its own means now, so it must beat all that arrived before it."""

    def __init__(self, held: Iterable[Held] = ()) -> None:
        self._ahead = dict(held)
        self._limit = _MOST_KEPT

    def held(self) -> list[Held]:
        return list(self._ahead.items())

    def amend(self, kind: str, table: pa.Table) -> pa.Table:
        """The rows, with each such message stamped just after the one that it has to beat.

        It remembers the rows, so pass it those of the log too.
        """
        times, arrivals = table["timestamp"].to_numpy().copy(), table["received_at"].to_numpy()
        if not self._ahead and not (times > arrivals).any():
            return table
        ids = table[_IDS[kind]].to_pylist()
        for row in np.argsort(arrivals, kind="stable").tolist():
            time, arrival = times.item(row), arrivals.item(row)
            held_time, held_arrival = self._ahead.get((kind, ids[row]), (0, 0))
            if held_arrival <= arrival == time < held_time:
                times[row] = time = held_time + 1
            if time > max(arrival, held_time):
                self._ahead[kind, ids[row]] = time, arrival
        if len(self._ahead) > self._limit:
            now = pc.min(table["received_at"]).as_py()
            self._ahead = {key: held for key, held in self._ahead.items() if held[0] > now}
            self._limit = max(_MOST_KEPT, 2 * len(self._ahead))
        return table.set_column(table.schema.get_field_index("timestamp"), "timestamp", pa.array(times))
