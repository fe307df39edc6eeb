"""Snapshots: serving state and the positions that it covers, as one checksummed .npz file.

A snapshot is a cache, except for the base: events may expire behind it, so it is never pruned. Each shard
has its own, in a folder of its own.
"""

import io
import logging
import re
import uuid
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from adloom.schemas.errors import AdloomError, check_format
from adloom.schemas.messages import Positions
from adloom.schemas.shards import WHOLE, Shard
from adloom.storage.clock import CLOCK_SKEW_MS, now_ms
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import count_erasures

FORMAT = 1
_RECENT, _BASE = "/recent", "/base"
_PATH = re.compile(r"snapshots(?:/shards/(\d+)-of-(\d+))?/(?:recent|base)/[^/]+")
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

    @property
    def shard(self) -> Shard:
        return shard_of(self.path)


def write_snapshot(
    storage: Storage, header: Header, arrays: Mapping[str, NDArray[Any]], shard: Shard = WHOLE
) -> str:
    """Store a snapshot, then prune all but the newest few. One that an erasure has overtaken is not kept."""
    folder = folder_of(shard) + _RECENT
    path = f"{folder}/{header.timestamp:015d}-{uuid.uuid4().hex[:8]}.npz"
    storage.delete_abandoned()
    replace_snapshot(storage, Snapshot(path, header, dict(arrays)))
    if header.erasures < count_erasures(storage):
        storage.delete(path)
        return path
    # Those of a clock that was fast would pass for the newest until their time came.
    recent = storage.list(folder)
    ahead = [each for each in recent if _is_after(each, header.timestamp)]
    for old in ahead + recent[: len(recent) - len(ahead)][:-_KEEP]:
        storage.delete(old)
    return path


def replace_snapshot(storage: Storage, snapshot: Snapshot) -> None:
    encoded = np.frombuffer(msgspec.json.encode(snapshot.header), np.uint8)
    storage.write(snapshot.path, *_npz_parts({_HEADER: encoded, **snapshot.arrays}))


def folder_of(shard: Shard) -> str:
    return "snapshots" if shard == WHOLE else f"snapshots/shards/{shard.number}-of-{shard.of}"


def shard_of(path: str) -> Shard:
    found = _PATH.fullmatch(path)
    return Shard(int(found[1]), int(found[2])) if found and found[1] else WHOLE


def is_base(path: str) -> bool:
    return f"{_BASE}/" in path


def snapshot_paths(storage: Storage) -> list[str]:
    """Those of every shard: newest first, and the bases last."""
    paths = filter(_PATH.fullmatch, storage.list("snapshots"))
    return sorted(paths, key=lambda path: (not is_base(path), _name(path)), reverse=True)


def shard_counts(storage: Storage) -> list[int]:
    """The numbers of shards under which every shard has a snapshot, the most recent first."""
    newest: defaultdict[int, dict[Shard, str]] = defaultdict(dict)
    for path in sorted(snapshot_paths(storage), key=_name):
        newest[(shard := shard_of(path)).of][shard] = _name(path)
    whole = [count for count, names in newest.items() if len(names) == count]
    return sorted(whole, key=lambda count: min(newest[count].values()), reverse=True)


def read_snapshots(storage: Storage, wanted: Callable[[Shard], bool] = WHOLE.__eq__) -> Iterator[Snapshot]:
    """The whole snapshots of the wanted shards, newest first and the bases last."""
    for path in (path for path in snapshot_paths(storage) if wanted(shard_of(path))):
        try:
            snapshot = read_snapshot(storage, path)
        except FileNotFoundError:
            continue  # pruned by another worker
        except UNUSABLE as error:
            log.warning("Snapshot %s is unusable and is passed over: %s", path, error)
            continue
        yield snapshot


def read_headers(storage: Storage, shards: Collection[Shard]) -> Iterator[Header]:
    """Of these shards' snapshots that can be opened."""
    for path in (path for path in snapshot_paths(storage) if shard_of(path) in shards):
        with suppress(*UNUSABLE), storage.open(path) as file, np.load(file, allow_pickle=False) as archive:
            yield _header(path, archive)


def has_base(storage: Storage) -> bool:
    return any(map(is_base, snapshot_paths(storage)))


def keep_base(storage: Storage) -> Positions | None:
    """Make each shard's newest whole snapshot its base. Gives the positions behind which events may expire.

    Older snapshots under other numbers of shards are deleted, since they would need those events.
    """
    if not (counts := shard_counts(storage)):
        return None
    bases = [base for shard in Shard.all(counts[0]) if (base := _keep_base_of(storage, shard))]
    if len(bases) < counts[0] or len({(base.log_uuid, base.positions.imports) for base in bases}) > 1:
        return None
    oldest = f"{min(base.timestamp for base in bases):015d}"
    for path in snapshot_paths(storage):
        if shard_of(path).of != counts[0] and _name(path) < oldest:
            storage.delete(path)
    reached = [base.positions for base in bases]
    events = tuple(map(min, zip(*(each.events for each in reached), strict=True)))
    return Positions(min(each.catalog for each in reached), events, reached[0].imports)


def _keep_base_of(storage: Storage, shard: Shard) -> Header | None:
    for snapshot in read_snapshots(storage, shard.__eq__):
        if snapshot.is_base:
            return snapshot.header
        if _is_after(snapshot.path, now_ms()) or snapshot.header.erasures < count_erasures(storage):
            continue
        with suppress(FileNotFoundError):
            path = snapshot.path.replace(_RECENT, _BASE)
            storage.write(path, storage.read(snapshot.path))
            if snapshot.header.erasures < count_erasures(storage):  # `forget` may have listed before the copy
                storage.delete(path)
                continue
            for old in storage.list(folder_of(shard) + _BASE):
                if old < path:
                    storage.delete(old)
            return snapshot.header
    return None


def _name(path: str) -> str:
    """It starts with the snapshot's time."""
    return path.rpartition("/")[2]


def _is_after(path: str, time: int) -> bool:
    """Whether a snapshot is dated later than two right clocks could differ."""
    return _name(path) > f"{time + CLOCK_SKEW_MS:015d}"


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
        header = _header(path, archive)
        return Snapshot(path, header, {name: archive[name] for name in archive.files if name != _HEADER})


def _header(path: str, archive: Mapping[str, NDArray[Any]]) -> Header:
    fields = msgspec.json.decode(archive[_HEADER].tobytes(), type=dict)
    check_format(path, fields.get("format"), FORMAT)
    return msgspec.convert(fields, Header)
