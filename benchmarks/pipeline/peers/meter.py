"""A peer's job, and its CPU time from its first event to its last. Starting up is not counted."""

import json
import os
import sys
import time


class Meter:
    def __init__(self):
        job = json.loads(sys.argv[1])
        self.brokers, self.topic, self.partitions = job["brokers"], job["topic"], job["partitions"]
        self._left = 2 * job["events"]  # each is counted by user and by ad
        self._states = dict.fromkeys(job["sample"])
        self._started = None

    def count(self, key, state):
        if self._started is None:
            self._started = time.process_time()
        if key in self._states:
            self._states[key] = state
        self._left -= 1
        if not self._left:
            with open("report.json", "w") as file:
                json.dump({"cpu_s": time.process_time() - self._started, "states": self._states}, file)
            os._exit(0)  # so it is not charged for its last commit either
