"""The serving state that a past result saw, made again from the archive and the releases."""

from contextlib import suppress
from functools import partial

import msgspec

from adloom.operators.answers import Answer
from adloom.operators.engine import Engine
from adloom.operators.features.graph import Graph
from adloom.schemas.decisions import Signer
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions, Result
from adloom.schemas.requests import CheckedRequest, parse_request
from adloom.schemas.settings import Settings
from adloom.schemas.tables import CAMPAIGN_SCHEMA, ad_schema, conform, event_schema
from adloom.storage.archive import Archive
from adloom.storage.cursors import extent, is_within, require_archived
from adloom.storage.data_dir import Storage
from adloom.storage.imports import Segments
from adloom.storage.releases import Releases
from adloom.storage.snapshots import read_snapshots
from adloom.streams.playback.replay_setup import released_model

# Each holds all state. One that is dropped and needed again only costs another pass over history.
_MAX_ENGINES = 4


def rebuild(settings: Settings, result: Result) -> Engine:
    """The engine as it stood when it gave `result`."""
    return Rebuilder(settings).engine_at(result)


def checked_request(result: Result, settings: Settings) -> CheckedRequest:
    """The request that a result answers, as a worker with these settings read it."""
    data = msgspec.json.encode(result.request)
    return parse_request(data, result.request_id, settings.attributes, settings.retrieval.k)


class Rebuilder:
    """Engines for many results, in any order. In time order, history is folded once for each worker.

    A fold cannot go back, and two workers' positions are not ordered against each other. So a result moves
    an engine on only if that engine is behind it in every partition, and otherwise starts another.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._storage = Storage(settings)
        self._archive, self._releases = Archive(self._storage), Releases(self._storage)
        self._archived = Positions()
        self._chains: dict[Engine, Result] = {}  # the last result of each, least recently used first

    def engine_at(self, result: Result) -> Engine:
        """The engine as it stood then. It is valid until the next call."""
        if not is_within(result.positions, self._archived):
            self._archived = self._archive.positions()
            require_archived(result.positions, self._archived)
        behind = [engine for engine, last in self._chains.items() if _leads_to(last, result)]
        if behind:
            engine = max(behind, key=lambda engine: extent(self._chains[engine].positions))
            start = self._chains.pop(engine).positions
        else:
            for stale in list(self._chains)[: 1 - _MAX_ENGINES]:
                del self._chains[stale]
            engine, start = self._first_state(result)
        self._fold_log(engine, start, result.positions)
        self._chains[engine] = result
        return engine

    def answer_again(self, result: Result) -> Answer:
        engine = self.engine_at(result)
        request = checked_request(result, engine.settings)
        return engine.answer([request], result.timestamp, result.positions, result.releases)[0]

    def _first_state(self, result: Result) -> tuple[Engine, Positions]:
        numbers, positions = result.releases, result.positions
        settings = self._releases.settings_at(numbers.settings, self._settings)
        features = {name: Graph.from_json(g) for name, g in self._releases.features(numbers.features).items()}
        release = self._releases.get("model", numbers.model) if numbers.model else None
        model = released_model(settings, self._storage, release)
        # Keys are never part of a release, so decisions are signed with today's.
        build = partial(Engine, settings, features, model, Signer.from_settings(self._settings))

        log = self._archive.identity()
        for snapshot in read_snapshots(self._storage):
            header = snapshot.header
            earlier = header.timestamp <= result.timestamp and is_within(header.positions, positions)
            if (
                earlier
                and log
                and header.log_uuid == log.uuid
                and header.positions.imports == positions.imports
            ):
                with suppress(
                    AdloomError, KeyError, ValueError
                ):  # a cache, so one that does not fit is no loss
                    engine = build(snapshot=snapshot.arrays)
                    if engine.features.missing(engine.with_those_in_use(())) is None:
                        return engine, header.positions

        engine = build()
        engine.features.evict(result.timestamp)
        for events in Segments(self._storage).events(settings.attributes, positions.imports):
            engine.fold_events(events)
        return engine, Positions()

    def _fold_log(self, engine: Engine, start: Positions, end: Positions) -> None:
        attributes = engine.settings.attributes
        if start.catalog < end.catalog:
            for kind, table in self._archive.catalog(start.catalog, end.catalog):
                engine.fold_catalog(
                    kind, conform(table, ad_schema(attributes) if kind == "ads" else CAMPAIGN_SCHEMA)
                )
        for partition, stop in enumerate(end.events):
            first = start.events[partition] if start.events else 0
            if first < stop:
                for events in self._archive.read("events", partition, first, stop):
                    engine.fold_events(conform(events, event_schema(attributes)))


def _leads_to(last: Result, result: Result) -> bool:
    return (
        last.releases == result.releases
        and last.timestamp <= result.timestamp
        and last.positions.imports == result.positions.imports
        and is_within(last.positions, result.positions)
    )
