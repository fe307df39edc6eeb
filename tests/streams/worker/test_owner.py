import threading
from concurrent.futures import wait

import pytest

from adloom.operators.tasks import elsewhere, run_now
from adloom.streams.worker.job import Job, Receipt
from tests.streams.worker.owning import OwnerThread
from tests.streams.worker.project import eventually


class Requests(list):
    """Answers two at a time, and notes each batch in the order of all that the owner did."""

    admit = list.append

    def __init__(self):
        self.done = []

    def answer_batch(self):
        self.done.append([job.request for job in self[:2]])
        del self[:2]


@pytest.fixture
def requests():
    return Requests()


@pytest.fixture
def thread(requests):
    thread = OwnerThread(requests)
    yield thread
    thread.close()


def steps(done, *names):
    for name in names:
        done.append(name)
        yield None


def test_tasks_take_turns_with_each_other_and_with_batches(thread, requests):
    def flood():
        thread.owner.submit(*(Job(number, 0, Receipt()) for number in range(7)))
        thread.owner.start(steps(requests.done, "a1", "a2"))
        thread.owner.start(steps(requests.done, "b1", "b2"))

    thread.loop.call_soon_threadsafe(flood)
    eventually(lambda: requests.done, ["a1", [0, 1], "b1", [2, 3], "a2", [4, 5], "b2", [6]])


def test_while_a_task_runs_alone_requests_are_answered_and_other_tasks_wait(thread, requests):
    copying, let_go = threading.Event(), threading.Event()

    def snapshot():
        copying.set()
        yield from elsewhere(let_go.wait, 60)
        yield from steps(requests.done, "copy", "copy")
        return "arrays"

    saving = thread.start(snapshot(), alone=True)
    assert copying.wait(60)
    folding = thread.start(steps(requests.done, "fold"))
    thread.loop.call_soon_threadsafe(thread.owner.submit, Job(1, 0, Receipt()))
    eventually(lambda: requests.done, [[1]])
    assert wait([folding], 0.1).not_done
    let_go.set()
    folding.result(60)
    assert (saving.result(60), requests.done) == ("arrays", [[1], "copy", "copy", "fold"])


def test_only_work_that_is_handed_off_leaves_the_owners_thread(thread):
    def task():
        before = threading.get_ident()
        return before, (yield from elsewhere(threading.get_ident)), threading.get_ident()

    before, away, after = thread.start(task()).result(60)
    assert before == after != away


def test_an_error_elsewhere_reaches_the_task_and_one_in_a_task_stops_no_other(thread):
    def recovers():
        try:
            yield from elsewhere(int, "x")
        except ValueError:
            return (yield from elsewhere(int, "7"))

    with pytest.raises(ValueError, match="invalid literal"):
        thread.start(elsewhere(int, "x"), alone=True).result(60)
    assert thread.start(recovers()).result(60) == run_now(recovers()) == 7
