"""What intake does to decoded events. Live intake and replay run these same functions."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adloom.kernels.hashing import hash_strings
from adloom.operators.cutover import Cutover
from adloom.operators.tables.catalog import Catalog
from adloom.schemas.ad_copies import copied_columns, copy_for, without_bulk
from adloom.schemas.attributes import CONTEXT_PREFIX
from adloom.schemas.codecs.decoder import Decoded
from adloom.schemas.decisions import Signer
from adloom.schemas.messages import MAX_ID_LENGTH, LogPlace, Request
from adloom.schemas.tables import is_test


def admit(
    decoded: Decoded, catalog: Catalog, catalog_offset: int, signer: Signer, cutover: Cutover | None
) -> Decoded:
    """Refuse what was imported, verify the others' decisions and add their ads."""
    decoded = verified(cutover.refuse_imported(decoded) if cutover else decoded, signer)
    return replace(decoded, table=join_ads(decoded.table, catalog, catalog_offset, has_bulk=True))


def verified(decoded: Decoded, signer: Signer) -> Decoded:
    """The events with their decisions. One that has nothing but a forged id is refused."""
    return replace(decoded, table=signer.verify(decoded.table)).without_nobodys(
        "the decision_id is not one of this project's, and the event has no user_id and no ad_id; "
        "echo the id whole, and give every process the same key."
    )


def join_ads(events: pa.Table, catalog: Catalog, catalog_offset: int, has_bulk: bool = False) -> pa.Table:
    """Give each event its ad's ids and attributes as the catalogue holds them now.

    A catalogue that serves `has_bulk`, and one that is only for this is filled `without_bulk`.
    """
    slots = catalog.lookup(events["ad_id"])
    names = copied_columns(events.schema)
    if has_bulk:
        distinct, rows = np.unique(slots, return_inverse=True)
        ads = without_bulk(catalog.take(distinct, names)).take(rows)
    else:
        ads = catalog.take(slots, names)
    columns = {name: copy_for(events, name, ads[name]) for name in names}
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
    if (tests := is_test(events)) is not None:
        wanted = pc.and_not(wanted, tests)
    if "query" not in events.schema.names:  # staged by an earlier release
        events = events.append_column("query", pa.nulls(len(events), pa.string()))
    context = [name for name in events.schema.names if name.startswith(CONTEXT_PREFIX)]
    return [
        Request(
            request_id=f"event:{row['event_id']}"[:MAX_ID_LENGTH],
            user_id=row["user_id"],
            attributes={
                name.removeprefix(CONTEXT_PREFIX): row[name] for name in context if row[name] is not None
            },
            after=after,
            query=row["query"],
        )
        for row in events.select(["event_id", "user_id", "query", *context]).filter(wanted).to_pylist()
    ]


def _replaced(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    for name, column in columns.items():
        at = table.schema.get_field_index(name)
        table = table.set_column(at, table.field(at), column)
    return table
