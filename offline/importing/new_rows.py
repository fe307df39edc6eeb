"""Rows on their way into a segment. Most events go straight to the sort, and DuckDB sees only the rest."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from adloom.offline.importing.identity import briefs
from adloom.offline.importing.merging import SAME_AS_TIMESTAMP, drop_repeats, find_doubtful, merged_rows
from adloom.offline.importing.scratch import ScratchViews
from adloom.offline.sorting import Sorter
from adloom.storage.imports import SegmentKind


class NewRows:
    """Rows that come in the schema `staged` and leave in `stored`. Call each method once, in turn."""

    def __init__(
        self, kind: SegmentKind, staged: pa.Schema, stored: pa.Schema, scratch: ScratchViews
    ) -> None:
        self._kind, self._staged, self._stored, self._scratch = kind, staged, stored, scratch
        self._unlabelled = staged.remove(staged.get_field_index("labels"))
        self._sorter = Sorter("timestamp", "event_id" if kind == "events" else "ad_id")
        self._is_doubtful = np.zeros(0, np.bool_)

    def add(self, tables: Iterable[pa.Table]) -> None:
        scratch = self._scratch
        if self._kind == "ads":
            scratch.spool("staged", self._staged, tables)
            return
        brief = briefs(scratch.database, self._staged.empty_table()).schema
        with (
            scratch.view("briefs", brief) as add_briefs,
            scratch.view("with_labels", self._staged) as add_labelled,
        ):
            for events in tables:
                self._sorter.add(events.drop_columns("labels"))
                add_briefs(briefs(scratch.database, events))
                add_labelled(events.filter(events["labels"].is_valid()))

    def drop_repeats(self, rows_read: int) -> int:
        """Compare the rows with each other and with the view `held`. Returns how many are new."""
        database = self._scratch.database
        if self._kind == "events":
            self._is_doubtful = is_doubtful = self._scratch.frugally(
                lambda: find_doubtful(database, rows_read)
            )
            tables = self._sorter.unsorted() if is_doubtful.any() else ()
            doubtful = (table.filter(is_doubtful[table["sequence"].to_numpy()]) for table in tables)
            self._scratch.spool("unsure", self._unlabelled, doubtful)
        return self._scratch.frugally(lambda: drop_repeats(database, self._kind, self._stored))

    def sorted(self, digests: list[str]) -> Iterator[pa.Table]:
        """The segment's rows. Until now `source` was a place in `digests`."""
        # What DuckDB made of the doubtful rows takes their place, and has no `sequence`.
        for table in merged_rows(self._scratch.database, self._kind, self._stored):
            self._sorter.add(_as(self._unlabelled, table, {}))
        self._scratch.close()  # to free its memory for the merge
        is_kept, sources = np.append(~self._is_doubtful, True), pa.array(digests)
        others = self._stored.remove(self._stored.get_field_index("source"))
        for table in self._sorter.sorted():
            if not (kept := is_kept[table["sequence"].fill_null(-1).to_numpy()]).all():
                table = table.filter(kept)
            times = dict.fromkeys(SAME_AS_TIMESTAMP, table["timestamp"])
            # As a dictionary, which Parquet would otherwise hash each row's text to find.
            source = pa.DictionaryArray.from_arrays(table["source"].combine_chunks(), sources)
            yield _as(others, table, times).append_column("source", source)

    def close(self) -> None:
        self._sorter.close()


def _as(schema: pa.Schema, table: pa.Table, others: dict[str, pa.ChunkedArray]) -> pa.Table:
    given = dict(zip(table.column_names, table.columns, strict=True)) | others
    columns = [given[f.name] if f.name in given else pa.nulls(len(table), f.type) for f in schema]
    return pa.table(columns, schema=schema)
