"""Keeping the archive tidy, in a thread of its own so that a long merge never delays a flush."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions
from adloom.schemas.settings.intake import ArchiveSettings
from adloom.schemas.times import parse_duration
from adloom.storage.archive import Archive, ArchiveFile
from adloom.storage.archive.archive import CATALOG_DATASETS
from adloom.storage.archive.compaction import behind, compact, expired
from adloom.storage.archive.files import choose_cover, superseded
from adloom.storage.archive.gaps import Gap, note
from adloom.storage.clock import SteadyClock
from adloom.storage.imports import Segments
from adloom.storage.snapshots import keep_base
from adloom.streams.intake import metrics

log = logging.getLogger(__name__)

_ROUND_S = 30.0
_LOOK_S = 1.0  # for partitions that were just taken over
_GRACE_S = 10.0  # for readers that listed the files before a merge
_BASE_AGE_S = 3600.0


@contextmanager
def _tried_again_later() -> Iterator[None]:
    try:
        yield
    except (OSError, AdloomError) as error:
        metrics.ARCHIVE_FAILURES.inc()
        log.warning("The archive could not be tidied, and will be later: %s", error)


class Compactor:
    def __init__(
        self,
        archive: Archive,
        settings: ArchiveSettings,
        owned: Callable[[], list[tuple[str, int]]],
        refill: Callable[[Gap, threading.Event], None],
    ):
        self._refill = refill
        self._archive = archive
        self._settings = settings
        self._owned = owned
        self._clock = SteadyClock()  # a clock that jumps ahead must not delete days early
        self._base: Positions | None = None
        self._base_at = time.monotonic() - _BASE_AGE_S

    def run(self, stop: threading.Event) -> None:
        mended: dict[str, set[int]] = {}
        due = time.monotonic() + _ROUND_S - _GRACE_S
        while not stop.wait(_LOOK_S):
            if time.monotonic() >= due:
                with _tried_again_later():
                    self.tidy(self._clock.now(), stop)
                due = time.monotonic() + _ROUND_S - _GRACE_S
            elif (owned := self._by_dataset()) != mended:
                with _tried_again_later():
                    for dataset, partitions in (mended := owned).items():
                        self._mend(dataset, partitions, stop)

    def tidy(self, now: int, stop: threading.Event, grace_s: float = _GRACE_S) -> None:
        """One round, from one listing of each dataset: refill, expire, merge, then delete what was merged."""
        spare: list[ArchiveFile] = []
        for dataset, partitions in self._by_dataset().items():
            listed = self._mend(dataset, partitions, stop)
            for partition in partitions:
                files = {file.path: file for file in listed if file.partition == partition}
                with _tried_again_later():  # a full disk or a damaged file must not stop the deleting
                    cover = self._expire(dataset, list(files.values()), now)
                    for merged in () if stop.is_set() else compact(self._archive, dataset, cover, now):
                        files[merged.path] = merged
                spare += superseded(files.values())
        with _tried_again_later():
            if self._archive.erasures.recent():
                self._archive.erasures.delete_old_keys(now)
        stop.wait(grace_s)
        for file in spare:
            self._archive.storage.delete(file.path)

    def _by_dataset(self) -> dict[str, set[int]]:
        owned: dict[str, set[int]] = defaultdict(set)
        for dataset, partition in self._owned():
            owned[dataset].add(partition)
        return owned

    def _mend(self, dataset: str, partitions: set[int], stop: threading.Event) -> list[ArchiveFile]:
        """Refill gaps and note what there is. Returns the files from before that."""
        listing = self._archive.listing(dataset)
        with _tried_again_later():
            for gap in listing.gaps:
                if gap.partition in partitions:
                    self._refill(gap, stop)
            self._archive.note_extent(listing)
        return listing.files

    def _expire(self, dataset: str, files: list[ArchiveFile], now: int) -> list[ArchiveFile]:
        """Delete what is past its retention, oldest first, and return the rest of the cover."""
        cover = choose_cover(files)
        retention = self._settings.event_retention if dataset == "events" else self._settings.output_retention
        if retention is None or dataset in CATALOG_DATASETS:
            return cover
        old = expired(cover, parse_duration(retention), now)
        if dataset == "events":
            old = self._behind_base(old)
        if old:
            note(self._archive.storage, dataset, "starts", {old[-1].partition: old[-1].end})
        for file in sorted(files, key=lambda file: file.end):
            if old and file.end <= old[-1].end:
                self._archive.storage.delete(file.path)
        return cover[len(old) :]

    def _behind_base(self, old: list[ArchiveFile]) -> list[ArchiveFile]:
        if self._covered(old) != old and time.monotonic() - self._base_at >= _BASE_AGE_S:
            self._base, self._base_at = keep_base(self._archive.storage), time.monotonic()
        return self._covered(old)

    def _covered(self, old: list[ArchiveFile]) -> list[ArchiveFile]:
        return [] if old and self._base and self._awaits_import(self._base) else behind(old, self._base)

    def _awaits_import(self, base: Positions) -> bool:
        """Whether workers may still need every event, to take in an import."""
        is_stale = base.imports != Segments(self._archive.storage).live()
        return is_stale and not self._archive.has_expired("events")
