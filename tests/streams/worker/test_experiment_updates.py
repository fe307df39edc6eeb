"""A worker's taking in of experiments that are slow to prepare, or cannot be. No broker is needed."""

import threading

from adloom.offline.experiments import release_share, start_experiment, stop_experiment
from adloom.operators.index import AdIndex
from adloom.operators.tasks import elsewhere
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import Trial, publish_trial
from adloom.storage.releases import Releases
from tests.streams.worker.project import eventually
from tests.streams.worker.test_backfill import worker  # noqa: F401

FLOOR = {"auction.floor_micros": 5}


def running(own):
    own.step()
    return own.replica.releases.experiments, [each.name for each in own.replica.state.arms.treatments]


def test_a_stop_does_not_wait_for_the_index_of_what_it_stops(worker, monkeypatch):  # noqa: F811
    begun, let_go = threading.Event(), threading.Event()

    def fill(*_):
        begun.set()
        yield from elsewhere(let_go.wait, 60)

    monkeypatch.setattr(AdIndex, "fill", fill)
    release_share(worker.settings, "baseline", 0.5, force=True)
    assert running(worker) == (0, []) and begun.wait(60)
    stop_experiment(worker.settings)
    start_experiment(worker.settings, "floor", 0.5, FLOOR)
    eventually(lambda: running(worker), (3, ["floor"]), timeout_s=20)
    let_go.set()
    eventually(lambda: worker.replica.state._filling, [])
    assert running(worker) == (3, ["floor"]) and len(worker.replica.state.indexes) == 1


def test_a_model_that_cannot_be_loaded_leaves_the_other_experiments_running(worker, caplog):  # noqa: F811
    start_experiment(worker.settings, "floor", 0.5, FLOOR)
    eventually(lambda: running(worker), (1, ["floor"]))
    lost = Trial("v1", 0.5, {"version": "v1", "checksum": "0" * 64})
    publish_trial(Releases(Storage(worker.settings)), "start", lost)
    assert running(worker) == (1, ["floor"]) and "no model 'v1'" in caplog.text
    stop_experiment(worker.settings, "v1")
    eventually(lambda: running(worker), (3, ["floor"]), timeout_s=20)
