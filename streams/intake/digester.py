"""The digests that intake writes for shards, whose columns follow the releases."""

import logging
from collections.abc import Iterator

import pyarrow as pa

from adloom.operators.digests import digest_columns, encode_digest
from adloom.operators.features.graph import Graph
from adloom.operators.features.plan import Plan
from adloom.operators.tables.sorted_runs import SortedRuns
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.tables import conform, event_schema
from adloom.schemas.times import parse_duration
from adloom.storage.clock import now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import running_trials
from adloom.storage.releases import GraphJson, Releases
from adloom.storage.watch import Refreshed

_RELEASES_AGE_S = 2.0

log = logging.getLogger(__name__)


class Digester:
    """A column that was once needed stays until a restart, since workers keep former features warm."""

    def __init__(self, settings: Settings) -> None:
        self._releases, self._schema = Releases(Storage(settings)), event_schema(settings.attributes)
        self._keep_warm_ms = parse_duration(settings.feature_store.keep_warm)
        self._columns, self._seen = digest_columns(), set[str]()
        self._refreshed = Refreshed("new releases", self._read_releases, _RELEASES_AGE_S)
        SortedRuns.warm()  # so that no transaction waits for Numba

    def refresh(self) -> None:
        self._refreshed.get()

    def digest(self, events: pa.Table) -> bytes:
        return encode_digest(conform(events, self._schema), self._columns)

    def _read_releases(self) -> None:
        try:
            for graph in self._in_use():
                if graph["id"] not in self._seen:
                    self._seen.add(graph["id"])
                    self._columns |= digest_columns(Plan([Graph.from_json(graph)]))
        except AdloomError as error:  # it must not stop the log
            log.warning("Digests may lack a column, so shards may read whole records: %s", error)

    def _in_use(self) -> Iterator[GraphJson]:
        releases, warm_since = self._releases, now_ms() - self._keep_warm_ms
        for versions in releases.feature_versions().values():
            yield from (each.graph for each in versions if (each.replaced_at or warm_since) >= warm_since)
        live = releases.latest("model")
        for model in (live.body if live else None, *(trial.model for trial in running_trials(releases))):
            yield from model.get("features", ()) if model else ()
