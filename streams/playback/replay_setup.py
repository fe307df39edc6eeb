"""What a replay starts from: a choice of features and model, and perhaps the archive."""

import logging
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from adloom.models.interface import BASELINE, Model
from adloom.operators.engine import Engine
from adloom.operators.features.graph import Graph
from adloom.operators.index import resolve_device
from adloom.operators.tables.deduplicator import Deduplicator
from adloom.schemas.messages import ReleaseNumbers
from adloom.schemas.settings import Settings
from adloom.schemas.tables import CAMPAIGN_SCHEMA, ad_schema, conform, event_schema
from adloom.schemas.times import parse_duration
from adloom.storage.archive import Archive
from adloom.storage.cursors import END
from adloom.storage.data_dir import Storage
from adloom.storage.definitions import written_features
from adloom.storage.imports import Segments
from adloom.storage.models import ModelStore, load_model
from adloom.storage.releases import Release, Releases

log = logging.getLogger(__name__)

# A features file, or graphs that are already compiled.
Features = str | Path | Mapping[str, Graph] | None


class Folded(NamedTuple):
    imports: tuple[int, ...]
    cutover: int | None  # the time of the newest imported event that was folded
    arrived_at: int  # of the newest message that was folded


def replay_engine(
    settings: Settings, features: Features, version: str | None
) -> tuple[Engine, ReleaseNumbers]:
    """An empty engine. Features as written belong to no release, and nor does a model chosen by version."""
    storage = Storage(settings)
    if not isinstance(features, Mapping):
        named = {} if features is None else {"features": str(Path(features).absolute())}
        features = {graph.name: graph for graph in written_features(settings.model_copy(update=named))}
    store, number = ModelStore(storage), 0
    if version is None:
        release = Releases(storage).latest("model")
        model, number = released_model(settings, storage, release), release.number if release else 0
    else:
        model = None if version == BASELINE else store.load(version, resolve_device(settings.device))
    if model is not None:
        store.warn_of_mismatch(model.version, settings.attributes)
    return Engine(settings, features, model), ReleaseNumbers(model=number)


def released_model(settings: Settings, storage: Storage, release: Release | None) -> Model | None:
    """The model as `Engine` takes it, where None is the baseline."""
    if release is None or release.body["version"] == BASELINE:
        return None
    return load_model(storage, release, resolve_device(settings.device))


def fold_history(settings: Settings, engine: Engine, repeats: Deduplicator, before: int | None) -> Folded:
    """Fold the imports and the archived messages that arrived before a time, or all of them.

    The cut is by Kafka's time, as a recording's is, so that between the two no event is missed or doubled.
    """
    storage, attributes = Storage(settings), settings.attributes
    archive, segments = Archive(storage), Segments(storage)
    imports, end = segments.live(), END if before is None else before
    cutover, newest = None, 0
    for kind, table in archive.catalog():
        schema = ad_schema(attributes) if kind == "ads" else CAMPAIGN_SCHEMA
        for rows in _arrived_before(end, conform(table, schema)):
            engine.fold_catalog(kind, rows)
            newest = max(newest, _last_arrival(rows))
    for events in chain.from_iterable(_arrived_before(end, t) for t in segments.events(attributes, imports)):
        engine.fold_events(events)
        cutover = _last_arrival(events)

    # Only the last horizon's ids can be repeated by the recording.
    horizon, recent = parse_duration(settings.intake.dedupe_horizon), []
    for partition in archive.partitions("events"):
        for table in archive.read("events", partition):
            for events in _arrived_before(end, conform(table, event_schema(attributes))):
                engine.fold_events(events)
                newest = max(newest, _last_arrival(events))
                recent.append(events.select(["event_id", "received_at"]))
                since = (newest if before is None else before) - horizon
                recent = [ids for ids in recent if _last_arrival(ids) >= since]
    if recent:
        repeats.remember(
            pa.concat_tables(recent).rename_columns(["event_id", "logged_at"]).sort_by("logged_at")
        )
    if not newest and cutover is None:
        log.warning("Nothing in the archive arrived before the recording, so the replay starts empty.")
    return Folded(imports, cutover, max(newest, cutover or 0))


def _arrived_before(end: int, table: pa.Table) -> Iterator[pa.Table]:
    if len(rows := table.filter(pc.less(table["received_at"], end))):
        yield rows


def _last_arrival(table: pa.Table) -> int:
    return int(pc.max(table["received_at"]).as_py())
