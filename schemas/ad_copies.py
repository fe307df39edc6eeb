"""What an event copies of its ad. The catalogue keeps all of an ad, and its events leave out the bulk."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.schemas.attributes import AD_PREFIX

MAX_DECLARED_BYTES = 16 << 10  # of one declared text, or list of texts
MAX_UNDECLARED_BYTES = 4 << 10  # of the undeclared attributes together

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def copied_columns(schema: pa.Schema) -> list[str]:
    attributes = [name for name in schema.names if name.startswith(AD_PREFIX)]
    return ["campaign_id", "advertiser_id", "product_id", "ad_extra", *attributes]


def copy_for(events: pa.Table, name: str, of_ads: pa.ChunkedArray) -> pa.ChunkedArray:
    """One of the copied columns as the events get it. A product that an event names itself stays."""
    is_named = name == "product_id" and events[name].null_count < len(events)
    return pc.coalesce(events[name], of_ads) if is_named else of_ads


def without_bulk(ads: pa.Table) -> pa.Table:
    """The ads with a long declared value null, and only the shortest undeclared ones."""
    for name in copied_columns(ads.schema):
        column, limit = ads[name], MAX_UNDECLARED_BYTES if name == "ad_extra" else MAX_DECLARED_BYTES
        if not _holds_text(column.type) or not (is_long := _bytes(column) > limit).any():
            continue
        if name == "ad_extra":
            trimmed = pa.array([_shortest(text.as_py()) for text in column.filter(is_long)], pa.string())
            rows = np.where(is_long, len(ads) + is_long.cumsum() - 1, np.arange(len(ads)))
            column = pa.chunked_array([*column.chunks, trimmed]).take(rows)
        else:
            column = column.take(pa.array(np.arange(len(ads)), mask=is_long))
        ads = ads.set_column(ads.schema.get_field_index(name), ads.field(name), column)
    return ads


def copied_bytes(ads: pa.Table) -> NDArray[np.int64]:
    """About how many bytes each ad adds to an event."""
    return np.asarray(np.sum([_bytes(ads[name]) for name in copied_columns(ads.schema)], axis=0))


def _holds_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind.value_type if pa.types.is_list(kind) else kind))


def _bytes(column: pa.ChunkedArray) -> NDArray[np.int64]:
    sizes = np.zeros(len(column), np.int64)
    if is_list := pa.types.is_list(column.type):
        sizes += 4 * pc.list_value_length(column).fill_null(0).to_numpy()
    if _holds_text(column.type):
        sizes += pc.binary_length(pc.binary_join(column, "") if is_list else column).fill_null(0).to_numpy()
    return sizes


def _shortest(text: str) -> bytes | None:
    fields, kept, size = _FIELDS(text), {}, 1
    sizes = {name: len(msgspec.json.encode(name)) + len(value) + 2 for name, value in fields.items()}
    for name in sorted(sizes, key=sizes.__getitem__):
        if (size := size + sizes[name]) <= MAX_UNDECLARED_BYTES:
            kept[name] = fields[name]
    return msgspec.json.encode(kept) if kept else None
