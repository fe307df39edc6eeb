"""The cut-over, where imported history ends and live events begin."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.operators.tables.deduplicator import fingerprints
from adloom.schemas.codecs.decoder import Decoded
from adloom.schemas.times import format_time

_SENTINEL = np.array([np.iinfo(np.int64).max])  # so that every search ends on an item


class Cutover:
    """The newest imported event's time, and the imported events within a horizon of it, by fingerprint."""

    def __init__(self, time: int, horizon_ms: int, imported: Iterable[pa.Table]) -> None:
        self.time, self._horizon_ms = time, horizon_ms
        is_recent = (pc.field("timestamp") >= time - horizon_ms) & (pc.field("timestamp") <= time)
        recent = (table.filter(is_recent) for table in imported)
        held = [fingerprints(each)[0] for table in recent for each in (table, _as_sent(table)) if len(each)]
        self._held = np.sort(np.concatenate([*held, _SENTINEL]))

    def refuse_imported(self, decoded: Decoded) -> Decoded:
        """Refuse the events that imported history holds, or may hold."""
        times = decoded.table["timestamp"].to_numpy()
        repeat = "an import holds this event already; send only what came after it."
        faults = dict.fromkeys(self._repeats(decoded.table, times).tolist(), ("cutover", repeat))
        if early := np.flatnonzero(times < self.time).tolist():
            reason = (
                f"timestamp is before the cut-over, {format_time(self.time)}, where imported history ends; "
                "add older events with `adloom import`."
            )
            faults |= dict.fromkeys(early, ("cutover", reason))
        return decoded.without(faults)

    def _repeats(self, events: pa.Table, times: NDArray[np.int64]) -> NDArray[np.int64]:
        # An event that was sent with no time may be of any time.
        rows = np.flatnonzero(
            (times <= self.time + self._horizon_ms) | (times == events["received_at"].to_numpy())
        )
        if not len(rows):
            return rows
        prints = fingerprints(events)[0][rows]
        return rows.compress(self._held[self._held.searchsorted(prints)] == prints)


def _as_sent(imported: pa.Table) -> pa.Table:
    """The events that were stored as ID:TYPE, since another had their id, under that id."""
    ids = pc.replace_substring_regex(imported["event_id"], ":[^:]*$", "")
    is_renamed = pc.equal(pc.binary_join_element_wise(ids, imported["type"], ":"), imported["event_id"])
    return imported.drop_columns("event_id").append_column("event_id", ids).filter(is_renamed)
