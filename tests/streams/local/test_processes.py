import os
import signal
import subprocess
import sys
import threading

from adloom.streams.local.processes import Child

PARENT = """
import time
from adloom.streams.local.processes import Child
child = Child(["sh", "-c", "sleep 600 & echo started; sleep 600"])
time.sleep(600)
"""


def test_a_child_and_its_children_die_with_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"started\n"
        parent.kill()
        # The pipe ends only once every process that inherited it is gone.
        assert parent.communicate(timeout=30)[0] == b""


def test_a_child_outlives_the_thread_that_started_it():
    started = []
    thread = threading.Thread(target=lambda: started.append(Child(["cat"], stdin=subprocess.PIPE)))
    thread.start()
    thread.join()
    with started[0] as child:
        child.process.communicate(b"")
        assert child.process.returncode == 0


def test_stop_wakes_a_suspended_child():
    child = Child(["sleep", "600"])
    os.kill(child.process.pid, signal.SIGSTOP)
    assert child.stop() == -signal.SIGTERM


def test_stop_kills_a_child_that_ignores_the_request():
    child = Child(["sh", "-c", "trap '' TERM; echo; sleep 600"], stdout=subprocess.PIPE)
    with child.process.stdout:
        child.process.stdout.readline()
        assert child.stop(grace_s=0.1) == -signal.SIGKILL
