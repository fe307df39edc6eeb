"""The shadow's queue and live calibration, with no broker."""

import asyncio

import pyarrow as pa
import pytest
from prometheus_client import REGISTRY

from adloom.operators.baseline import Baseline
from adloom.operators.shadow import Shadow
from adloom.schemas.messages import Positions, ReleaseNumbers
from adloom.schemas.shards import Shard
from adloom.storage.data_dir import Storage
from adloom.storage.shadow_scores import ScoreWriter, read_scores
from adloom.streams.worker.job import Job, Receipt
from adloom.streams.worker.log import Merged
from adloom.streams.worker.metrics import LiveCalibration
from adloom.streams.worker.owner import Owner
from adloom.streams.worker.replica import Replica
from adloom.streams.worker.shadowing import ShadowQueue
from tests.markets import Market
from tests.streams.worker.owning import NoRequests


@pytest.fixture
def market():
    market = Market()
    market.send("ads", {"ad_id": "a"})
    return market


def counted(name, label, values):
    return [REGISTRY.get_sample_value(f"adloom_{name}_total", {label: value}) for value in values]


def test_a_request_is_dropped_when_too_many_wait_or_the_log_has_moved_on(market, tmp_path):
    replica = Replica(market.state, Positions(0, (0,)), ReleaseNumbers(), Shadow(Baseline()), 1)
    queue = ShadowQueue(replica, ScoreWriter(storage := Storage(tmp_path)))
    before = counted("shadow_requests", "outcome", ["scored", "dropped"])

    def ask(*requests):
        jobs = [Job(market.request(**fields), 0, Receipt()) for fields in requests]
        queue.add(jobs, replica.answer([job.request for job in jobs]))

    ask(*[{}] * 300)
    assert len(queue) == 256
    replica.fold(Merged("ads", market.log[0][1], {}), live=False)
    ask({"request_id": "fresh"}, {"test": True}, {"candidates": []})
    queue.score_next()
    asyncio.run(queue.flush())
    (path,) = storage.list("shadows")
    (row,) = read_scores(storage, path).to_pylist()
    assert (row["request_id"], row["p_click"], row["p_conversion"]) == ("fresh", pytest.approx(0.05), None)
    assert counted("shadow_requests", "outcome", ["scored", "dropped"]) == [before[0] + 1, before[1] + 300]


def test_spare_work_yields_to_requests_and_comes_before_tasks():
    done, spare = [], ["first", "second", "third"]

    class Requests(NoRequests):
        def answer_batch(self):
            done.append(self.pop().request)

    def task():
        done.append("task")
        yield None

    async def run():
        def step():
            done.append(spare.pop(0))
            if done[-1] == "first":
                owner.submit(Job("later", 0, Receipt()))
            if done[-1] == "second":
                owner.start(task())

        queue = asyncio.Queue()
        owner = Owner(queue, Requests(), lambda: step if spare else None)
        await owner.work(Job("request", 0, Receipt()))

    asyncio.run(run())
    assert done == ["request", "first", "later", "second", "third", "task"]


def test_calibration_counts_each_shown_decision_once_in_its_arm(market):
    calibration, arms = LiveCalibration(), ["control", "treatment"]
    results = market.rank_all([{"request_id": str(n)} for n in range(4)])
    results[0].arm = "treatment"
    for result in results:
        calibration.remember(result)
    early, clicked, shown, unshown = (result.ads[0].decision_id for result in results)
    before = counted("predicted_clicks", "arm", arms) + counted("observed_clicks", "arm", arms)
    for type_, ids in [
        ("click", [early, unshown]),
        *[("impression", [early, clicked, shown, "other"]), ("click", [early, clicked])] * 2,
    ]:
        calibration.observe(pa.table({"type": [type_] * len(ids), "decision_id": ids}))
    after = counted("predicted_clicks", "arm", arms) + counted("observed_clicks", "arm", arms)
    assert [new - old for old, new in zip(before, after, strict=True)] == pytest.approx([0.1, 0.05, 1, 1])


def test_a_shards_calibration_counts_its_users_and_those_with_no_id(market):
    calibration, shard = LiveCalibration(), Shard.holding("u", 4)
    results = market.rank_all([{"request_id": str(n)} for n in range(3)])
    results[2].degraded = True
    for result in results:
        calibration.remember(result)
    (before,) = counted("predicted_clicks", "arm", ["control"])
    shown = {"type": ["impression"] * 3, "decision_id": [result.ads[0].decision_id for result in results]}
    calibration.observe(pa.table(shown | {"decision_user_id": ["u", None, None]}), shard)
    assert counted("predicted_clicks", "arm", ["control"]) == pytest.approx([before + 0.1])
