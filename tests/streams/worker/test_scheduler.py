"""The scheduler on a clock of the test's own, where a request takes 10 ms."""

from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY

from adloom.operators.answers import Answer, Stamp
from adloom.schemas.attributes import Attributes
from adloom.schemas.messages import Counts, Positions
from adloom.schemas.requests import check_request
from adloom.schemas.settings.worker import WorkerSettings
from adloom.streams.worker import scheduler
from adloom.streams.worker.job import Job, Receipt
from adloom.streams.worker.replica import Replica


class Desk(Replica):
    """The scheduler's replica, publisher and clock."""

    erased = None

    def __init__(self):
        self.state = SimpleNamespace(model=SimpleNamespace(version="v"))
        self.positions, self.releases = Positions(0, (0,)), None
        self.now, self.cost, self.batches, self.results = 1_000, 10, [], []
        self.scheduler = scheduler.Scheduler(WorkerSettings(deadline="2s"), self, self)

    def send(self, count=1, **fields):
        for _ in range(count):
            self.scheduler.admit(Job(check_request(fields, "r", Attributes(), 10), self.now, Receipt()))

    def finish(self):
        while self.scheduler:
            self.scheduler.answer_batch()
        return [(result.status, result.latency_ms) for result in self.results]

    def answer(self, requests):
        self.now += self.cost * len(requests)
        self.batches.append(len(requests))
        return [Answer(Stamp(self.now).result(request, "v", Counts(), [])) for request in requests]

    def publish(self, job, answer):
        answer.result.latency_ms = self.now - job.arrived_at
        self.results.append(answer.result)

    def hand_back(self, job, _):
        job.receipt.delivered = True


@pytest.fixture
def desk(monkeypatch):
    desk = Desk()
    monkeypatch.setattr(scheduler, "now_ms", lambda: desk.now)
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(perf_counter=lambda: desk.now / 1000))
    for _ in range(3):
        desk.send()
        desk.finish()
    desk.results.clear()
    desk.batches.clear()
    return desk


def refusals():
    reasons = "overload", "deadline"
    return sum(REGISTRY.get_sample_value("adloom_refusals_total", {"reason": each}) for each in reasons)


def test_a_lone_request_waits_for_no_other_and_waiting_ones_share_batches(desk):
    desk.send()
    assert desk.finish() == [("ok", 10)]
    desk.send(20)
    desk.finish()
    assert desk.batches == [1, 16, 4]


def test_at_five_times_capacity_the_excess_is_refused_at_once_and_the_rest_are_on_time(desk):
    began, counted, sent = desk.now, refusals(), 0
    while desk.now < began + 10_000:
        due = (desk.now - began) // 2 + 1
        desk.send(due - sent, timeout_ms=200)
        sent = due
        desk.scheduler.answer_batch()
    results = desk.finish()
    answered = [wait for status, wait in results if status == "ok"]
    assert (len(results), refusals() - counted) == (sent, sent - len(answered))
    assert len(answered) >= 990 and max(answered) <= 200
    assert {result for result in results if result[0] != "ok"} == {("expired", 0)}


def test_a_batch_is_no_longer_than_its_most_hurried_request_allows(desk):
    desk.send(timeout_ms=35)
    desk.send(10)
    assert desk.finish()[0] == ("ok", 30)


def test_a_timeout_shortens_the_deadline_and_cannot_lengthen_it(desk):
    desk.send(timeout_ms=100.5)
    desk.send(timeout_ms=1e9)
    desk.now += 2_001
    desk.finish()
    assert [result.error for result in desk.results] == [
        "the request waited longer than its timeout_ms (100.5).",
        "the request waited longer than worker.deadline (2s).",
    ]


def test_after_a_stall_requests_are_taken_again(desk):
    desk.cost = 60_000
    for _ in range(20):
        desk.send()
        desk.finish()
    desk.cost = 10
    for _ in range(8):
        desk.send(timeout_ms=200)
        assert desk.finish()[-1] == ("ok", 10)
    desk.send(5, timeout_ms=200)
    assert desk.finish()[-5:] == [("ok", 50)] * 5


def test_a_request_waits_for_its_place_in_the_log_until_its_deadline(desk):
    for offset in (0, 1):
        desk.send(after={"partition": 0, "offset": offset})
    assert (desk.finish(), desk.scheduler.aside) == ([], 2)
    desk.positions = Positions(0, (1,))
    desk.scheduler.release_held()
    assert desk.finish() == [("ok", 10)]
    desk.now += 2_000
    desk.scheduler.release_held()
    assert (desk.finish()[1:], desk.scheduler.aside) == ([("expired", 2_010)], 0)


def test_a_request_is_refused_on_arrival_for_those_that_the_owner_has_not_seen_yet(desk):
    job = Job(check_request({"timeout_ms": 200}, "r", Attributes(), 10), desk.now, Receipt())
    counted = refusals()
    assert desk.scheduler.refusal(job, unseen=10) is None
    assert desk.scheduler.refusal(job, unseen=20).result.status == "expired"
    assert (refusals() - counted, desk.results) == (1, [])


def test_a_request_that_its_passer_has_given_up_is_neither_answered_nor_published(desk):
    job = Job(check_request({}, "r", Attributes(), 10), desk.now, Receipt(), wanted_until=desk.now + 5)
    desk.scheduler.admit(job)
    desk.now += 5
    assert desk.finish() == [] and job.receipt.delivered
