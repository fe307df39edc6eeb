"""What intake's steps share: owning partitions, and going back to the last commit after any failure."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException

from adloom.schemas.codecs.avro import RegistryUnavailable
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.streams.intake import metrics
from adloom.streams.intake.assignment import Assignment
from adloom.streams.kafka.errors import explain, unwrapped_errors
from adloom.streams.kafka.reader import MessageBatch, Partition
from adloom.streams.kafka.topics import Topics

log = logging.getLogger(__name__)

State = TypeVar("State")

BATCH_BYTES = 8 << 20  # of input messages, in one transaction
_THREADS = 16
_RETRY_S = (0.1, 2.0)  # the first wait and the longest
_HOPELESS = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError._INVALID_ARG, KafkaError.INVALID_TRANSACTION_TIMEOUT)


class Interrupted(Exception):
    """Intake is stopping, so a long wait was given up."""


class Step(ABC, Generic[State]):
    """One loop over a consumer group's partitions, with some state for each.

    There is one way to recover: forget every partition's state and take it over again, as a new owner would.
    """

    name: str

    def __init__(self, settings: Settings, stop: threading.Event, topics: Sequence[str]) -> None:
        self.settings = settings
        self.topics = Topics.of(settings.kafka)
        self.stop = stop
        self.states: dict[Partition, State] = {}
        self.read_limit = settings.intake.batch_size
        self.linger_s = settings.intake.linger_ms / 1000
        self.assignment = Assignment(settings.kafka, self.name, topics)
        self._taking: dict[Partition, Future[State]] = {}
        self._pool = ThreadPoolExecutor(_THREADS, f"adloom-{self.name}")
        self._reported_at = 0.0
        metrics.TURN_TIME.labels(self.name).set_to_current_time()

    @abstractmethod
    def take_over(self, partition: Partition) -> State:
        """Fence the last owner and rebuild the state, in a thread that must not use `assignment`."""

    @abstractmethod
    def process(self, batch: MessageBatch) -> None:
        """Handle one batch. It is called on every turn, with no messages too."""

    @abstractmethod
    def start_reading(self, partition: Partition, state: State) -> None:
        """Tell `assignment` where to go on from."""

    def resume(self, partition: Partition, output: str, at_end: bool = False) -> None:
        """Read on from the group's offset. A new partition gets one before anything is written to `output`.

        So output with no offsets at all means that Kafka lost them, and reading again would count twice.
        """
        assignment, topic = self.assignment, partition[0]
        if committed := assignment.committed([partition]):
            if (
                start := assignment.resume_from(committed, self.settings.intake.skip_lost_input)
            ) != committed:
                assignment.commit_and_wait(start)
            return
        if (
            not at_end
            and any(assignment.ends(assignment.partitions(output)).values())
            and assignment.holds_any(topic)
            and not any(assignment.committed([each]) for each in assignment.partitions(topic))
        ):
            raise AdloomError(
                f"Kafka has expired or deleted the offsets of the group {assignment.group_id}, so {topic} "
                "would be counted again: set them to when intake last ran, with kafka-consumer-groups.sh "
                "--reset-offsets --to-datetime."
            )
        start = assignment.ends([partition]) if at_end else {partition: OFFSET_BEGINNING}
        assignment.commit_and_wait(assignment.read_from(start))

    def in_parts(self, batch: MessageBatch, commit: Callable[[MessageBatch], MessageBatch]) -> None:
        """Commit a batch in transactions of bounded size. `commit` gives back what it left for the next."""
        for part in batch.split(BATCH_BYTES):
            while part.offsets:
                if self.stop.is_set():
                    raise Interrupted
                part = commit(part)

    def release(self, partitions: Iterable[Partition]) -> None:
        for partition in list(partitions):
            self.states.pop(partition, None)
            if future := self._taking.pop(partition, None):
                future.cancel()
            self.assignment.stop_reading([partition])

    def finish(self) -> None:
        """Wind up, once, on a clean stop."""

    @property
    def ready(self) -> bool:
        return self.assignment.joined and len(self.states) == len(self.assignment.owned)

    def run(self) -> None:
        wait_s = _RETRY_S[0]
        try:
            while not self.stop.is_set():
                try:
                    with unwrapped_errors():
                        if self.turn():
                            wait_s = _RETRY_S[0]
                except Interrupted:
                    break
                except (KafkaException, RegistryUnavailable, OSError) as error:
                    self._recover(error)
                    self.stop.wait(wait_s)
                    wait_s = min(2 * wait_s, _RETRY_S[1])
            self.finish()
        finally:
            self.stop.set()
            self._pool.shutdown(cancel_futures=True)
            self.states.clear()
            self._taking.clear()
            self.assignment.close()

    def turn(self) -> bool:
        """Settle what is owned, then read and process one batch. Says whether it moved on."""
        self.follow_group()
        batch = self.assignment.read(self.read_limit, self.linger_s)
        started = time.monotonic()
        self.process(batch)
        if batch.messages:
            metrics.STEP_SECONDS.labels(self.name).observe(time.monotonic() - started)
        if started - self._reported_at >= 1:
            self._reported_at = started
            metrics.LAG.labels(self.name).set(self.assignment.lag())
            metrics.PARTITIONS.labels(self.name).set(len(self.states))
            if self.ready:
                metrics.TURN_TIME.labels(self.name).set_to_current_time()
        return bool(batch.offsets)

    def follow_group(self) -> None:
        self.release(self.assignment.refresh())
        for partition in self.assignment.owned - self.states.keys() - self._taking.keys():
            self._taking[partition] = self._pool.submit(self.take_over, partition)
        for partition in [partition for partition, future in self._taking.items() if future.done()]:
            state = self._taking.pop(partition).result()
            self.start_reading(partition, state)
            self.states[partition] = state

    def _recover(self, error: Exception) -> None:
        cause = error.args[0] if error.args else None
        if isinstance(cause, KafkaError) and (cause.code() in _HOPELESS or "AUTHORIZATION" in cause.name()):
            raise explain(f"run intake's {self.name} step", cause) from error
        reason = cause.str() if isinstance(cause, KafkaError) else error
        log.warning("The %s step goes back to its last commit: %s", self.name, reason)
        metrics.RETRIES.labels(self.name).inc()
        self.release([*self.states, *self.assignment.positions])
