"""What the sections share: the broker, a folder, the size of the run and its figures."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adloom.streams.local.broker import LocalBroker
from benchmarks.deployment import Node
from benchmarks.harness import note

# The local broker's own collector stops it, and every request in flight, for 25 to 60 ms every few seconds.
# This one does not, and has the optimising compiler, as a broker in production does.
BROKER_TUNING = ("-Xms1g", "-Xmx1g", "-XX:+UseZGC", "-XX:+AlwaysPreTouch")
_IDLE_CORES = 0.1


@dataclass
class Bench:
    folder: Path
    broker: LocalBroker
    scale: float
    kept: Path  # holds the trained model
    peers: Sequence[str] = ()
    started: float = field(default_factory=time.monotonic)
    figures: dict[str, Any] = field(default_factory=dict)
    ratios: dict[str, Any] = field(default_factory=dict)

    def begin(self, what: str) -> None:
        note(f"{time.monotonic() - self.started:4.0f} s  {what}")

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Notes the section's figures as it ends, so that a run which is cut short leaves them."""
        known = set(self.figures)
        self.begin(name)
        yield
        note(str({key: value for key, value in self.figures.items() if key not in known}))

    def sized(self, full_size: int, least: int = 1) -> int:
        return max(least, round(full_size * self.scale))

    def overrides(self, name: str) -> dict[str, Any]:
        """The settings that keep sections apart."""
        return {"kafka.brokers": self.broker.address, "kafka.prefix": f"{name}."}


def cpu_s(pid: int) -> float:
    """User and system time of all of a process's threads. This needs Linux."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def is_idle(node: Node) -> bool:
    before = cpu_s(node.process.pid)
    time.sleep(1)
    return cpu_s(node.process.pid) - before < _IDLE_CORES


@contextmanager
def own_cores(workers: Sequence[Node], broker: LocalBroker) -> Iterator[None]:
    """Gives the workers half of the cores. The broker and this process, with its load, share the rest."""
    cores = sorted(os.sched_getaffinity(0))
    half, others = len(cores) // 2, (os.getpid(), broker.pid)
    for worker in workers:
        _pin(worker.process.pid, cores[half:])
    for pid in others:
        _pin(pid, cores[:half] or cores)
    try:
        yield
    finally:
        for pid in others:
            _pin(pid, cores)


def _pin(pid: int, cores: Sequence[int]) -> None:
    """Keep a process's threads, and any that they start, on these cores."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
