"""Taking in new releases and imports while serving.

A release of features whose state is warm takes effect at once, even while an earlier one is being backfilled.
Anything else first grows its state in the background, and switches once that has joined the live log.
"""

import logging
import time
from asyncio import Future
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from msgspec.structs import asdict, replace

from adloom.models.interface import Model
from adloom.operators.features.engine import FeatureEngine, prepare
from adloom.operators.features.graph import Graph
from adloom.operators.state import State
from adloom.operators.tasks import Task, elsewhere, run_now
from adloom.operators.variants import Arms, pinned_graphs
from adloom.schemas.erasure.users import ErasedUsers
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions
from adloom.storage.clock import now_ms
from adloom.storage.positions import is_within
from adloom.storage.purging import purging
from adloom.storage.watch import FolderWatch
from adloom.streams.worker import metrics
from adloom.streams.worker.backfill import Backfill, into_features
from adloom.streams.worker.log import Stopped
from adloom.streams.worker.release_loader import FeatureSet, ReleaseLoader
from adloom.streams.worker.replica import Replica, fold_into
from adloom.streams.worker.restore import restore

POLL_S = 0.25  # between steps
_RETRY_S = 30
_RELEASES_S, _IMPORTS_S = 2, 10  # between looks at an object store

log = logging.getLogger(__name__)


class _LoadedModel(NamedTuple):
    number: int
    model: Model
    graphs: list[Graph]


class _LoadedArms(NamedTuple):
    number: int
    arms: Arms
    graphs: list[Graph]
    promoted_by: int  # the release that gave everybody the model on trial until now, or 0


class Updater:
    """Tasks for the owner. `start` runs one beside the others."""

    def __init__(
        self,
        replica: Replica,
        backfill: Backfill,
        loader: ReleaseLoader,
        start: Callable[[Task[None]], Future[None]],
    ) -> None:
        self._replica, self._backfill, self._loader, self._start = replica, backfill, loader, start
        self._releases = FolderWatch(backfill.history.storage, "releases", _RELEASES_S)
        self._imports = FolderWatch(backfill.history.storage, "imports/segments", _IMPORTS_S)
        self._next_model: _LoadedModel | None = None
        self._next_arms: _LoadedArms | None = None
        self._formerly_pinned: list[tuple[Graph, int]] = []
        self._job: Future[None] | None = None
        self._model_job: Future[None] | None = None
        self._arms_job: Future[None] | None = None
        self._failed: dict[str, tuple[object, float]] = {}

    def step(self) -> Task[None]:
        """Do whatever can be done now. A release that fails leaves the one before it serving."""
        features, replica = None, self._replica
        with self._attempt("erasures"):
            erased = yield from elsewhere(self._releases.read, self._backfill.history.erasures.read)
            if erased and erased is not replica.erased:
                replica.suppress(erased)
                # Other users' features may give their ids, which cannot wait for history to be read.
                self._start(self._attempted("erasures", None, replica.state.features.erasing(erased, {})))
        with self._attempt("features"):
            features = yield from elsewhere(self._releases.read, self._loader.features)
            yield from self._switch_features(features)
        with self._attempt("experiments"):
            yield from self._switch_arms()
        with self._attempt("shadows"):
            yield from self._switch_shadow()
        if self._model_job is None or self._model_job.done():
            with self._attempt("model"):
                yield from self._switch_model()
        if (self._job is None or self._job.done()) and replica.erased and not replica.is_clean:
            self._submit("purge", replica.erased, self._purge(replica.erased))
        if self._job is None or self._job.done():
            with self._attempt("backfill"):
                imports = yield from elsewhere(self._imports.read, self._backfill.history.segments.live)
                if self._replica.is_ahead and self._submit("state", None, self._restore()):
                    return
                is_stale = imports != self._replica.positions.imports
                if not (is_stale and self._submit("imports", imports, self._rebuild(imports))) and features:
                    self._plan_for(features)
        for kind, number in asdict(self._replica.releases).items():
            metrics.release.labels(kind).set(number)
        metrics.erasures_pending.set(replica.erased.count - replica.clean_of if replica.erased else 0)
        metrics.measure_ages(self._replica.state, self._loader.trained_at, now_ms())

    def _switch_features(self, features: FeatureSet) -> Task[None]:
        replica, state = self._replica, self._replica.state
        if features.number == replica.releases.features and not state.awaited:
            return
        held = state.features.graphs
        if not all(graph.id in held or state.features.is_warm(graph) for graph in features.changed):
            return
        new = [g for g in features.live.values() if g.id not in held and state.features.is_warm(g)]
        ids = held.keys() | {graph.id for graph in new}
        awaited = frozenset(name for name, graph in features.live.items() if graph.id not in ids)
        if features.number == replica.releases.features and awaited == state.awaited:
            return
        # Where an earlier release still awaits its backfill, the version before it goes on as `NAME@ID`.
        live = {name: graph for name, graph in features.live.items() if name not in awaited}
        live |= {f"{g.name}@{g.id[:8]}": g for g in state.graphs.values() if g.name in awaited}
        if new:
            plan = yield from elsewhere(
                partial(prepare, shard=state.shard), [*held.values(), *new], [g.id for g in live.values()]
            )
            if replica.state is not state or state.features.graphs is not held:
                return  # a backfill got in first, so the next step starts from what it left
            state.use_plan(plan)
        state.use_features(live, awaited)
        replica.releases = replace(replica.releases, features=features.number)
        log.info("Feature release %d is live: %d features.", features.number, len(live))

    def _switch_model(self) -> Task[None]:
        number = yield from elsewhere(self._releases.read, self._loader.model_number)
        if number <= self._replica.releases.model or self._failed_lately("model", number):
            return
        if self._next_model is None or self._next_model.number != number:
            self._next_model = None
            with self._attempt("model", number):
                self._next_model = yield from elsewhere(self._load, number)
        state, loaded = self._replica.state, self._next_model
        if loaded is not None and state.holds(loaded.graphs):
            # Embedding a large catalogue takes long, and no feature's rollback should wait for it.
            self._model_job = self._start(self._attempted("model", number, self._use(state, loaded)))

    def _load(self, number: int) -> _LoadedModel:
        model = self._loader.model(number)
        return _LoadedModel(number, model, pinned_graphs(model))

    def _use(self, state: State, loaded: _LoadedModel) -> Task[None]:
        replica, model, index = self._replica, loaded.model, state.index
        prepared = yield from index.prepare(model)
        if replica.state is not state or state.index is not index or not state.holds(loaded.graphs):
            return
        self._keep_warm(state.pinned)
        state.use_model(model, prepared)
        replica.releases = replace(replica.releases, model=loaded.number)
        self._next_model = None
        log.info("Model %s is live.", model.version)

    def _switch_arms(self) -> Task[None]:
        number = yield from elsewhere(self._releases.read, self._loader.experiments_number)
        job = self._arms_job
        if self._next_arms and self._next_arms.number != number:
            self._next_arms = None
            if job:
                job.cancel()  # no stop should wait for the embedding of what it stops
        if number == self._replica.releases.experiments or self._failed_lately("experiments", number):
            return
        if self._next_arms is None:
            with self._attempt("experiments", number):
                self._next_arms = yield from elsewhere(
                    self._load_arms, number, self._replica.state.arms.model
                )
        state, loaded = self._replica.state, self._next_arms
        if loaded is None or not state.holds(loaded.graphs) or (job and not job.done()):
            return
        self._arms_job = self._start(self._attempted("experiments", number, self._use_arms(state, loaded)))

    def _load_arms(self, number: int, on_trial: Model | None) -> _LoadedArms:
        arms, live = self._loader.arms(number, on_trial), self._loader.releases.latest("model")
        has_ended = on_trial is not None and arms.model is not on_trial
        promoted_by = (
            live.number if on_trial and has_ended and live and live.body["version"] == on_trial.version else 0
        )
        return _LoadedArms(number, arms, pinned_graphs(arms.model) if arms.model else [], promoted_by)

    def _use_arms(self, state: State, loaded: _LoadedArms) -> Task[None]:
        replica = self._replica
        prepared = yield from state.prepare_arms(loaded.arms)
        if replica.state is not state or not state.holds(loaded.graphs):
            return
        if promote := loaded.promoted_by > replica.releases.model:
            replica.releases, self._next_model = replace(replica.releases, model=loaded.promoted_by), None
        self._keep_warm(state.pinned)
        state.use_arms(loaded.arms, prepared, promote)
        replica.releases, self._next_arms = replace(replica.releases, experiments=loaded.number), None
        running = ", ".join(f"{each.name} ({each.share:.1%})" for each in loaded.arms.treatments)
        log.info("Model %s is live. Experiments: %s.", state.model.version, running or "none")

    def _switch_shadow(self) -> Task[None]:
        """It starts to score once its features are held."""
        replica = self._replica
        number = yield from elsewhere(self._releases.read, self._loader.shadow_number)
        if number != replica.shadow_number and not self._failed_lately("shadows", number):
            with self._attempt("shadows", number):
                shadow = yield from elsewhere(self._loader.shadow, number)
                self._keep_warm(replica.shadow.graphs if replica.shadow else [])
                replica.shadow, replica.shadow_number = shadow, number
                log.info("In shadow: %s.", f"model {shadow.ranker.version}" if shadow else "nothing")

    def _keep_warm(self, graphs: list[Graph]) -> None:
        until = now_ms() + self._loader.keep_warm_ms
        self._formerly_pinned += [(graph, until) for graph in graphs]

    def _plan_for(self, features: FeatureSet) -> None:
        state, now = self._replica.state, now_ms()
        self._formerly_pinned = [(graph, until) for graph, until in self._formerly_pinned if now < until]
        warm = [*features.warm(now), *(graph for graph, _ in self._formerly_pinned)]
        coming = self._next_model, self._next_arms, self._replica.shadow
        wanted = [*features.live.values(), *(graph for each in coming if each for graph in each.graphs)]
        # Staying warm is no reason to backfill.
        graphs = state.with_those_in_use([*wanted, *(graph for graph in warm if state.holds([graph]))])
        ids = {graph.id for graph in graphs}
        if ids != state.features.graphs.keys():
            self._submit("backfill", ids, self._hold(graphs, features))

    def _submit(self, kind: str, target: object, job: Task[None]) -> bool:
        if self._failed_lately(kind, target):
            return False
        self._job = self._start(self._attempted(kind, target, job))
        return True

    def _hold(self, graphs: list[Graph], features: FeatureSet) -> Task[None]:
        """Make the plan hold these graphs: backfill their new nodes, and free the nodes that none needs."""
        state = self._replica.state
        plan = yield from elsewhere(
            partial(prepare, shard=state.shard), graphs, [graph.id for graph in features.live.values()]
        )
        if (new := state.features.missing(plan)) is not None:
            log.info("Backfilling new feature nodes.")
            metrics.backfills.inc()
            yield from self._fold_history(new)
        state.use_plan(plan, new)

    def _fold_history(self, new: FeatureEngine) -> Task[None]:
        """In the step in which this ends, `new` has folded what the live features have."""
        replica, backfill = self._replica, self._backfill
        new.evict(replica.safe_horizon)
        since, fold = new.oldest_wanted(), into_features(new)
        yield from elsewhere(backfill.fold_imports, replica.positions.imports, fold, since)
        start = yield from elsewhere(backfill.history.start_for_features, replica.positions, since)
        end = replica.positions
        yield from elsewhere(backfill.fold_log, start, end, fold)
        yield from replica.state.features.adopting(new)
        yield from backfill.catch_up(replica, end, fold)

    def _purge(self, erased: ErasedUsers) -> Task[None]:
        """It comes after any backfill that was under way, which may have folded these users."""
        replica, history = self._replica, self._backfill.history
        yield from replica.state.ledger.erasing(replica.erased or erased)
        yield from purging(replica.state.features, erased, replica.clean_of, history, self._fold_history)
        replica.clean_of = erased.count
        log.info("The state is clean of all %d erased users.", len(erased.words))

    def _rebuild(self, imports: tuple[int, ...]) -> Task[None]:
        """Fold everything again. An import may replace an earlier one, and a fold cannot be taken back."""
        log.info("The imports have changed; rebuilding state in the background.")
        metrics.backfills.inc()
        replica, old = self._replica, self._replica.state
        held = list(old.features.graphs.values())
        state = yield from elsewhere(
            partial(State, shard=old.shard), old.settings, old.graphs, old.model, old.signer, held
        )
        state.features.evict(max(old.features.horizon, replica.safe_horizon))
        yield from elsewhere(self._backfill.fold_imports, imports, partial(fold_into, state))
        yield from self._replace_state(state, Positions(0, (0,) * len(replica.positions.events), imports))
        log.info("The new imports are live.")

    def _restore(self) -> Task[None]:
        """Begin again as a new worker would, since a clock that was fast made the state forget too much."""
        log.warning("This machine's clock was set back, so state is being restored again in the background.")
        identity = yield from elsewhere(self._backfill.history.archive.identity)
        assert identity
        held = list(self._replica.state.features.graphs.values())
        fresh = yield from elsewhere(restore, self._backfill, self._loader, identity, held)
        if fresh.is_ahead:
            raise AdloomError("the base snapshot is from the future; check this machine's clock.")
        while not is_within(fresh.positions, self._replica.positions):  # another worker was further on
            yield from elsewhere(time.sleep, POLL_S)
        yield from self._replace_state(fresh.state, fresh.positions)
        log.info("The restored state is live.")

    def _replace_state(self, state: State, start: Positions) -> Task[None]:
        """Bring a state that stands at `start` level with the one in service, and then serve from it."""
        replica, old, fold = self._replica, self._replica.state, partial(fold_into, state)
        reached, is_settled = start, False
        while True:
            yield from self._backfill.catch_up(replica, reached, fold)
            # Warm releases and rollbacks went on meanwhile, and the new state must not undo them.
            state.use_features(old.graphs, old.awaited)
            if not state.holds(old.features.graphs.values()):
                state.use_plan(prepare(old.features.graphs.values()))
            if is_settled and state.model is old.model and state.arms is old.arms:
                break
            reached, is_settled = replica.positions, True
            yield from elsewhere(_make_ready, state, old.model, old.arms)
        replica.state, replica.positions = state, replace(replica.positions, imports=start.imports)

    def _attempted(self, kind: str, target: object, job: Task[None]) -> Task[None]:
        with self._attempt(kind, target):
            yield from job

    def _failed_lately(self, kind: str, target: object) -> bool:
        failed, when = self._failed.get(kind, (None, 0))
        return kind in self._failed and failed == target and time.monotonic() - when < _RETRY_S

    @contextmanager
    def _attempt(self, kind: str, target: object = None) -> Iterator[None]:
        try:
            yield
        except Stopped:
            pass
        except Exception as error:
            if not self._failed_lately(kind, target):
                self._failed[kind] = target, time.monotonic()
                metrics.release_failures.labels(kind).inc()
                expected = isinstance(error, AdloomError | OSError)
                log.error("Serving goes on without the new %s: %s", kind, error, exc_info=not expected)


def _make_ready(state: State, model: Model, arms: Arms) -> None:
    """The slow part of taking over, for a state that no one serves from yet."""
    if state.model is not model:
        state.use_model(model, run_now(state.index.prepare(model)))
    if state.arms is not arms:
        state.use_arms(arms, run_now(state.prepare_arms(arms)))
    state.settle(now_ms())
