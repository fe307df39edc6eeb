"""The serving state that a past result saw, made again from the archive and the releases."""

from contextlib import suppress
from functools import partial

import msgspec

from adloom.operators.features.graph import Graph
from adloom.operators.index import resolve_device
from adloom.operators.state import State
from adloom.schemas.decisions import Signer
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions, Result
from adloom.schemas.requests import CheckedRequest, degraded, parse_request
from adloom.schemas.settings import Settings
from adloom.schemas.shards import Shard
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import load_arms
from adloom.storage.history import History
from adloom.storage.models import load_model
from adloom.storage.positions import FoldCache, is_within
from adloom.storage.releases import Releases
from adloom.storage.snapshots import read_snapshots

_MAX_STATES = 4


def checked_request(result: Result, settings: Settings) -> CheckedRequest:
    """The request that a result answers, as a worker with these settings read it."""
    data = msgspec.json.encode(result.request)
    request = parse_request(data, result.request_id, settings.attributes, settings.retrieval.k)
    return degraded(request) if result.degraded else request


def shard_for(result: Result, settings: Settings) -> Shard:
    """One of today's shards whose state can give the result again."""
    return Shard.holding(result.user_id or "", settings.worker.shards)


class Rebuilder:
    """A maker of states for results in any order. In time order, history is folded once a worker."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._storage = Storage(settings)
        self._history, self._releases = History(self._storage, settings.attributes), Releases(self._storage)
        self._states: FoldCache[tuple[State, Result]] = FoldCache(_MAX_STATES)  # with their last results

    def state_at(self, result: Result) -> State:
        """The state as it stood then. It is valid until the next call."""
        self._history.require(result.positions)
        if held := self._states.take(result.positions, lambda fold: _leads_to(*fold, result)):
            (state, _), start = held
        else:
            state, start = self._first_state(result)
        for batch in History(self._storage, state.settings.attributes).between(start, result.positions):
            state.fold(batch.kind, batch.table)
        state.settle()
        self._states.put((state, result), result.positions)
        return state

    def _first_state(self, result: Result) -> tuple[State, Positions]:
        numbers, positions = result.releases, result.positions
        settings = self._releases.settings_at(numbers.settings, self._settings)
        features = {name: Graph.from_json(g) for name, g in self._releases.features(numbers.features).items()}
        release = self._releases.get("model", numbers.model) if numbers.model else None
        device = resolve_device(settings.device)
        model = load_model(self._storage, release, device)
        arms = load_arms(self._storage, self._releases, numbers.experiments, device)
        # Keys are never part of a release, so decisions are signed with today's.
        build = partial(State, settings, features, model, Signer.from_settings(self._settings), arms=arms)

        log = self._history.archive.identity()
        for snapshot in read_snapshots(self._storage, partial(_serves, result)):
            header = snapshot.header
            earlier = header.timestamp <= result.timestamp and is_within(header.positions, positions)
            if (
                earlier
                and log
                and header.log_uuid == log.uuid
                and header.positions.imports == positions.imports
            ):
                # A snapshot is a cache, so one that does not fit is no loss.
                with suppress(AdloomError, KeyError, ValueError):
                    state = build(snapshot=snapshot.arrays, shard=snapshot.shard)
                    if state.features.missing(state.with_those_in_use(())) is None:
                        return state, header.positions

        state = build(shard=shard_for(result, self._settings))
        state.features.evict(result.timestamp)
        for batch in History(self._storage, settings.attributes).imported(positions.imports):
            state.fold(batch.kind, batch.table)
        return state, Positions()


def _serves(result: Result, shard: Shard) -> bool:
    return result.degraded or shard.holds(result.user_id)


def _leads_to(state: State, last: Result, result: Result) -> bool:
    return (
        last.releases == result.releases
        and last.timestamp <= result.timestamp
        and _serves(result, state.shard)
    )
