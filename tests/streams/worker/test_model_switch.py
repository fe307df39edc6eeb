import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from adloom.offline import connect
from adloom.offline.experiments import promote_experiment, release_shadow, release_share
from adloom.offline.features.lifecycle import release_features
from adloom.offline.simulator import Simulator, make_project, messages
from adloom.offline.training import release_model, rollback_model, train
from adloom.storage.clock import now_ms
from adloom.streams import Client
from adloom.streams.local.pipeline import Pipeline
from tests.streams.worker.project import eventually, metric, rank

QUICK = {"training.retriever": {"epochs": 1}, "training.ranker": {"epochs": 1, "hidden": 32}}


def test_a_shadow_a_share_a_promotion_a_release_and_a_rollback_drop_no_request(kafka_settings, tmp_path):
    sim = Simulator(users=30, ads=120, end=now_ms() - 3_600_000, days=3)
    settings = make_project(tmp_path / "project", sim, 2000, QUICK)
    settings = settings.model_copy(update={"kafka": kafka_settings.kafka})
    release_features(settings)
    pipeline, results, done = Pipeline(settings), [], threading.Event()

    def ask():
        while not done.is_set():
            results.append(rank(pipeline, **sim.request(3)))
            if len(results) % 10 == 0:
                done.wait(0.02)  # a shadow runs only in a pause

    def newest_version():
        return results[-1]["model_version"] if results else None

    with pipeline, Client(settings) as client, ThreadPoolExecutor(1) as pool:
        sent = client.send_ads(messages(sim.ads()))
        train(settings)
        eventually(lambda: pipeline.state()["ads"], sent)
        asking = pool.submit(ask)
        try:
            eventually(newest_version, "baseline")
            release_shadow(settings)
            eventually(lambda: metric(pipeline, "adloom_shadow_requests_total", outcome="scored") > 0)
            release_share(settings, "v1", 1, force=True)
            eventually(newest_version, "v1")
            eventually(lambda: 0 < metric(pipeline, "adloom_model_age_seconds", arm="treatment") < 600)
            promote_experiment(settings)
            eventually(lambda: results[-1].get("arm"), None)
            rollback_model(settings)
            eventually(newest_version, "baseline")
            release_model(settings, force=True)
            eventually(newest_version, "v1")
            rollback_model(settings)
            eventually(newest_version, "baseline")
        finally:
            done.set()
        asking.result()

    assert all(result["status"] == "ok" and result["ads"] for result in results)
    assert [served for served, _ in groupby((r["model_version"], r.get("arm")) for r in results)] == [
        ("baseline", None),
        ("v1", "treatment"),
        *[("v1", None), ("baseline", None)] * 2,
    ]
    with connect(settings) as sql:
        assert sql.sql("SELECT DISTINCT model_version FROM shadow_scores").fetchall() == [("v1",)]
