"""Digests: what a shard needs of a log record that holds none of its users.

That is the record's sales, and the few columns that everybody's aggregates read. A digest is only a cache:
where one is missing, unreadable or short of a column, a worker reads the record.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

from adloom.kernels.arrays import string_array
from adloom.kernels.hashing import string_buffers
from adloom.operators.features.plan import Plan
from adloom.operators.market.sales import Sales, sales_of
from adloom.schemas.codecs.log import decode_batch, encode_batch, schema_of
from adloom.schemas.erasure.rows import with_owners
from adloom.schemas.errors import AdloomError
from adloom.schemas.tables import without_tests

_ALWAYS = frozenset({"type", "ad_id", "timestamp", "received_at"})


class Digest(msgspec.Struct, array_like=True, gc=False):
    format: Literal[1]
    count: int  # of events, without those of test requests
    events: bytes  # a log record
    rows: list[bytes]  # this and the rest are its `Sales`
    latest: int
    name_lengths: bytes  # of its campaigns, whose names are seldom needed and so stay out of Python
    names: bytes


_decode = msgspec.msgpack.Decoder(Digest).decode


def digest_columns(plan: Plan | None = None) -> frozenset[str]:
    """The columns that a digest must have for a shard that keeps this plan."""
    return with_owners(_ALWAYS.union(plan.common.columns if plan else ()) - {"decision_status"})


def encode_digest(events: pa.Table, columns: Collection[str]) -> bytes:
    events = without_tests(events)
    sales, kept = sales_of(events), events.select([name for name in events.schema.names if name in columns])
    rows, (bounds, text) = [each.T.tobytes() for each in sales.rows], string_buffers(sales.names())
    names = np.diff(bounds).astype(np.int32).tobytes(), text[bounds[0] : bounds[-1]].tobytes()
    return msgspec.msgpack.encode(
        Digest(1, len(kept), encode_batch("events", kept), rows, sales.latest, *names)
    )


def decode_digests(encoded: Iterable[bytes], wanted: pa.Schema) -> Iterator[Digest | None]:
    """None for one that is of another format, or has not got these columns as they are declared."""
    fitting: dict[bytes, bool] = {}
    for data in encoded:
        try:
            digest = _decode(data)
            if (schema := schema_of(digest.events)) not in fitting:
                held = decode_batch(digest.events)[1].schema
                fitting[schema] = all(
                    field.name in held.names and held.field(field.name).equals(field, check_metadata=True)
                    for field in wanted
                )
        except (msgspec.DecodeError, AdloomError):
            yield None
        else:
            yield digest if fitting[schema] else None


def joined(digests: Sequence[Digest], columns: Sequence[str]) -> tuple[pa.Table, Sales]:
    """The events stay in their chunks, since a copy would cost as much as folding them."""
    tables = (decode_batch(each.events)[1].select(columns) for each in digests)
    rows = (
        np.frombuffer(b"".join(parts), np.int64).reshape(-1, len(empty)).T.copy()
        for empty, *parts in zip(Sales().rows, *(each.rows for each in digests), strict=True)
    )
    lengths = np.frombuffer(b"".join(each.name_lengths for each in digests), np.int32)
    text = np.frombuffer(b"".join(each.names for each in digests), np.uint8)
    names = string_array(np.append(0, lengths.cumsum()), text)
    return pa.concat_tables(tables), Sales._make([*rows, max(each.latest for each in digests), names])
