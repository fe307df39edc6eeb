import threading
from concurrent.futures import ThreadPoolExecutor, wait

from adloom.offline.simulator import Simulator, make_project
from adloom.operators.engine import Engine
from adloom.schemas.codecs.log import CATALOG, LogBatch
from adloom.schemas.messages import Positions, ReleaseNumbers
from adloom.schemas.requests import check_request
from adloom.streams.worker.state import ServingState


def test_while_a_snapshot_copies_requests_are_answered_and_folds_wait(tmp_path, monkeypatch):
    sim = Simulator(users=5, ads=20)
    settings = make_project(tmp_path, sim, 10)
    state = ServingState(Engine(settings), Positions(), ReleaseNumbers())
    state.fold(LogBatch("ads", CATALOG, 1, sim.ads(0, 10)), live=False)
    copying, let_go, copy = threading.Event(), threading.Event(), state.engine.catalog.snapshot

    def slow_copy():
        copying.set()
        assert let_go.wait(120)
        return copy()

    monkeypatch.setattr(state.engine.catalog, "snapshot", slow_copy)
    with ThreadPoolExecutor(2) as threads:
        saving = threads.submit(state.snapshot)
        assert copying.wait(60)
        folding = threads.submit(state.fold, LogBatch("ads", CATALOG, 2, sim.ads(10, 20)), False)
        (answer,) = state.answer([check_request({"user_id": "u"}, "r", settings.attributes, 200)])
        assert wait([folding], 0.2).not_done
        let_go.set()
    positions, arrays = saving.result()
    assert (answer.result.status, answer.result.counts.indexed) == ("ok", 10)
    assert (positions.catalog, len(Engine(settings, snapshot=arrays).catalog)) == (1, 10)
    assert (state.positions.catalog, len(state.engine.catalog)) == (2, 20)
