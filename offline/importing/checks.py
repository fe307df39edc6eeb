"""Intake's checks for mapped rows. Events that plainly pass them are taken as the columns that they are."""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.offline.importing.files.mapped import MappedBatch, MappedFile
from adloom.schemas.attributes import CONTEXT_PREFIX, Attributes
from adloom.schemas.codecs.formats import MAX_MESSAGE_BYTES
from adloom.schemas.messages import MAX_ID_LENGTH, MAX_QUERY_LENGTH
from adloom.schemas.times import MAX_TIME_MS
from adloom.storage.imports import SegmentKind

if TYPE_CHECKING:
    from adloom.schemas.codecs.decoder import Decoder

_SCALARS = ("string", "int", "float", "bool")
_RANGES: dict[str, tuple[float, float]] = {  # of a text's bytes, or of a number
    **dict.fromkeys(["type", "event_id", "user_id", "ad_id", "product_id"], (1, MAX_ID_LENGTH)),
    "query": (0, MAX_QUERY_LENGTH),
    "position": (0, 2**31 - 1),
}
_NOBODY = "the event has no user_id and no ad_id; history needs at least one."
# JSON spells a byte in at most six, and the rest is for keys and numbers.
_PLAIN_TEXT_BYTES = MAX_MESSAGE_BYTES // 8


class Checked(NamedTuple):
    """The rows that passed, by index and as columns, and why each other one did not."""

    kept: NDArray[np.int64]
    columns: dict[str, pa.Array | pa.ChunkedArray]
    reasons: dict[int, str]


class RowChecker:
    """A checker of one kind of rows."""

    def __init__(self, kind: SegmentKind, attributes: Attributes) -> None:
        self._kind, self._attributes = kind, attributes

    def check(self, file: MappedFile, batch: MappedBatch, rows: NDArray[np.int64]) -> Checked:
        if self._kind == "events" and (columns := self._plain_events(batch, rows)):
            return Checked(rows, columns, {})
        decoded = self._decoder.decode(self._kind, file.messages(batch).take(rows).to_pylist(), MAX_TIME_MS)
        if self._kind == "events":  # an import opens no decision id
            decoded = decoded.without_nobodys(_NOBODY)
        columns = dict(zip(decoded.table.column_names, decoded.table.columns, strict=True))
        return Checked(
            rows[decoded.sources], columns, {int(rows[r.index]): r.reason for r in decoded.refusals}
        )

    @cached_property
    def _decoder(self) -> "Decoder":
        # Its compiler takes a second to load, which most files do not need.
        from adloom.schemas.codecs.decoder import Decoder

        return Decoder(self._attributes)

    def _plain_events(self, batch: MappedBatch, rows: NDArray[np.int64]) -> dict[str, pa.Array] | None:
        """The rows' columns, or None where the decoder might refuse or change any."""
        declared = self._attributes.context_types
        if not all(name in declared and declared[name].kind in _SCALARS for name in batch.attributes):
            return None
        given = batch.fields | {CONTEXT_PREFIX + name: values for name, values in batch.attributes.items()}
        columns = {
            name: taken(values, rows) for name, values in given.items() if values.null_count < len(values)
        }
        if (
            "attributes" in columns
            or not _is_full(columns, "type")
            or not _is_full(columns, "user_id", "ad_id")
        ):
            return None
        text_bytes = 0
        for name, values in columns.items():
            if pa.types.is_boolean(values.type) or values.null_count == len(values):
                continue
            is_text = pa.types.is_string(values.type)
            least, most = pc.min_max(pc.binary_length(values) if is_text else values).as_py().values()
            low, high = _RANGES.get(name, (-1e307, 1e307))
            text_bytes += len(name) + most * is_text
            if least < low or most > high or text_bytes > _PLAIN_TEXT_BYTES:
                return None
        return columns


def taken(values: pa.Array, rows: NDArray[np.int64]) -> pa.Array:
    """The values at rising indices."""
    return values if len(rows) == len(values) else values.take(rows)


def _is_full(columns: dict[str, pa.Array], *names: str) -> bool:
    """Whether each row has a value in one of the columns."""
    found = [columns[name] for name in names if name in columns]
    return bool(found) and not (found[0].null_count and pc.coalesce(*found).null_count)
