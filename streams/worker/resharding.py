"""A shard's first state, from the snapshots that were written under another number of shards."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from adloom.operators.features.engine import FeatureEngine
from adloom.operators.market.frequency_caps import FrequencyCaps
from adloom.operators.state import State
from adloom.operators.tables.columns import unnested
from adloom.schemas.codecs.log import LogBatch
from adloom.schemas.messages import Positions
from adloom.schemas.shards import Shard
from adloom.schemas.tables import without_tests
from adloom.schemas.times import parse_duration
from adloom.storage.snapshots import Header, Snapshot, read_headers
from adloom.streams.worker.backfill import Backfill, Fold
from adloom.streams.worker.log import Merged
from adloom.streams.worker.replica import fold_into

log = logging.getLogger(__name__)


def inherit(
    backfill: Backfill, state: State, first: Header, others: Iterator[Snapshot], shard: Shard
) -> Header:
    """Make a former shard's state that of `shard`, with the `others` that held some of its users.

    Each is first folded up to the same positions. Gives the header that the result would have.
    """
    history, settings = backfill.history, state.settings
    # Those of every former shard count, so that all new shards stop at the same positions.
    former = read_headers(history.storage, Shard.all(state.shard.of))
    headers = [each for each in former if each.log_uuid == first.log_uuid]
    end, erasures = _furthest([first, *headers]), first.erasures
    if erased := history.erasures.read():
        state.ledger.use_stand_ins(erased)
    _fold_up(backfill, first.positions, end, partial(fold_into, state))
    inheritance = state.features.inheriting(shard, sum(end.events), history.retained_since())
    state.ledger.caps.keep(shard)
    for snapshot in others:
        log.info("Taking users from %s.", snapshot.path)
        features = FeatureEngine(state.features.graphs.values(), settings.feature_store, snapshot.shard)
        caps = FrequencyCaps(parse_duration(settings.auction.cap_memory), snapshot.shard)
        features.restore(unnested("features", snapshot.arrays))
        caps.restore(unnested("ledger", snapshot.arrays))
        snapshot.arrays.clear()
        _fold_up(backfill, snapshot.header.positions, end, partial(_fold_users, features, caps))
        features.add_to(inheritance)
        state.ledger.caps.take_from(caps)
        erasures = min(erasures, snapshot.header.erasures)
    state.features.inherit(inheritance)
    return replace(first, positions=replace(first.positions, events=end.events), erasures=erasures)


def _furthest(headers: Sequence[Header]) -> Positions:
    return Positions(events=tuple(map(max, zip(*(each.positions.events for each in headers), strict=True))))


def _fold_up(backfill: Backfill, start: Positions, end: Positions, fold: Fold) -> None:
    backfill.fold_log(start, replace(start, events=end.events), fold)


def _fold_users(features: FeatureEngine, caps: FrequencyCaps, batch: LogBatch | Merged) -> None:
    features.fold(batch.table)
    caps.fold_events(without_tests(batch.table))
