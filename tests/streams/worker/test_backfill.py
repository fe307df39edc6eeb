"""What a backfill reads, and what goes on while it does. No broker is needed for an empty log."""

import threading

import pytest

from adloom.offline.features import verify
from adloom.offline.features.lifecycle import release_features, retire_features, roll_back_features
from adloom.operators.state import State
from adloom.schemas.messages import Positions, ReleaseNumbers
from adloom.storage.data_dir import Storage
from adloom.storage.releases import Releases
from adloom.streams.worker.backfill import Backfill
from adloom.streams.worker.release_loader import ReleaseLoader
from adloom.streams.worker.replica import Replica
from adloom.streams.worker.updates import Updater
from tests.archives import T, click, import_rows, new_project, write_features
from tests.streams.worker.owning import OwnerThread
from tests.streams.worker.project import eventually


class SlowBackfill(Backfill):
    """A backfill ends only once it is let go."""

    def __init__(self, settings):
        super().__init__(settings, Storage(settings), threading.Event())
        self.begun, self.let_go = threading.Event(), threading.Event()

    def fold_imports(self, *_):
        self.begun.set()
        assert self.let_go.wait(60)

    def fold_log(self, *_):
        pass


class Worker:
    def __init__(self, folder, toml=""):
        self.settings = settings = new_project(folder, toml)
        self.release(extreme="clicks.by(user.id).max(event.value)")
        self.release(extreme="clicks.by(user.id).min(event.value)")
        loader = ReleaseLoader(settings, Storage(settings), "cpu")
        state = State(settings, loader.features().live, warm=loader.features().warm(0))
        self.replica = Replica(state, Positions(), ReleaseNumbers(features=2))
        self.backfill = SlowBackfill(settings)
        self.thread = OwnerThread()
        self.updater = Updater(self.replica, self.backfill, loader, self.thread.owner.start)

    def release(self, **bodies):
        write_features(self.settings.root, **bodies)
        assert release_features(self.settings).ok

    def step(self):
        self.thread.start(self.updater.step()).result(60)
        return self.served()

    def served(self):
        """The release in force, and the aggregate or column that each name serves."""
        graphs = self.replica.state.graphs
        return self.replica.releases.features, {name: g.nodes[-1].params[0] for name, g in graphs.items()}

    def close(self):
        self.backfill.let_go.set()
        self.thread.close()


@pytest.fixture
def worker(tmp_path, request):
    worker = Worker(tmp_path, getattr(request, "param", ""))
    yield worker
    worker.close()


def test_a_rollback_and_a_warm_release_do_not_wait_for_another_features_backfill(worker):
    worker.release(slow="clicks.by(ad.id).sum(event.value)")
    assert worker.step() == (2, {"extreme": "min"})
    assert worker.backfill.begun.wait(60)

    roll_back_features(worker.settings, ["extreme"])
    assert worker.step() == (4, {"extreme": "max"})
    worker.release(country="context.country")
    assert worker.step() == (5, {"extreme": "max", "country": "context__country"})

    worker.backfill.let_go.set()
    eventually(worker.step, (5, {"extreme": "max", "country": "context__country", "slow": "sum"}))
    assert not worker.replica.state.features.stopped()


def test_the_old_version_is_served_under_its_id_while_an_edit_is_backfilled(worker):
    old = worker.replica.state.graphs["extreme"].id[:8]
    worker.release(extreme="clicks.by(user.id).sum(event.value)")
    worker.release(country="context.country")
    assert worker.step() == (4, {f"extreme@{old}": "min", "country": "context__country"})
    releases, names = Releases(Storage(worker.settings)), {f"extreme@{old}"}
    assert [g.id[:8] for g in verify._named_graphs(releases, worker.replica.releases, names).values()] == [
        old
    ]

    worker.backfill.let_go.set()
    eventually(worker.step, (4, {"extreme": "sum", "country": "context__country"}))


def test_a_rebuild_for_an_import_does_not_undo_the_releases_made_meanwhile(worker):
    import_rows(worker.settings, "events", [click(T)])
    worker.step()
    assert worker.backfill.begun.wait(60)
    roll_back_features(worker.settings, ["extreme"])
    worker.release(country="context.country")
    served = worker.step()
    assert served == (4, {"extreme": "max", "country": "context__country"})

    worker.backfill.let_go.set()
    eventually(lambda: worker.replica.positions.imports, (1,))
    state = worker.replica.state
    assert worker.served() == served and state.holds(state.graphs.values())


@pytest.mark.parametrize("worker", ['[feature_store]\nkeep_warm = "1ms"\n'], indirect=True)
def test_state_is_freed_once_it_is_no_longer_warm(worker):
    def stateful_nodes():
        worker.step()
        return len(worker.replica.state.features.bytes_in_use())

    baseline = len(State(worker.settings).features.bytes_in_use())
    eventually(stateful_nodes, baseline + 1)
    retire_features(worker.settings, ["extreme"])
    eventually(stateful_nodes, baseline)
