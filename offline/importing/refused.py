"""The saved rows that imports refused, as lines of JSON."""

import msgspec

from adloom.offline.importing.files.mapped import RefusedRow
from adloom.schemas.erasure.users import ErasedUsers
from adloom.storage.data_dir import Storage
from adloom.storage.erasures import ErasureList

REFUSED = "imports/refused"


def scrub_refused(storage: Storage, path: str, erasures: ErasureList) -> bool:
    """Blank the rows that name erased users, and say whether there were any."""

    def rewrite(erased: ErasedUsers) -> bool:
        lines = storage.read(path).splitlines(keepends=True)
        if (edited := [_line_without(line, erased) for line in lines]) != lines:
            storage.write(path, *edited)
        return edited != lines

    return erasures.scrub(rewrite)


def _line_without(line: bytes, erased: ErasedUsers) -> bytes:
    try:
        row = RefusedRow(**msgspec.json.decode(line))
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError):  # cut short by a kill
        return b""
    return line if (edited := row.without(erased)) == row else msgspec.json.encode(edited._asdict()) + b"\n"
