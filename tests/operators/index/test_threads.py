import os
import sys
import threading

import pytest

from adloom.operators.index.threads import Threads


def in_both_threads(threads, function):
    barrier, results = threading.Barrier(2, timeout=60), {}

    def work(counter):
        barrier.wait()
        results[threading.current_thread() is caller] = function()

    caller = threading.current_thread()
    threads.run(100, work)
    return results[True], results[False]


def test_a_helpers_error_reaches_the_caller():
    caller = threading.current_thread()
    with pytest.raises(ZeroDivisionError):
        in_both_threads(Threads(2), lambda: 1 / (threading.current_thread() is caller))


def test_little_work_wakes_no_helper():
    workers = []
    Threads(4).run(3, lambda counter: workers.append(threading.current_thread()))
    assert workers == [threading.current_thread()]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity masks")
def test_helpers_leave_one_core_to_the_caller_whose_own_cores_stay():
    threads, cores = Threads(2), os.sched_getaffinity(0)
    in_both_threads(threads, lambda: None)
    callers, helpers = in_both_threads(threads, lambda: os.sched_getaffinity(0))
    assert callers == cores
    assert helpers <= cores and len(helpers) == max(len(cores) - 1, 1)
