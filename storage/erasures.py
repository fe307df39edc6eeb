"""The list of erased users in `data_dir`: a record for each erasure, which is never changed or deleted.

It stands among the releases, which workers watch already. Names are unique, so writers cannot collide.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
import pyarrow as pa

from adloom.schemas.erasure.record import FORMAT, Erasure
from adloom.schemas.times import DAY_MS
from adloom.storage.data_dir import Storage
from adloom.storage.records import decode_record

if TYPE_CHECKING:  # they load Numba, which a project that never erased anybody has no need of here
    from adloom.schemas.decisions import Signer
    from adloom.schemas.erasure.users import ErasedUsers

FOLDER = "releases/erasures"
# Until then, rows that were still in Kafka get the stand-in that the user's other rows have.
KEY_LIFETIME_MS = 30 * DAY_MS

# How many erasures `forget` has taken out of every file. It is in the archive, to be restored with that.
_FINISHED = "archive/erasures.txt"
_FRESH_S = 1.0
_KEY_BYTES = 32
_PASSING_KEY = os.urandom(_KEY_BYTES)  # for an erasure whose own is deleted


class ErasureList:
    """A project's erasures. `signer` opens the decision ids that no column describes."""

    def __init__(self, storage: Storage, signer: "Signer | None" = None) -> None:
        self._storage, self._signer = storage, signer
        self._records: dict[str, tuple[Erasure, bytes]] = {}
        self._erased: ErasedUsers | None = None
        self._listed_at = -_FRESH_S
        self._loading = threading.Lock()

    def read(self) -> "ErasedUsers | None":
        """The users as of now: the same object until the next erasure. None if there never was one."""
        listed_at, paths = time.monotonic(), _record_paths(self._storage)
        with self._loading:
            if new := {path: self._load(path) for path in paths if path not in self._records}:
                from adloom.schemas.erasure.users import ErasedUsers

                self._records |= new
                self._erased = ErasedUsers([each for _, each in sorted(self._records.items())], self._signer)
            self._listed_at = listed_at
            return self._erased

    def recent(self) -> "ErasedUsers | None":
        """`read`, up to a second ago."""
        return self._erased if time.monotonic() - self._listed_at < _FRESH_S else self.read()

    def scrub(self, rewrite: Callable[["ErasedUsers"], bool]) -> bool:
        """Have `rewrite` take the users out of a stored file, and again if more are erased meanwhile.

        `forget` adds to the list and then looks for files. Every writer stores its file and then looks at
        the list. So one of the two sees what the other did. Both say whether the file was replaced.
        """
        erased, before, has_changed = self.recent() or self.read(), None, False
        while erased and erased is not before:
            has_changed |= rewrite(erased)
            before, erased = erased, self.read()
        return has_changed

    def add(self, erasure: Erasure) -> None:
        name = f"{FOLDER}/{erasure.time:015d}-{uuid.uuid4().hex[:8]}"
        self._storage.write(f"{name}.key", os.urandom(_KEY_BYTES))
        self._storage.write(f"{name}.json", msgspec.json.encode(erasure))

    def delete_old_keys(self, now: int) -> None:
        for path in self._storage.list(FOLDER):
            if path.endswith(".key") and path < f"{FOLDER}/{now - KEY_LIFETIME_MS:015d}":
                self._storage.delete(path)

    def _load(self, path: str) -> tuple[Erasure, bytes]:
        key = _PASSING_KEY
        with suppress(FileNotFoundError):
            key = self._storage.read(path.removesuffix(".json") + ".key")
        return decode_record(path, self._storage.read(path), Erasure, FORMAT), key


def count_erasures(storage: Storage) -> int:
    return len(_record_paths(storage))


def count_finished(storage: Storage) -> int:
    with suppress(FileNotFoundError, ValueError):
        return int(storage.read(_FINISHED))
    return 0


def note_finished(storage: Storage, count: int) -> None:
    if count > count_finished(storage):
        storage.write(_FINISHED, b"%d\n" % count)


def _record_paths(storage: Storage) -> list[str]:
    return [path for path in storage.list(FOLDER) if path.endswith(".json")]


def scrubbed(dataset: str, table: pa.Table, erased: "ErasedUsers | None") -> pa.Table:
    """A dataset's rows without those users: the table itself, if it has none of them."""
    if erased is None:
        return table
    from adloom.schemas.erasure.rows import without_users

    return without_users(dataset, table, erased)
