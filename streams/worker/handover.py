"""A starting worker's wait for those under another number of shards, which would answer its requests too."""

import logging
import threading
import time
from collections.abc import Callable

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.storage.data_dir import Storage
from adloom.storage.snapshots import shard_of, snapshot_paths
from adloom.streams.kafka.layouts import carry_over, list_layouts, live_layouts
from adloom.streams.kafka.topics import TopicAdmin

_LOOK_S = 0.5
_KEEP_UP_S = 3  # so that shards which have waited for different times begin together

log = logging.getLogger(__name__)


def take_over(
    settings: Settings, storage: Storage, stop: threading.Event, keep_up: Callable[[], object]
) -> None:
    """Return once no other layout serves, or at `stop`. Until then `keep_up` is called now and then."""
    handover, kept_up_at = _Handover(settings, storage), time.monotonic()
    while not (stop.is_set() or handover.attempt() or stop.wait(_LOOK_S)):
        if time.monotonic() - kept_up_at > _KEEP_UP_S:
            keep_up()
            kept_up_at = time.monotonic()


class _Handover:
    def __init__(self, settings: Settings, storage: Storage) -> None:
        self._settings, self._storage = settings, storage
        self._cluster: TopicAdmin | None = None
        self._obstacle: str | None = None

    def attempt(self) -> bool:
        """If the other layouts' workers have left, go on from their offsets. Says whether they have."""
        try:
            obstacle = self._carry_over()
        except AdloomError as error:
            if not self._has_had_shards():
                log.warning("Starting with no look for workers that have shards: %s", error)
                return True
            obstacle = str(error)
        if obstacle and obstacle != self._obstacle:
            log.warning("Waiting to serve. %s", obstacle)
        self._obstacle = obstacle
        return obstacle is None

    def _carry_over(self) -> str | None:
        # A client that has failed is not used again, since after an outage it may never answer.
        cluster, self._cluster = self._cluster or TopicAdmin(self._settings.kafka), None
        own = self._settings.worker.shards
        others = list_layouts(cluster) - {own}
        if live := live_layouts(cluster, others):
            self._cluster = cluster
            return (
                f"Workers with worker.shards = {live[0]} are running, and this one has {own}, so each "
                "request would be answered twice: stop them, or mend this one's setting."
            )
        carry_over(cluster, others, own)
        return None

    def _has_had_shards(self) -> bool:
        """As far as can be told without Kafka."""
        if self._settings.worker.shards > 1 or self._obstacle:
            return True
        return any(shard_of(path).of > 1 for path in snapshot_paths(self._storage))
