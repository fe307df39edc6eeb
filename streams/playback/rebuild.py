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
from adloom.storage.data_dir import Storage
from adloom.storage.history import History
from adloom.storage.positions import FoldCache, is_within
from adloom.storage.releases import Releases
from adloom.storage.snapshots import read_snapshots
from adloom.streams.playback.replay_setup import released_model

_MAX_ENGINES = 4


def rebuild(settings: Settings, result: Result) -> Engine:
    """The engine as it stood when it gave `result`."""
    return Rebuilder(settings).engine_at(result)


def checked_request(result: Result, settings: Settings) -> CheckedRequest:
    """The request that a result answers, as a worker with these settings read it."""
    data = msgspec.json.encode(result.request)
    return parse_request(data, result.request_id, settings.attributes, settings.retrieval.k)


class Rebuilder:
    """A maker of engines for results in any order. In time order, history is folded once a worker."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._storage = Storage(settings)
        self._history, self._releases = History(self._storage, settings.attributes), Releases(self._storage)
        self._engines: FoldCache[tuple[Engine, Result]] = FoldCache(_MAX_ENGINES)  # with their last results

    def engine_at(self, result: Result) -> Engine:
        """The engine as it stood then. It is valid until the next call."""
        self._history.require(result.positions)
        if held := self._engines.take(result.positions, lambda fold: _leads_to(fold[1], result)):
            (engine, _), start = held
        else:
            engine, start = self._first_state(result)
        for batch in History(self._storage, engine.settings.attributes).between(start, result.positions):
            engine.fold(batch.kind, batch.table)
        self._engines.put((engine, result), result.positions)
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

        log = self._history.archive.identity()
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
        for batch in History(self._storage, settings.attributes).imported(positions.imports):
            engine.fold(batch.kind, batch.table)
        return engine, Positions()


def _leads_to(last: Result, result: Result) -> bool:
    return last.releases == result.releases and last.timestamp <= result.timestamp
