import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, make_project, messages
from adloom.offline.training import release_model, rollback_model, train
from adloom.storage.clock import now_ms
from adloom.streams import Client
from adloom.streams.local.pipeline import Pipeline
from tests.streams.worker.project import eventually, rank

QUICK = {"training.retriever": {"epochs": 1}, "training.ranker": {"epochs": 1, "hidden": 32}}


def test_a_release_and_a_rollback_drop_no_request(kafka_settings, tmp_path):
    sim = Simulator(users=30, ads=120, end=now_ms() - 3_600_000, days=3)
    settings = make_project(tmp_path / "project", sim, 2000, QUICK)
    settings = settings.model_copy(update={"kafka": kafka_settings.kafka})
    release_features(settings)
    pipeline, results, done = Pipeline(settings), [], threading.Event()

    def ask():
        while not done.is_set():
            results.append(rank(pipeline, **sim.request(3)))

    def newest_version():
        return results[-1]["model_version"] if results else None

    with pipeline, Client(settings) as client, ThreadPoolExecutor(1) as pool:
        sent = client.send_ads(messages(sim.ads()))
        train(settings)
        eventually(lambda: pipeline.state()["ads"], sent)
        asking = pool.submit(ask)
        try:
            eventually(newest_version, "baseline")
            release_model(settings, force=True)
            eventually(newest_version, "v1")
            rollback_model(settings)
            eventually(newest_version, "baseline")
        finally:
            done.set()
        asking.result()

    assert all(result["status"] == "ok" and result["ads"] for result in results)
    assert [version for version, _ in groupby(r["model_version"] for r in results)] == [
        "baseline",
        "v1",
        "baseline",
    ]
