"""A worker's first state: the latest releases, on a snapshot where one fits and on the imports otherwise."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat

from adloom.operators.features.graph import Graph
from adloom.operators.features.state import horizon_of
from adloom.operators.state import State
from adloom.operators.tables.columns import unnested
from adloom.operators.tasks import run_now
from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions, ReleaseNumbers
from adloom.schemas.shards import Shard
from adloom.schemas.times import format_time
from adloom.storage.clock import CLOCK_SKEW_MS, now_ms
from adloom.storage.erasures import FOLDER
from adloom.storage.purging import purging
from adloom.storage.snapshots import Header, Snapshot, read_headers, read_snapshots, shard_counts
from adloom.streams.worker.backfill import Backfill, into_features
from adloom.streams.worker.release_loader import ReleaseLoader
from adloom.streams.worker.replica import Replica, fold_into
from adloom.streams.worker.resharding import inherit

log = logging.getLogger(__name__)


def restore(
    backfill: Backfill, loader: ReleaseLoader, identity: LogIdentity, held: Sequence[Graph] = ()
) -> Replica:
    """`held` are features to hold beside the released ones."""
    settings, imports = backfill.settings, backfill.history.segments.live()
    # In this order, since a promotion releases its model before it ends its experiment.
    experiments, arms = loader.newest_that_loads("experiments", loader.arms)
    model_number, model = loader.newest_that_loads("model", loader.model)
    shadow_number, shadow = loader.newest_that_loads("shadows", loader.shadow)
    features, settings_number = loader.features(), loader.releases.record_settings(settings)
    releases = ReleaseNumbers(features.number, model_number, settings_number, experiments)
    warm = [*features.warm(now_ms()), *held, *(shadow.graphs if shadow else ())]
    build = partial(State, settings, features.live, model, warm=warm, arms=arms)
    erased = backfill.history.erasures.read()

    def replica(state: State, positions: Positions) -> Replica:
        made = Replica(state, positions, releases, shadow, shadow_number)
        if erased:
            made.suppress(erased)
            made.clean_of = erased.count
        return made

    for state, header in _restored(backfill, build, identity, imports):
        if header.erasures > (erased.count if erased else 0):
            log.error(
                "Erasures are missing from %s, so users may come back; restore it from a backup.", FOLDER
            )
        if erased and header.erasures < erased.count:
            run_now(state.ledger.erasing(erased))
            run_now(purging(state.features, erased, header.erasures, backfill.history))
        _backfill_new_features(backfill, state, header.positions)
        return replica(state, header.positions)

    state = build(shard=settings.worker.own_shard)
    # What is evicted is gone, so history too must show that the time has come.
    state.features.evict(min(now_ms(), backfill.history.time_reached()) - CLOCK_SKEW_MS)
    backfill.fold_imports(imports, partial(fold_into, state))
    return replica(state, Positions(0, (0,) * identity.partitions, imports))


def _restored(
    backfill: Backfill, build: Callable[..., State], identity: LogIdentity, imports: tuple[int, ...]
) -> Iterator[tuple[State, Header]]:
    """States from snapshots, the best first: under the number of shards that is furthest on in the log."""
    storage, own = backfill.history.storage, backfill.settings.worker.own_shard

    def fitting(shard: Shard) -> Iterator[Snapshot]:
        return (each for each in read_snapshots(storage, shard.__eq__) if _fits(each, identity, imports))

    def states(shard: Shard) -> Iterator[tuple[State, Header]]:
        for snapshot in fitting(shard):
            try:
                state = build(snapshot=snapshot.arrays, shard=shard)
            except (AdloomError, KeyError, ValueError) as error:
                log.warning("Snapshot %s does not fit and is passed over: %s", snapshot.path, error)
                continue
            if not _is_ahead(snapshot, state.features.horizon):
                log.info("Restored %s.", snapshot.path)
                snapshot.arrays.clear()
                yield state, snapshot.header

    def newest(shard: Shard, first: Header) -> Snapshot:
        for each in fitting(shard):
            is_ahead = _is_ahead(each, horizon_of(unnested("features", each.arrays)))
            if each.header.positions.imports == first.positions.imports and not is_ahead:
                return each
        raise _NoSnapshot(shard)

    def reached(shard: Shard) -> int:
        headers = read_headers(storage, [shard])
        covered = (each.positions for each in headers if each.log_uuid == identity.uuid)
        return max((sum(each.events) for each in covered if each.imports == imports), default=-1)

    counts = [own.of, *(count for count in shard_counts(storage) if count != own.of)]
    if len(counts) > 1:  # in a tie the shard's own stay first, since they cost least
        counts.sort(key=lambda count: -min(map(reached, filter(own.overlaps, Shard.all(count)))))
    for count in counts:
        if count == own.of:
            yield from states(own)
            continue
        first, *others = filter(own.overlaps, Shard.all(count))
        for state, header in islice(states(first), 1):
            try:
                yield state, inherit(backfill, state, header, map(newest, others, repeat(header)), own)
            except _NoSnapshot as missing:
                log.warning("No snapshot of %s fits, so those beside it are passed over.", missing)


class _NoSnapshot(Exception):
    """A former shard, some of whose users are this one's, has none that can be used."""


def _fits(snapshot: Snapshot, identity: LogIdentity, imports: tuple[int, ...]) -> bool:
    header = snapshot.header
    if header.log_uuid != identity.uuid or len(header.positions.events) != identity.partitions:
        log.warning("Snapshot %s is of another log and is passed over.", snapshot.path)
        return False
    # Events behind the base may be gone, so it serves even where the imports have changed since.
    return header.positions.imports == imports or snapshot.is_base


def _is_ahead(snapshot: Snapshot, horizon: int) -> bool:
    """Whether it has forgotten what a query needs now. The base has no stand-in, so it serves even then."""
    now = now_ms()
    is_ahead = horizon > now and not snapshot.is_base
    if is_ahead or snapshot.header.timestamp > now + CLOCK_SKEW_MS:
        log.warning(
            "Snapshot %s is from the future, %s, so its worker's clock was fast or this one's is slow. %s",
            snapshot.path,
            format_time(snapshot.header.timestamp),
            "It is passed over." if is_ahead else "It is used.",
        )
    return is_ahead


def _backfill_new_features(backfill: Backfill, state: State, positions: Positions) -> None:
    graphs = list(state.features.graphs.values())
    if (new := state.features.missing(graphs)) is None:
        return
    log.info("Backfilling the features that the snapshot lacks.")
    backfill.fold_imports(positions.imports, into_features(new))
    start = backfill.history.start_for_features(positions, new.oldest_wanted())
    backfill.fold_log(start, positions, into_features(new))
    state.features.switch(graphs, new)
