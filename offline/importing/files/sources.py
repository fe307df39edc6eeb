"""Finding files, and opening them whatever their compression and encoding."""

import bz2
import glob
import gzip
import io
import lzma
import os
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.text import detect_encoding, open_text

Paths = str | Path | Iterable[str | Path]

_ZSTD, _LZ4, _ZIP = b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"PK\x03\x04"
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowInvalid)


@dataclass(frozen=True)
class SourceFile:
    """A file to read, and its name in reports."""

    path: Path
    name: str

    @property
    def partitions(self) -> dict[str, str | None]:
        """The columns that its folders give, as Spark and Hive write them: `country=DE/`."""
        pairs = (folder.partition("=") for folder in Path(os.path.abspath(self.path)).parent.parts)
        found = {unquote(name): unquote(value) for name, mark, value in pairs if name and mark}
        return {name: None if value in ("", _NO_PARTITION) else value for name, value in found.items()}

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, decompressed by what they start with and not by the file's name."""
        try:
            with ExitStack() as stack:
                yield self._decompressed(stack.enter_context(self.path.open("rb")), stack)
        except _READ_ERRORS as error:
            reason = getattr(error, "strerror", None) or error
            raise AdloomError(f"{self.name} cannot be read ({reason}); check that it is whole.") from None

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[IO[str]]:
        """The file's text. Bytes that are not UTF-8 spoil one row only."""
        with self.open() as file:
            try:
                yield open_text(file, encoding)
            except UnicodeError:
                raise AdloomError(
                    f"{self.name} is not all {encoding} text; set `encoding` under [file] in a mapping."
                ) from None

    def encoding(self) -> str:
        with self.open() as file:
            try:
                return detect_encoding(file)
            except UnicodeError as error:
                raise AdloomError(
                    f"{self.name} is not UTF-8 ({error}); save it as UTF-8, or set "
                    '`encoding` under [file] in a mapping, such as "cp1251", "gbk" or "shift_jis".'
                ) from None

    def head(self, size: int = 4096) -> bytes:
        with self.open() as file:
            return file.read(size)

    def _decompressed(self, file: Any, stack: ExitStack) -> Any:
        start = file.read(10)
        file.seek(0)
        if start.startswith(b"\x1f\x8b"):
            return stack.enter_context(gzip.open(file))
        if start.startswith(b"BZh") and start[4:] == b"1AY&SY":
            return stack.enter_context(bz2.open(file))
        if start.startswith(b"\xfd7zXZ\0"):
            return stack.enter_context(lzma.open(file))
        if start.startswith((_ZSTD, _LZ4)):
            codec = "zstd" if start.startswith(_ZSTD) else "lz4"
            return io.BufferedReader(stack.enter_context(pa.CompressedInputStream(file, codec)))
        if start.startswith(_OLD_EXCEL):
            raise AdloomError(f"{self.name} is a spreadsheet; save the sheet as CSV.")
        if start.startswith(_ZIP):
            return stack.enter_context(self._only_member(stack.enter_context(zipfile.ZipFile(file))))
        return file

    def _only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
        if {"xl/workbook.xml", "content.xml"} & set(names):
            raise AdloomError(f"{self.name} is a spreadsheet; save the sheet as CSV.")
        if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
            raise AdloomError(f"{self.name} holds several files or needs a password; unpack it first.")
        return archive.open(names[0])


@contextmanager
def source_files(paths: Paths) -> Iterator[list[SourceFile]]:
    """The files that paths, folders and patterns name. "-" and pipes are copied, to be read twice."""
    names = [str(paths)] if isinstance(paths, str | Path) else [str(path) for path in paths]
    with tempfile.TemporaryDirectory(prefix="adloom-") as scratch:
        files: dict[Path, SourceFile] = {}
        for index, name in enumerate(names):
            if name == "-" or Path(name).is_fifo():
                copy = Path(scratch, str(index))
                with copy.open("wb") as target, ExitStack() as stack:
                    stream = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
                    shutil.copyfileobj(stream, target)
                files[copy] = SourceFile(copy, "stdin" if name == "-" else name)
                continue
            if not (found := matching_files(name)):
                raise UsageError(f"no file matches {name}; check the path.")
            for path in found:
                files.setdefault(path.resolve(), SourceFile(path, str(path)))
        yield list(files.values())


def matching_files(name: str, folder: Path = Path()) -> list[Path]:
    path = folder / Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        # Spark and the like leave _SUCCESS and checksums beside their output.
        inside = (found for found in path.rglob("*") if found.is_file())
        return sorted(f for f in inside if not any(p[0] in "._" for p in f.relative_to(path).parts))
    matches = glob.glob(str(Path(name).expanduser()), root_dir=folder, recursive=True)
    return sorted(folder / match for match in matches if (folder / match).is_file())
