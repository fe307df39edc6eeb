"""Following what changes in `data_dir`, where an object store may be slow and charges for each request."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from adloom.schemas.errors import AdloomError
from adloom.storage.data_dir import Storage

T = TypeVar("T")

_PATIENCE_S = 0.5

log = logging.getLogger(__name__)


class FolderWatch:
    """What was read from a folder. On an object store it stands until a listing shows a change."""

    def __init__(self, storage: Storage, folder: str, every_s: float) -> None:
        self._storage, self._folder, self._every_s = storage, folder, every_s
        self._files: list[str] = []
        self._listed_at = -math.inf
        self._values: dict[Callable[[], Any], Any] = {}
        self._failure: OSError | None = None

    def read(self, reader: Callable[[], T]) -> T:
        if self._storage.is_local:
            return reader()
        if time.monotonic() - self._listed_at >= self._every_s:
            self._list()
        if self._failure:
            raise self._failure.with_traceback(None)
        if reader not in self._values:
            self._values[reader] = reader()
        value: T = self._values[reader]
        return value

    def _list(self) -> None:
        try:
            files, self._failure = self._storage.list(self._folder), None
        except OSError as error:
            self._failure = error
        else:
            if files != self._files:
                self._files, self._values = files, {}
        self._listed_at = time.monotonic()


class Refreshed(Generic[T]):
    """A value that is read again once it is `age_s` old. If that fails or takes long, the last one stands."""

    def __init__(self, what: str, reader: Callable[[], T], age_s: float) -> None:
        self._what, self._reader, self._age_s = what, reader, age_s
        self._value, self._read_at = reader(), time.monotonic()
        self._refusal: AdloomError | None = None

    def get(self) -> T:
        if time.monotonic() - self._read_at > self._age_s:
            self._read_at = math.inf  # one read at a time
            reading = threading.Thread(target=self._read, daemon=True)
            reading.start()
            reading.join(_PATIENCE_S)
        if self._refusal:
            raise self._refusal
        return self._value

    def _read(self) -> None:
        try:
            self._value = self._reader()
        except OSError as error:
            log.warning("Could not look for %s in data_dir: %s", self._what, error)
        except AdloomError as error:
            self._refusal = error
        finally:
            self._read_at = time.monotonic()
