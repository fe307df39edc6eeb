"""What a replay starts from: a choice of features and model, and perhaps the archive."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from adloom.models.interface import BASELINE
from adloom.operators.baseline import Baseline
from adloom.operators.cutover import Cutover
from adloom.operators.features.graph import Graph
from adloom.operators.index import resolve_device
from adloom.operators.state import State
from adloom.operators.tables.deduplicator import Deduplicator
from adloom.schemas.codecs.log import CATALOG, IMPORTED
from adloom.schemas.messages import ReleaseNumbers
from adloom.schemas.settings import Settings
from adloom.schemas.tables import IDENTITY
from adloom.schemas.times import parse_duration
from adloom.storage.cursors import END
from adloom.storage.data_dir import Storage
from adloom.storage.definitions import written_features
from adloom.storage.experiments import load_arms
from adloom.storage.history import History
from adloom.storage.models import ModelStore, load_model
from adloom.storage.releases import Releases

log = logging.getLogger(__name__)

# A features file, or graphs that are already compiled.
Features = str | Path | Mapping[str, Graph] | None


class Folded(NamedTuple):
    """The extent of the history that a replay folded."""

    imports: tuple[int, ...]
    cutover: Cutover | None  # at the newest imported event that was folded
    arrived_at: int  # of the newest message that was folded


def replay_state(settings: Settings, features: Features, version: str | None) -> tuple[State, ReleaseNumbers]:
    """An empty state. Features as written belong to no release, and nor does a model chosen by version.

    Such a model serves every user, so it takes the place of one on trial too.
    """
    storage = Storage(settings)
    releases = Releases(storage)
    if not isinstance(features, Mapping):
        named = {} if features is None else {"features": str(Path(features).absolute())}
        features = {graph.name: graph for graph in written_features(settings.model_copy(update=named))}
    store, device, number = ModelStore(storage), resolve_device(settings.device), 0
    if version is None:
        release = releases.latest("model")
        model, number = load_model(storage, release, device), release.number if release else 0
    else:
        model = Baseline() if version == BASELINE else store.load(version, device)
    store.warn_of_mismatch(model.version, settings.attributes)
    experiments = releases.count("experiments")
    arms = load_arms(storage, releases, experiments, device)
    if version is not None:
        arms = replace(arms, treatments=tuple(each for each in arms.treatments if not each.model))
    return State(settings, features, model, arms=arms), ReleaseNumbers(model=number, experiments=experiments)


def fold_history(settings: Settings, state: State, repeats: Deduplicator, before: int | None) -> Folded:
    """Fold the imports and the archived messages that arrived before a time, or all of them.

    The cut is by Kafka's time, as a recording's is, so that between the two no event is missed or doubled.
    """
    history = History(Storage(settings), settings.attributes)
    imports, end = history.segments.live(), END if before is None else before
    horizon = parse_duration(settings.intake.dedupe_horizon)
    cutover, newest, recent = None, 0, []
    for kind, partition, _, table in chain(history.read(CATALOG), history.events(imports)):
        if not len(rows := table.filter(pc.less(table["received_at"], end))):
            continue
        state.fold(kind, rows)
        if partition == IMPORTED:
            cutover = _last_arrival(rows)
            continue
        newest = max(newest, _last_arrival(rows))
        if kind == "events":  # only the last horizon's ids can be repeated by the recording
            since = (newest if before is None else before) - horizon
            recent.append(rows.select(IDENTITY))
            recent = [ids for ids in recent if _last_arrival(ids) >= since]
    if recent:
        events = pa.concat_tables(recent).sort_by("received_at")
        repeats.remember(events.append_column("logged_at", events["received_at"]))
    if not newest and cutover is None:
        log.warning("Nothing in the archive arrived before the recording, so the replay starts empty.")
    if cutover is None:
        return Folded(imports, None, newest)
    imported = history.segments.identities(cutover - horizon, imports)
    return Folded(imports, Cutover(cutover, horizon, imported), max(newest, cutover))


def _last_arrival(table: pa.Table) -> int:
    return int(pc.max(table["received_at"]).as_py())
