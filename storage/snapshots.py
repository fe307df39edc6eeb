"""Snapshots: serving state and the positions that it covers, as one checksummed .npz file.

A snapshot is a cache, except for the base: events may expire behind it, so it is never pruned.
"""

import io
import logging
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from adloom.schemas.errors import AdloomError, check_format
from adloom.schemas.messages import Positions
from adloom.storage.clock import CLOCK_SKEW_MS, now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import count_erasures

FORMAT = 1
_RECENT, _BASE = "snapshots/recent", "snapshots/base"
_KEEP = 3
_HEADER = "header"

UNUSABLE = (AdloomError, OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile)

log = logging.getLogger(__name__)


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot's format, and the log and positions that it covers."""

    format: int = FORMAT
    log_uuid: str
    positions: Positions
    timestamp: int
    erasures: int = 0  # how many of them it is clean of


@dataclass(frozen=True)
class Snapshot:
    """A snapshot as read from its file."""

    path: str
    header: Header
    arrays: dict[str, NDArray[Any]]

    @property
    def is_base(self) -> bool:
        return is_base(self.path)


def write_snapshot(storage: Storage, header: Header, arrays: Mapping[str, NDArray[Any]]) -> str:
    """Store a snapshot, then prune all but the newest few. One that an erasure has overtaken is not kept."""
    path = f"{_RECENT}/{header.timestamp:015d}-{uuid.uuid4().hex[:8]}.npz"
    storage.delete_abandoned()
    replace_snapshot(storage, Snapshot(path, header, dict(arrays)))
    if header.erasures < count_erasures(storage):
        storage.delete(path)
        return path
    # Those of a clock that was fast would pass for the newest until their time came.
    recent = storage.list(_RECENT)
    ahead = [each for each in recent if _is_after(each, header.timestamp)]
    for old in ahead + recent[: len(recent) - len(ahead)][:-_KEEP]:
        storage.delete(old)
    return path


def replace_snapshot(storage: Storage, snapshot: Snapshot) -> None:
    encoded = np.frombuffer(msgspec.json.encode(snapshot.header), np.uint8)
    storage.write(snapshot.path, *_npz_parts({_HEADER: encoded, **snapshot.arrays}))


def snapshot_paths(storage: Storage) -> list[str]:
    """Newest first, and the base last."""
    return [*reversed(storage.list(_RECENT)), *reversed(storage.list(_BASE))]


def is_base(path: str) -> bool:
    return path.startswith(_BASE)


def read_snapshots(storage: Storage) -> Iterator[Snapshot]:
    """The snapshots that are whole, newest first and the base last."""
    for path in snapshot_paths(storage):
        try:
            snapshot = read_snapshot(storage, path)
        except FileNotFoundError:
            continue  # pruned by another worker
        except UNUSABLE as error:
            log.warning("Snapshot %s is unusable and is passed over: %s", path, error)
            continue
        yield snapshot


def has_base(storage: Storage) -> bool:
    return bool(storage.list(_BASE))


def keep_base(storage: Storage) -> Positions | None:
    """Make the newest whole snapshot the base, and give the positions behind which events may expire."""
    for snapshot in read_snapshots(storage):
        if snapshot.is_base:
            return snapshot.header.positions
        if _is_after(snapshot.path, now_ms()) or snapshot.header.erasures < count_erasures(storage):
            continue
        with suppress(FileNotFoundError):
            path = snapshot.path.replace(_RECENT, _BASE)
            storage.write(path, storage.read(snapshot.path))
            if snapshot.header.erasures < count_erasures(storage):  # `forget` may have listed before the copy
                storage.delete(path)
                continue
            for old in storage.list(_BASE):
                if old < path:
                    storage.delete(old)
            return snapshot.header.positions
    return None


def _is_after(path: str, time: int) -> bool:
    """Whether a recent snapshot is dated later than two right clocks could differ."""
    return path > f"{_RECENT}/{time + CLOCK_SKEW_MS:015d}"


class _Parts(io.RawIOBase):
    """A file that only notes what is written to it."""

    def __init__(self) -> None:
        self.written: list[memoryview] = []

    def write(self, data: Any) -> int:
        self.written.append(memoryview(data))
        return len(data)


def _npz_parts(arrays: Mapping[str, NDArray[Any]]) -> list[memoryview]:
    """The pieces of an .npz file, as views of the arrays. `np.savez` would copy the whole state again."""
    parts = _Parts()
    with zipfile.ZipFile(parts, "w") as archive:
        for name, array in arrays.items():
            array = np.asarray(array, order="C")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
                member.write(array.reshape(-1).view(np.uint8).data)
    return parts.written


def read_snapshot(storage: Storage, path: str) -> Snapshot:
    # The zip format checks each array's CRC as it is read.
    with storage.open(path) as file, np.load(file, allow_pickle=False) as archive:
        fields = msgspec.json.decode(archive[_HEADER].tobytes(), type=dict)
        check_format(path, fields.get("format"), FORMAT)
        arrays = {name: archive[name] for name in archive.files if name != _HEADER}
    return Snapshot(path, msgspec.convert(fields, Header), arrays)
