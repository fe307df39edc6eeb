"""Erased users in stored snapshots. These are edited, since the base cannot be folded again."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import msgspec

from adloom.operators.features.engine import FeatureEngine
from adloom.operators.features.graph import Graph
from adloom.operators.market.ledger import Ledger
from adloom.operators.tables.columns import nested, unnested
from adloom.operators.tasks import elsewhere, run_now
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions
from adloom.schemas.settings import Settings
from adloom.storage.history import History
from adloom.storage.positions import is_within
from adloom.storage.purging import purging
from adloom.storage.snapshots import UNUSABLE, Snapshot, is_base, read_snapshot, replace_snapshot


def scrub_snapshot(settings: Settings, history: History, graphs: Sequence[Graph], path: str) -> bool:
    """Bring a snapshot up to the list of erasures, and say whether it was behind."""
    storage = history.storage

    def rewrite(erased: ErasedUsers) -> bool:
        if (snapshot := read_snapshot(storage, path)).header.erasures >= erased.count:
            return False
        snapshot = _without(settings, history, graphs, snapshot, erased)
        if storage.exists(path):  # or it was pruned meanwhile
            replace_snapshot(storage, snapshot)
        return True

    try:
        return history.erasures.scrub(rewrite)
    except FileNotFoundError:
        return False
    except UNUSABLE as error:
        if is_base(path):
            raise AdloomError(f"{path} in data_dir cannot be edited: {error}") from None
        storage.delete(path)  # only a cache
        return True


def _without(
    settings: Settings, history: History, graphs: Sequence[Graph], snapshot: Snapshot, erased: ErasedUsers
) -> Snapshot:
    header, arrays = snapshot.header, snapshot.arrays
    features = FeatureEngine(graphs, settings.feature_store, snapshot.shard)
    ledger = Ledger(settings.auction, snapshot.shard)
    features.restore(unnested("features", arrays))
    ledger.restore(unnested("ledger", arrays))
    run_now(ledger.erasing(erased))
    # A worker backfills what a snapshot lacks, but `explain` needs a whole base once events have expired.
    can_refold = snapshot.is_base and is_within(header.positions, history.archive.positions())
    refold = partial(elsewhere, _fold_history, history, header.positions) if can_refold else None
    run_now(purging(features, erased, header.erasures, history, refold))
    others = {name: array for name, array in arrays.items() if not name.startswith(("features", "ledger"))}
    edited = nested("features", run_now(features.snapshot())) | nested("ledger", run_now(ledger.snapshot()))
    header = msgspec.structs.replace(header, erasures=erased.count)
    return replace(snapshot, header=header, arrays=others | edited)


def _fold_history(history: History, end: Positions, features: FeatureEngine) -> None:
    since = features.oldest_wanted()
    logged = history.between(history.start_for_features(end, since), end)
    for batch in chain(history.imported(end.imports, since), logged):
        features.fold(batch.table)
