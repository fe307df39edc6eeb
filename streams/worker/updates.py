"""Taking in new releases and imports while serving.

A release of features whose state is warm takes effect at once, even while an earlier one is being backfilled.
Anything else first grows its state in one background thread, and switches once that has joined the live log.
"""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

from msgspec.structs import asdict, replace

from adloom.models.interface import Model
from adloom.operators.engine import Engine, pinned_graphs
from adloom.operators.features.engine import prepare
from adloom.operators.features.graph import Graph
from adloom.operators.tasks import T, Task, run_now
from adloom.schemas.errors import AdloomError
from adloom.schemas.messages import Positions
from adloom.storage.clock import now_ms
from adloom.streams.worker import metrics
from adloom.streams.worker.backfill import Backfill, into_features
from adloom.streams.worker.log import Stopped
from adloom.streams.worker.release_loader import ReleaseLoader
from adloom.streams.worker.state import CLOCK_SKEW_MS, ServingState, fold_into

POLL_S = 0.25  # between steps
_RETRY_S = 30

log = logging.getLogger(__name__)


class _LoadedModel(NamedTuple):
    number: int
    model: Model
    graphs: list[Graph]


class Updater:
    def __init__(self, state: ServingState, backfill: Backfill, loader: ReleaseLoader) -> None:
        self._state = state
        self._backfill = backfill
        self._loader = loader
        self._next_model: _LoadedModel | None = None
        self._formerly_pinned: list[tuple[Graph, int]] = []
        self._background = ThreadPoolExecutor(1, "backfill")
        self._job: Future[None] | None = None
        self._embedding = ThreadPoolExecutor(1, "model")
        self._model_job: Future[None] | None = None
        self._failed: dict[str, tuple[object, float]] = {}

    def step(self) -> None:
        """Do whatever can be done now. A release that fails leaves the one before it serving."""
        with self._attempt("features"):
            self._switch_features()
        if self._model_job is None or self._model_job.done():
            with self._attempt("model"):
                self._switch_model()
        if self._job is None or self._job.done():
            with self._attempt("backfill"):
                self._start_job()
        for kind, number in asdict(self._state.releases).items():
            metrics.release.labels(kind).set(number)

    def close(self) -> None:
        self._background.shutdown()
        self._embedding.shutdown()

    def _switch_features(self) -> None:
        state, features = self._state, self._loader.features()
        engine = state.engine
        if features.number == state.releases.features and not engine.awaited:
            return
        with state.lock:
            held = engine.features.graphs
            if not all(graph.id in held or engine.features.is_warm(graph) for graph in features.changed):
                return
            new = [g for g in features.live.values() if g.id not in held and engine.features.is_warm(g)]
        ids = held.keys() | {graph.id for graph in new}
        awaited = frozenset(name for name, graph in features.live.items() if graph.id not in ids)
        if features.number == state.releases.features and awaited == engine.awaited:
            return
        # Where an earlier release still awaits its backfill, the version before it goes on as `NAME@ID`.
        live = {name: graph for name, graph in features.live.items() if name not in awaited}
        live |= {f"{g.name}@{g.id[:8]}": g for g in engine.graphs.values() if g.name in awaited}
        plan = prepare([*held.values(), *new], [graph.id for graph in live.values()]) if new else None
        with state.lock:
            if state.engine is not engine or engine.features.graphs is not held:
                return  # the background thread got in first, so the next step starts from what it left
            if plan:
                engine.use_plan(plan)
            engine.graphs, engine.awaited = live, awaited
            state.releases = replace(state.releases, features=features.number)
        log.info("Feature release %d is live: %d features.", features.number, len(live))

    def _switch_model(self) -> None:
        state, number = self._state, len(self._loader.releases.history("model"))
        if number == state.releases.model or self._failed_lately("model", number):
            return
        if self._next_model is None or self._next_model.number != number:
            self._next_model = None
            with self._attempt("model", number):
                model = self._loader.model(number)
                self._next_model = _LoadedModel(number, model, pinned_graphs(model))
        engine, loaded = state.engine, self._next_model
        if loaded is None or not engine.holds(loaded.graphs):
            return
        # Embedding a large catalogue takes long, and no feature's rollback should wait for it.
        use = partial(self._use, engine, loaded)
        self._model_job = self._embedding.submit(self._run, "model", number, use)

    def _use(self, engine: Engine, loaded: _LoadedModel) -> None:
        state, model = self._state, loaded.model
        prepared = _run_beside(engine.index.prepare(model), state.lock)
        with state.lock:
            if state.engine is not engine or not engine.holds(loaded.graphs):
                return
            until = now_ms() + self._loader.keep_warm_ms
            self._formerly_pinned += [(graph, until) for graph in engine.pinned]
            engine.use_model(model, prepared)
            state.releases = replace(state.releases, model=loaded.number)
        self._next_model = None
        log.info("Model %s is live.", model.version)

    def _start_job(self) -> None:
        state, now = self._state, now_ms()
        imports = self._backfill.history.segments.live()
        if imports != state.positions.imports and self._submit(
            "imports", imports, partial(self._rebuild, imports)
        ):
            return
        features = self._loader.features()
        next_model = self._next_model
        with state.lock:
            self._formerly_pinned = [(graph, until) for graph, until in self._formerly_pinned if now < until]
            warm = [*features.warm(now), *(graph for graph, _ in self._formerly_pinned)]
        wanted = [*features.live.values(), *(next_model.graphs if next_model else ())]
        # Staying warm is no reason to backfill.
        graphs = state.engine.with_those_in_use([*wanted, *(g for g in warm if state.engine.holds([g]))])
        ids = {graph.id for graph in graphs}
        if ids != state.engine.features.graphs.keys():
            self._submit("backfill", ids, partial(self._hold, graphs))

    def _submit(self, kind: str, target: object, job: Callable[[], None]) -> bool:
        if self._failed_lately(kind, target):
            return False
        self._job = self._background.submit(self._run, kind, target, job)
        return True

    def _run(self, kind: str, target: object, job: Callable[[], None]) -> None:
        with self._attempt(kind, target):
            job()

    def _hold(self, graphs: list[Graph]) -> None:
        """Make the plan hold these graphs: backfill their new nodes, and free the nodes that none needs."""
        state, engine, backfill = self._state, self._state.engine, self._backfill
        plan = prepare(graphs, [graph.id for graph in self._loader.features().live.values()])
        with state.lock:
            new = engine.features.missing(plan)
            if new is None:
                engine.use_plan(plan)
                return
        log.info("Backfilling new feature nodes.")
        metrics.backfills.inc()
        new.evict(now_ms() - CLOCK_SKEW_MS)
        since, fold = new.oldest_wanted(), into_features(new)
        backfill.fold_imports(state.positions.imports, fold, since)
        with backfill.catch_up(state, backfill.history.start_for_features(state.positions, since), fold):
            engine.use_plan(plan, new)

    def _rebuild(self, imports: tuple[int, ...]) -> None:
        """Fold everything again. An import may replace an earlier one, and a fold cannot be taken back."""
        state = self._state
        log.info("The imports have changed; rebuilding state in the background.")
        metrics.backfills.inc()
        with state.lock:
            old = state.engine
            graphs, model, held = old.graphs, old.model, list(old.features.graphs.values())
        engine = Engine(old.settings, graphs, model, old.signer, held)
        engine.features.evict(now_ms() - CLOCK_SKEW_MS)
        fold = partial(fold_into, engine)
        self._backfill.fold_imports(imports, fold)
        reached = Positions(0, (0,) * len(state.positions.events))
        while True:
            with self._backfill.catch_up(state, reached, fold):
                # Warm releases and rollbacks went on meanwhile, and the new engine must not undo them.
                engine.graphs, engine.awaited = old.graphs, old.awaited
                if not engine.holds(old.features.graphs.values()):
                    engine.use_plan(prepare(old.features.graphs.values()))
                if old.model is model:
                    state.engine, state.positions = engine, replace(state.positions, imports=imports)
                    break
                reached, model = state.positions, old.model
            engine.use_model(model, run_now(engine.index.prepare(model)))
        log.info("The new imports are live.")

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


def _run_beside(task: Task[T], lock: AbstractContextManager[object]) -> T:
    """Run a task in this thread, holding the lock only for the owner's steps."""
    outcome = None
    try:
        while True:
            with lock:
                work = task.send(outcome)
            outcome = work() if work else None
    except StopIteration as end:
        result: T = end.value
        return result
