"""`data_dir`: a local folder or any pyarrow.fs address, where a file appears whole or not at all."""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings

_ABANDONED_S = 3600


class Storage:
    """The files of `data_dir`, by relative paths with forward slashes. Failures of I/O are OSError."""

    def __init__(self, location: Settings | str | Path) -> None:
        address = location.data_location if isinstance(location, Settings) else str(location)
        if "://" in address:
            try:
                self.fs, root = fs.FileSystem.from_uri(address)
            except (pa.ArrowException, OSError) as error:
                # The error may quote the address, and with it a password.
                reason = str(error).replace(address, "the address")
                raise AdloomError(f"data_dir cannot be opened ({reason}); check the setting.") from None
        else:
            self.fs, root = fs.LocalFileSystem(), Path(address).absolute().as_posix()
        self.root: str = root.rstrip("/")
        self.is_local = isinstance(self.fs, fs.LocalFileSystem)

    def locate(self, path: str) -> str:
        """The full path that `self.fs` knows."""
        return f"{self.root}/{path}"

    def exists(self, path: str) -> bool:
        return bool(self.fs.get_file_info(self.locate(path)).type != fs.FileType.NotFound)

    def list(self, folder: str) -> list[str]:
        """The files under `folder` at any depth, sorted, without those still being written."""
        selector = fs.FileSelector(self.locate(folder), recursive=True, allow_not_found=True)
        files = (info for info in self.fs.get_file_info(selector) if info.is_file)
        return sorted(info.path[len(self.root) + 1 :] for info in files if not info.base_name.startswith("."))

    def open(self, path: str) -> pa.NativeFile:
        return self.fs.open_input_file(self.locate(path))

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return bytes(file.read())

    def write(self, path: str, *parts: bytes | memoryview | pa.Buffer) -> None:
        """Write the parts as one file, durably, replacing any file there."""
        if not self.is_local:
            # An object store shows an upload only once it is complete.
            with self.fs.open_output_stream(self.locate(path), compression=None) as stream:
                for part in parts:
                    stream.write(part)
            return
        self._publish(path, parts, replace=True)

    def create(self, path: str, data: bytes) -> bool:
        """Write the file unless it exists, and say whether it was written.

        On an object store the check and the write are two steps, so racing writers are found by reading back.
        """
        if self.is_local:
            return self._publish(path, (data,), replace=False)
        if self.exists(path):
            return False
        self.write(path, data)
        return self.read(path) == data

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.delete_file(self.locate(path))

    def drafts(self) -> set[Path]:
        """The files that are being written, or whose writers were killed. An object store shows none."""
        return set(Path(self.root).rglob(f".{'?' * 32}.tmp") if self.is_local else ())

    def delete_folder(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.delete_dir(self.locate(path))

    def delete_abandoned(self, idle_s: float = _ABANDONED_S) -> None:
        """Delete the drafts of writers that were killed."""
        for draft in self.drafts():
            with suppress(FileNotFoundError):
                if time.time() - draft.stat().st_mtime > idle_s:
                    draft.unlink()

    def _publish(self, path: str, parts: tuple[bytes | memoryview | pa.Buffer, ...], replace: bool) -> bool:
        target = Path(self.locate(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            # A link fails where the name is taken; a rename does not.
            (os.replace if replace else os.link)(draft, target)
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(target.parent)
        return True


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
