"""The rows of one period after another, with their features, at a cost that does not grow with history."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.training.delays import count_delays, pending_share
from adloom.offline.training.evaluation import HeldOut, workspace
from adloom.offline.training.labels import Labels, Split
from adloom.offline.training.moments import MomentReader
from adloom.offline.training.rows import FeatureRows, row_features
from adloom.operators.features.graph import Graph
from adloom.schemas.settings import Settings
from adloom.schemas.times import DAY_MS, parse_duration
from adloom.storage.models import Origin

_MOST_SLACK_MS = 300_000
_MOST_HELD_OUT = 50_000
_MOMENTS_EFFORT = 0.03
_LOOKS = 4  # about how often a click is learnt again while its conversion may still come
_LABELS = ("converted", "conversion_delay")


@dataclass(frozen=True)
class Period:
    """`rows` has those to learn as TRAIN, up to the time `cut`, and the newest as TEST.

    Those to learn have the columns of `DelayedObjective`. `ads` are those of the last day or more.
    """

    rows: FeatureRows
    held_out: HeldOut
    ads: pa.Table
    folder: Path
    cut: int
    until: int
    new_rows: int
    delays: list[float]
    kept: float  # the share of older counts that is left after it
    rows_seen: int  # that the embeddings' prior is weighed against


class Periods:
    """Reads on from where a model's learning ends.

    Features can only be read forwards, so it keeps the rows that a later period needs again: those held out,
    and the clicks that may yet convert.
    """

    def __init__(self, settings: Settings, graphs: Sequence[Graph], live_graphs: Sequence[Graph]) -> None:
        self._settings, training = settings, settings.training
        self._features, self._moments = row_features(settings, graphs), MomentReader(settings, live_graphs)
        self._every, self._window = map(parse_duration, (training.follow.every, training.conversion_window))
        # For impressions that come a while after their result, and partitions that are archived late.
        self._wait = parse_duration(training.click_window) + min(self._every // 10, _MOST_SLACK_MS)
        self._kept: list[pa.Table] = []
        self._read_until = self._tried_until = 0

    @contextmanager
    def next(self, origin: Origin, newest: int) -> Iterator[Period | None]:
        """The next one of the log up to `newest`, if it is due and has enough clicks."""
        start, closed = origin.fitted_until or 0, newest - self._wait
        last = max(self._tried_until, start, (origin.looked_at or 0) - self._wait)
        if closed // self._every <= last // self._every:
            yield None
            return
        # Far behind, it catches up by halves.
        end = self._tried_until = closed if closed - last < 2 * self._every else (last + closed) // 2
        since = start - max(self._window, DAY_MS)
        with (
            workspace() as folder,
            closing(Labels(self._settings, folder, end + self._wait, start, since, end)) as labels,
        ):
            cut = self._cut(labels, start)
            yield None if cut is None else self._period(labels, origin, folder, cut, end)

    def is_behind(self, newest: int) -> bool:
        return 0 < self._tried_until // self._every < (newest - self._wait) // self._every

    def _cut(self, labels: Labels, start: int) -> int | None:
        """Where the held-out rows begin. They need half of the least clicks, and so do the others."""
        half, new = self._settings.training.follow.min_clicks // 2, f"timestamp >= {start}"
        held_out = min(int(labels.count(new) * self._settings.training.test_share), _MOST_HELD_OUT)
        clicks = f"{new} AND clicked" + (" AND shown" if labels.count(f"{new} AND shown") else "")
        cut = min(labels.time_of_newest(new, held_out) or 0, labels.time_of_newest(clicks, half) or 0)
        has_enough = labels.count(f"{clicks} AND timestamp < {cut}") >= half
        return cut if has_enough and cut >= self._read_until else None

    def _period(self, labels: Labels, origin: Origin, folder: Path, cut: int, end: int) -> Period:
        start, then = origin.fitted_until or 0, origin.looked_at
        labels.split_at(cut)
        closed = count_delays(labels, f"converted AND timestamp + {self._window} > {origin.labelled_until}")
        kept = 0.5 ** ((cut - start) / parse_duration(self._settings.training.follow.half_life))
        delays = [
            kept * old + new for old, new in zip(origin.delays or [0] * len(closed), closed, strict=True)
        ]
        self._features.refresh()
        self._moments.refresh()
        # A model that was trained whole has left out the conversions that were still open.
        was_open = f"clicked AND shown AND timestamp + {self._window} > {origin.labelled_until}"
        wanted = f"(timestamp >= {start} OR {was_open})"
        tables = (
            self._labelled(each, labels.until, then, start, cut, delays)
            for each in self._tables(labels, wanted, cut)
        )
        rows, ads, self._read_until = FeatureRows(tables, folder), labels.ads(), end
        moments = self._moments.read(rows.click_times(Split.TEST), ads, _MOMENTS_EFFORT)
        new_rows = labels.count(f"timestamp >= {start}", Split.TRAIN)
        return Period(
            rows,
            HeldOut(labels, rows, ads, moments),
            ads,
            folder,
            cut,
            labels.until,
            new_rows,
            delays,
            kept,
            origin.rows,
        )

    def _tables(self, labels: Labels, wanted: str, cut: int) -> Iterator[pa.Table]:
        """The kept rows with their labels of now, and then the new ones."""
        earlier, self._kept = self._kept, []
        now = labels.columns(["row_id", *_LABELS], f"{wanted} AND timestamp < {self._read_until}")
        is_needed = (pc.field("timestamp") >= cut) | (
            pc.field("clicked") & pc.field("shown") & (pc.field("timestamp") > labels.until - self._window)
        )

        def relabelled(table: pa.Table) -> pa.Table:
            places = pc.index_in(table["row_id"], now["row_id"])
            for name in _LABELS:
                table = table.set_column(table.schema.get_field_index(name), name, now[name].take(places))
            return table

        new = labels.tables(condition=f"{wanted} AND timestamp >= {self._read_until}")
        for tables in (map(relabelled, earlier), map(self._features.at, new)):
            for table in tables:
                self._kept += filter(len, [table.filter(is_needed)])
                yield table

    def _labelled(
        self, table: pa.Table, now: int, then: int | None, start: int, cut: int, delays: list[float]
    ) -> pa.Table:
        """With `part`, and with what each row's conversion has to teach between the last look and this."""
        times, delay = table["timestamp"].to_numpy(), table["conversion_delay"].cast(pa.float64()).to_numpy()
        is_new = times >= start
        is_first_look = is_new | (then is None)
        pending_then = np.where(is_first_look, 1, pending_share(delays, (then or 0) - times, self._window))
        pending_now = pending_share(delays, now - times, self._window)
        converted = np.isfinite(delay)
        is_open = table["clicked"].to_numpy() & (is_first_look | ~(times + delay <= (then or 0)))
        # Most looks find nothing and teach little, so few of those are taken, with more weight.
        chance = np.where(is_new | converted, 1, np.minimum(_LOOKS * (pending_then - pending_now), 1))
        is_taken = is_open & (np.random.default_rng(now).random(len(table)) < chance)
        columns = {
            "part": np.where(times < cut, Split.TRAIN, Split.TEST),
            "is_new": is_new,
            "has_converted": converted,
            "pending_then": pending_then,
            "pending_now": pending_now,
            "conversion_weight": is_taken / np.maximum(chance, 1e-9),
        }
        table = table.drop_columns("part")
        for name, values in columns.items():
            table = table.append_column(name, pa.array(values))
        return table.filter(is_new | is_taken)
