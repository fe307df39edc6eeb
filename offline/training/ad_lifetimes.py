"""When each ad could be shown, by its status and schedule."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from adloom.schemas.codecs.log import CATALOG
from adloom.storage.ad_history import AdHistory, Times
from adloom.storage.cursors import END
from adloom.storage.history import History

_UNMERGED_ROWS = 1_000_000


class AdLifetimes:
    """The imported and the logged versions of ads, less those that changed neither."""

    def __init__(self, history: History) -> None:
        self._history, self._offset = history, 0
        imported = history.segments.ads(history.attributes)
        self._versions = _changes([_spans(imported, "timestamp")])
        self.refresh()

    def refresh(self) -> None:
        tables = [self._versions]
        for batch in self._history.read(CATALOG, self._offset or None):
            self._offset = batch.end
            if batch.kind == "ads":
                tables.append(_spans(batch.table, "logged_at"))
            if sum(map(len, tables[1:])) > _UNMERGED_ROWS:
                tables = [_changes(tables)]
        self._versions = _changes(tables)
        self._as_of = AdHistory(
            self._versions.append_column("status", pa.repeat("active", len(self._versions)))
        )

    def present(self, ad_ids: pa.ChunkedArray, times: Times, first_rows: Times) -> npt.NDArray[np.bool_]:
        """An ad that the catalogue did not have yet is taken to be there from its first row on."""
        found = self._as_of.as_of(ad_ids, times)
        starts = pc.coalesce(found["starts_at"], pa.array(first_rows)).to_numpy()
        is_present: npt.NDArray[np.bool_] = (starts <= times) & (
            times < found["ends_at"].fill_null(END).to_numpy()
        )
        return is_present


def _spans(ads: pa.Table, clock: str) -> pa.Table:
    is_active = pc.equal(ads["status"], "active").fill_null(True)
    ends = pc.if_else(is_active, ads["ends_at"].fill_null(END), 0)
    columns = ads["ad_id"], ads[clock], ads["starts_at"].fill_null(0), ends
    return pa.table(columns, names=["ad_id", "timestamp", "starts_at", "ends_at"])


def _changes(tables: list[pa.Table]) -> pa.Table:
    versions = pa.concat_tables(tables).sort_by([("ad_id", "ascending"), ("timestamp", "ascending")])
    is_new = np.arange(len(versions)) == 0
    for name in ("ad_id", "starts_at", "ends_at"):
        is_new[1:] |= pc.not_equal(versions[name][1:], versions[name][:-1]).to_numpy().astype(np.bool_)
    return versions.filter(is_new)
