"""The stream of real events that runs beside timed requests."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adloom.offline.simulator import Simulator, json_lines
from adloom.storage.clock import now_ms
from benchmarks.deployment import Deployment
from benchmarks.pipeline import background
from benchmarks.real_events import as_sent


class Traffic:
    def __init__(self, deployment: Deployment, sim: Simulator) -> None:
        self._deployment, self._sim, self._runs = deployment, sim, 0
        self._ads = sim.ads().select(["ad_id", "bid_type", "bid_micros"])
        self._pool = sim.events(0)

    @contextmanager
    def flowing(self, rate: float, seconds: float) -> Iterator[None]:
        """New events flow from the start of the block, which ends when Kafka has them all."""
        settings = self._deployment.settings
        file, events = settings.path("traffic.jsonl"), self._fresh(round(rate * seconds), seconds)
        file.write_text("\n".join(json_lines(as_sent(events, self._ads, self._deployment)).to_pylist()))
        arguments = settings.kafka.brokers, settings.kafka.topic_name("events"), str(file), str(rate)
        with background.start("events", *arguments, stdout=subprocess.PIPE) as sender:
            sender.process.stdout.readline()
            yield
            if sender.process.wait():
                raise RuntimeError("The events were not sent.")

    def _fresh(self, count: int, seconds: float) -> pa.Table:
        """Events with ids that were never sent, and times from now on."""
        if len(self._pool) < count:
            self._pool = self._sim.events(2 * count)
        events, self._runs = self._pool[:count], self._runs + 1
        columns = {
            "event_id": pc.binary_join_element_wise(str(self._runs), events["event_id"], ""),
            "timestamp": now_ms() + np.linspace(0, seconds * 1000, count).astype(np.int64),
        }
        return pa.table({name: columns.get(name, events[name]) for name in events.column_names})
