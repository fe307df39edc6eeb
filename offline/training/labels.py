"""Impressions joined to their decisions and outcomes, and split. DuckDB does it, spilling to disk."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from enum import IntEnum
from importlib.resources import files
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from adloom.offline.analysis.outcomes import create_outcome_macros
from adloom.offline.duck import open_duckdb, sql_name
from adloom.schemas.attributes import CANDIDATE_PREFIX
from adloom.schemas.erasure.record import STAND_IN_PATTERN
from adloom.schemas.errors import AdloomError, quoted
from adloom.schemas.messages import Positions
from adloom.schemas.settings import Settings
from adloom.schemas.tables import RESULT_SCHEMA, conform, event_schema, query_schema, without_tests
from adloom.schemas.times import DAY_MS, parse_duration
from adloom.storage.archive import Archive
from adloom.storage.cursors import END
from adloom.storage.data_dir import Storage
from adloom.storage.history import History

BATCH_ROWS = 16_384
# DuckDB spills to disk beyond this. Each of its threads needs a share, hence their limit.
MEMORY_LIMIT, THREADS = "1GB", 2

# Why an event gives no row, or a row no label, each with where those are.
_UNUSED = "FROM events ANTI JOIN shown USING (n) WHERE type = 'impression'"
_LEFT_OUT = {
    "impressions with no user or decision id to join a click by": f"{_UNUSED} AND decision_id IS NULL",
    "impressions that repeat a decision": f"{_UNUSED} AND decision_id IS NOT NULL",
    "impressions whose training.click_window is still open": "FROM shown ANTI JOIN labels USING (n)",
    "rows from before training.lookback": "FROM labels ANTI JOIN labelled USING (n)",
    "clicks that label no impression within training.click_window, and train only the retriever": (
        "FROM clicks WHERE impression IS NULL AND EXISTS (FROM events WHERE type = 'impression')"
    ),
    "conversions that follow no clicked impression within training.conversion_window": (
        "FROM conversions WHERE impression IS NULL"
    ),
}
_NOT_ERASED = pc.field("user_id").is_null() | ~pc.match_substring_regex(pc.field("user_id"), STAND_IN_PATTERN)
_RESULT_COLUMNS = ["timestamp", "user_id", "positions", "request", "ads", "arm", "degraded"]


class Split(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


class Labels:
    """The labelled rows of what was logged up to `until` (by default, all).

    A row is a query with `position`, `positions`, `shown`, `clicked`, `converted` (null where unknown),
    `conversion_delay` (of one that has come), `arm`, `row_id` and `part`. A time split may be given its
    `test_from`. With `since` and `before` there are only the rows between them, and older files are not read.
    """

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        until: int | None = None,
        test_from: int | None = None,
        since: int = 0,
        before: int = END,
    ) -> None:
        self._settings, self.training = settings, settings.training
        first = since and since - parse_duration(self.training.click_window)  # for their clicks' impressions
        self._db = open_duckdb(
            memory_limit=MEMORY_LIMIT, threads=THREADS, temp_directory=str(folder / "spill")
        )
        self._other_types: Counter[str] = Counter()
        self._adless = 0
        history = History(Storage(settings), settings.attributes)
        self._view("logged", folder, *self._events(history, first, until))
        create_outcome_macros(self._db, self.training)
        self._db.execute("""
            CREATE VIEW events AS
            SELECT * EXCLUDE (decision_status)
                REPLACE (adloom_decision(decision_id, decision_status) AS decision_id)
            FROM logged""")
        self._view("results", folder, *_results(history.archive, first))
        newest = self._one("SELECT max(logged_at) FROM events")
        if newest is None and not since:
            raise AdloomError(
                "the archive has no impressions or clicks of ads; import some with `adloom import events`, "
                "or let `adloom run` collect them."
            )
        self.until: int = until or newest or 0
        lookback = self.training.lookback
        self._label(since or (self.until - parse_duration(lookback) if lookback else 0), before)
        self.validation_from: int | None = None
        self.test_from = test_from
        if since and test_from:
            self.split_at(test_from)
        else:
            self._split()

    def close(self) -> None:
        self._db.close()

    def count(self, condition: str = "true", part: Split | None = None) -> int:
        parts = "true" if part is None else f"part = {part.value}"
        return self._one(f"SELECT count(*) FROM rows WHERE {condition} AND {parts}") or 0

    def left_out(self) -> dict[str, int]:
        """How many events give no row or no label, by the reason."""
        others = ", ".join(quoted(name, 40) for name, _ in self._other_types.most_common(5))
        counts = {reason: self._one(f"SELECT count(*) {rows}") or 0 for reason, rows in _LEFT_OUT.items()} | {
            "impressions, clicks and conversions with no ad_id": self._adless,
            f"events whose type is not in training.conversion_types ({others})": self._other_types.total(),
        }
        return {reason: count for reason, count in counts.items() if count}

    def left_out_note(self) -> str:
        """`left_out`, to follow an error about too few rows."""
        return "".join(f" Left out, {reason}: {count:,}." for reason, count in self.left_out().items())

    def has_open_windows(self) -> bool:
        return (self._one("SELECT count(*) FROM shown ANTI JOIN labels USING (n)") or 0) > 0

    def backdated_share(self) -> float:
        """Of the events, those that were logged over a day after their own time."""
        late = self._one(f"SELECT count(*) FROM events WHERE logged_at - timestamp > {DAY_MS}") or 0
        return late / (self._one("SELECT count(*) FROM events") or 1)

    def columns(self, names: Sequence[str], condition: str) -> pa.Table:
        return self._db.sql(f"SELECT {', '.join(names)} FROM rows WHERE {condition}").to_arrow_table()

    def time_of_newest(self, condition: str, count: int) -> int | None:
        """The time from which so many rows meet the condition."""
        order = f"ORDER BY timestamp DESC LIMIT 1 OFFSET {max(count - 1, 0)}"
        return self._one(f"SELECT timestamp FROM rows WHERE {condition} {order}")

    def split_at(self, test_from: int, validation_from: int | None = None) -> None:
        self.test_from, self.validation_from = test_from, validation_from or test_from
        part = f"if(timestamp >= {self.test_from}, 2, if(timestamp >= {self.validation_from}, 1, 0))"
        self._db.execute(f"CREATE OR REPLACE VIEW rows AS SELECT *, {part} AS part FROM labelled")

    def tables(self, first: Split = Split.TRAIN, condition: str = "true") -> Iterator[pa.Table]:
        """The rows of part `first` and those after it, in time order.

        Without `repeat_clicks`, a test click lists in `clicked_before` the ads that its user had clicked.
        """
        query = f"""
            SELECT rows.* EXCLUDE (n), earlier.ads AS clicked_before FROM rows LEFT JOIN (
                SELECT test.n, list(other.ad_id) AS ads FROM rows AS test JOIN rows AS other USING (user_id)
                WHERE NOT $repeats AND test.part = 2 AND test.clicked AND other.clicked
                    AND other.timestamp < test.timestamp
                GROUP BY ALL
            ) AS earlier USING (n)
            WHERE part >= $first AND {condition} ORDER BY timestamp, n"""
        with closing(self._db.cursor()) as cursor:
            given = {"repeats": self.training.repeat_clicks, "first": first.value}
            for batch in cursor.sql(query, params=given).to_arrow_reader(BATCH_ROWS):
                yield self._as_queries(pa.Table.from_batches([batch]))

    def ads(self) -> pa.Table:
        """Each ad as it last was, with `first_row_at`, and its `rows` and `clicks` before the test."""
        names = [
            "campaign_id",
            "advertiser_id",
            *(field.name for field in self._settings.attributes.ad_fields()),
        ]
        query = f"""
            SELECT * EXCLUDE (n) FROM (
                SELECT ad_id, arg_max(n, (timestamp, n)) AS n, count(*) FILTER (part < 2) AS rows,
                    min(timestamp) AS first_row_at,
                    count(*) FILTER (part < 2 AND clicked) AS clicks
                FROM rows GROUP BY ad_id
            ) JOIN (SELECT n, {", ".join(map(sql_name, names))} FROM labelled) USING (n) ORDER BY ad_id"""
        return self._db.sql(query).to_arrow_table()

    def _events(
        self, history: History, since: int, until: int | None
    ) -> tuple[pa.Schema, Iterator[pa.Table]]:
        attributes = self._settings.attributes
        schema = event_schema(attributes)
        columns = [
            *(name for name in query_schema(attributes).names if name in schema.names),
            "type",
            "logged_at",
            "position",
            "decision_id",
            "decision_status",
            "event_id",
        ]
        types = pa.array(["impression", "click", *self.training.conversion_types])

        def numbered() -> Iterator[pa.Table]:
            count = 0
            for batch in history.events(since=since):
                table = without_tests(batch.table.select(columns))
                table = table.filter(_NOT_ERASED) if history.erasures.recent() else table
                table = table if until is None else table.filter(pc.field("logged_at") <= until)
                table = table.filter(pc.field("logged_at") >= since) if since else table
                is_labelled = pc.is_in(table["type"], types)
                for each in pc.value_counts(table["type"].filter(pc.invert(is_labelled))).to_pylist():
                    self._other_types[each["values"]] += each["counts"]
                self._adless += table["ad_id"].filter(is_labelled).null_count
                table = table.filter(pc.and_(is_labelled, table["ad_id"].is_valid()))
                yield table.append_column("n", pa.array(np.arange(count, count + len(table))))
                count += len(table)

        return pa.schema([*map(schema.field, columns), ("n", pa.int64())]), numbered()

    def _view(self, name: str, folder: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        path = folder / f"{name}.parquet"
        with pq.ParquetWriter(path, schema) as writer:
            for table in tables:
                writer.write_table(table)
        self._db.read_parquet(str(path)).create_view(name)

    def _label(self, since: int, before: int) -> None:
        training = self.training
        variables = {
            "until": self.until,
            "since": since,
            "before": before,
            "click_window": parse_duration(training.click_window),
            "conversion_window": parse_duration(training.conversion_window),
            "candidate_attributes": len(self._settings.attributes.candidate),
        }
        for name, value in variables.items():
            self._db.execute(f"SET VARIABLE {name} = {value}::BIGINT")
        self._db.execute("""
            CREATE VIEW decisions AS
            SELECT * FROM (SELECT * EXCLUDE (ads), unnest(ads, recursive := true) FROM results)
            WHERE decision_id IN (SELECT decision_id FROM events)""")
        self._db.execute(files("adloom.offline.training").joinpath("labels.sql").read_text())

    def _split(self) -> None:
        training = self.training
        if training.split == "user":
            # A user with too few rows to leave one for training is not held out.
            self._db.execute("""
                CREATE TABLE parts AS SELECT n, if(count(user_id) OVER everything < 3, 0,
                    greatest(3 - row_number() OVER (everything ORDER BY timestamp DESC, n DESC), 0)) AS part
                FROM labelled WINDOW everything AS (PARTITION BY user_id)""")
            self._db.execute("CREATE VIEW rows AS FROM labelled JOIN parts USING (n)")
            return
        test_from = self.test_from or training.test_from
        if test_from:  # Validation is then the same share of the rows before it as it would be otherwise.
            share = (
                self._one(f"SELECT count(*) FROM labelled WHERE timestamp < {test_from}") or 0
            ) / self._size
            validation_from = self._time_at(
                share * (1 - training.validation_share / (1 - training.test_share))
            )
        elif training.validation_from:
            later = (
                self._one(f"SELECT count(*) FROM labelled WHERE timestamp >= {training.validation_from}") or 0
            )
            test_from = self._time_at(
                1 - later / self._size / (1 + training.validation_share / training.test_share)
            )
        else:
            validation_from = self._time_at(1 - training.test_share - training.validation_share)
            test_from = self._time_at(1 - training.test_share)
        self.split_at(test_from, training.validation_from or validation_from)

    @property
    def _size(self) -> int:
        return self._one("SELECT count(*) FROM labelled") or 1

    def _time_at(self, share: float) -> int:
        place = int(round(self._size * share, 6))
        return (
            self._one(f"SELECT timestamp FROM labelled ORDER BY timestamp LIMIT 1 OFFSET {place}")
            or self.until
        )

    def _as_queries(self, table: pa.Table) -> pa.Table:
        """Today's column types, and a decided row's context and candidate as its request gave them."""
        attributes = self._settings.attributes
        asked = conform(table.select(["context_extra"]), pa.schema(attributes.context_fields()))
        for field in query_schema(attributes):
            if field.name.startswith(CANDIDATE_PREFIX):
                table = table.append_column(
                    field, conform(table.select(["candidate_extra"]), pa.schema([field]))[0]
                )
                continue
            column = table[field.name].cast(field.type)
            if field.name in asked.schema.names:
                column = pc.if_else(table["context_extra"].is_valid(), asked[field.name], column)
            table = table.set_column(table.schema.get_field_index(field.name), field, column)
        return table.drop_columns(["context_extra", "candidate_extra"])

    def _one(self, query: str) -> int | None:
        rows = self._db.execute(query).fetchall()
        return int(rows[0][0]) if rows and rows[0][0] is not None else None


def _results(archive: Archive, since: int) -> tuple[pa.Schema, Iterator[pa.Table]]:
    schema = pa.schema([RESULT_SCHEMA.field(name) for name in _RESULT_COLUMNS])
    covered = archive.positions()
    starts = archive.starts_since("results", since)
    tables = (
        table for partition, start in starts.items() for table in archive.read("results", partition, start)
    )
    return schema, (_within(conform(table, schema), covered) for table in tables)


def _within(results: pa.Table, covered: Positions) -> pa.Table:
    """Without the results that saw more of the log than is archived yet."""
    offsets = pc.struct_field(results["positions"], "events").combine_chunks()
    rows = pc.list_parent_indices(offsets).to_numpy()
    partitions = np.arange(len(rows)) - np.searchsorted(rows, rows)
    limits = np.array([*covered.events, 0])[np.minimum(partitions, len(covered.events))]
    ahead = np.bincount(rows[offsets.flatten().to_numpy() > limits], minlength=len(results)) > 0
    catalog = pc.struct_field(results["positions"], "catalog").fill_null(0).to_numpy()
    return results.filter(~ahead & (catalog <= covered.catalog))
