"""Folding history into new state, and handing it over to the live log by offset."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from adloom.operators.features.engine import FeatureEngine
from adloom.operators.tasks import Task, elsewhere
from adloom.schemas.codecs.log import LogBatch
from adloom.schemas.messages import Positions
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import scrubbed
from adloom.storage.history import History
from adloom.streams.worker.log import LogReader, Merged, Stopped
from adloom.streams.worker.replica import Replica

# Once a pass over the log is this short, the live batches that arrive during one more fit in memory.
_SHORT_PASS_S = 2.0

log = logging.getLogger(__name__)

Fold = Callable[[LogBatch | Merged], None]


def into_features(features: FeatureEngine) -> Fold:
    def fold(batch: LogBatch | Merged) -> None:
        if batch.kind == "events":
            features.fold(batch.table)

    return fold


class Backfill:
    """Folds of history: the imports, then the log, whether that is now in the archive or in Kafka."""

    def __init__(self, settings: Settings, storage: Storage, stop: threading.Event) -> None:
        self.settings = settings
        self.history = History(storage, settings.attributes)
        self._stop = stop

    def fold_imports(self, numbers: Sequence[int], fold: Fold, since: int | None = None) -> None:
        for batch in self.history.imported(numbers, since):
            if self._stop.is_set():
                raise Stopped
            fold(batch)

    def fold_log(self, start: Positions, end: Positions, fold: Fold) -> None:
        with LogReader(self.settings.kafka, self.history, start, end) as reader:
            for batch in reader.read_all(self._stop):
                fold(batch._replace(table=scrubbed(batch.kind, batch.table, self.history.erasures.recent())))

    def catch_up(self, replica: Replica, start: Positions, fold: Fold) -> Task[None]:
        """Fold the log from `start`. In the step in which this ends, both are at the same positions."""
        while True:
            began, end = time.monotonic(), replica.positions
            yield from elsewhere(self.fold_log, start, end, fold)
            start = end
            if time.monotonic() - began < _SHORT_PASS_S:
                break
        with replica.tap() as live:
            yield from elsewhere(self.fold_log, start, replica.positions, fold)
            yield from elsewhere(_fold_all, live, fold)
            _fold_all(live, fold)


def _fold_all(batches: deque[Merged], fold: Fold) -> None:
    while batches:
        fold(batches.popleft())
