"""What intake does to decoded events. Live intake and replay run these same functions."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.kernels.hashing import hash_strings
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.attributes import AD_PREFIX, CONTEXT_PREFIX
from adloom.schemas.codecs.decoder import Decoded
from adloom.schemas.decisions import Signer
from adloom.schemas.messages import MAX_ID_LENGTH, LogPlace, Request
from adloom.schemas.times import format_time


def admit(
    decoded: Decoded, catalog: Catalog, catalog_offset: int, signer: Signer, cutover: int | None
) -> Decoded:
    """Refuse events from before the cut-over, verify the others' decisions and add their ads."""
    decoded = refuse_imported(decoded, cutover)
    events = join_ads(signer.verify(decoded.table), catalog, catalog_offset)
    return replace(decoded, table=events)


def before_cutover(events: pa.Table, cutover: int | None) -> NDArray[np.bool_]:
    if cutover is None:
        return np.zeros(len(events), np.bool_)
    times: NDArray[np.int64] = events["timestamp"].to_numpy()
    return times < cutover


def refuse_imported(decoded: Decoded, cutover: int | None) -> Decoded:
    """Refuse events from before the cut-over, which imported history may hold already."""
    rows = np.flatnonzero(before_cutover(decoded.table, cutover)).tolist()
    if cutover is None or not rows:
        return decoded
    reason = (
        f"timestamp is before the cut-over, {format_time(cutover)}, where imported history ends; "
        "add older events with `adloom import`."
    )
    return decoded.without(dict.fromkeys(rows, ("cutover", reason)))


def join_ads(events: pa.Table, catalog: Catalog, catalog_offset: int) -> pa.Table:
    """Give each event its ad's ids and attributes as the catalogue holds them now."""
    slots = catalog.lookup(events["ad_id"])
    names = ["campaign_id", "advertiser_id", "ad_extra"]
    names += [name for name in events.schema.names if name.startswith(AD_PREFIX)]
    ads = catalog.take(slots, names)
    columns = {name: ads[name] for name in names}
    columns["catalog_offset"] = pa.array(np.full(len(events), catalog_offset, np.int64))
    columns["known_ad"] = pa.array(slots >= 0)
    return _replaced(events, columns)


def stamp(table: pa.Table, logged_at: int) -> pa.Table:
    return _replaced(table, {"logged_at": pa.array(np.full(len(table), logged_at, np.int64))})


def partition_of(events: pa.Table, partitions: int) -> NDArray[np.int16]:
    """Each event's log partition: by its user, or by its ad where it has none."""
    keys = pc.coalesce(events["user_id"], events["ad_id"]).combine_chunks()
    return (hash_strings(keys) % np.uint64(partitions)).astype(np.int16)


def in_partition_order(events: pa.Table, partitions: int) -> pa.Table:
    """The events, stably sorted. It is cheaper before `join_ads`, since empty columns need not move."""
    order = pa.array(np.argsort(partition_of(events, partitions), kind="stable"))
    columns = [each if each.null_count == len(each) else each.take(order) for each in events.columns]
    return pa.Table.from_arrays(columns, schema=events.schema)


def by_partition(events: pa.Table, partitions: int) -> Iterator[tuple[int, pa.Table]]:
    """The events of each log partition that has any, in their order."""
    targets = partition_of(events, partitions)
    ordered = in_partition_order(events, partitions) if (targets[1:] < targets[:-1]).any() else events
    start = 0
    for partition, count in enumerate(np.bincount(targets).tolist()):
        if count:
            yield partition, ordered.slice(start, count)
            start += count


def rank_requests(events: pa.Table, rank_on: Collection[str], after: LogPlace | None = None) -> list[Request]:
    """A request for each user event of those types, in the event's context."""
    if not rank_on:
        return []
    wanted = pc.and_(pc.is_in(events["type"], pa.array(list(rank_on))), events["user_id"].is_valid())
    context = [name for name in events.schema.names if name.startswith(CONTEXT_PREFIX)]
    return [
        Request(
            request_id=f"event:{row['event_id']}"[:MAX_ID_LENGTH],
            user_id=row["user_id"],
            attributes={
                name.removeprefix(CONTEXT_PREFIX): row[name] for name in context if row[name] is not None
            },
            after=after,
        )
        for row in events.select(["event_id", "user_id", *context]).filter(wanted).to_pylist()
    ]


def _replaced(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    for name, column in columns.items():
        at = table.schema.get_field_index(name)
        table = table.set_column(at, table.field(at), column)
    return table
