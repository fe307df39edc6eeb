"""The partitions that a Kafka consumer group has assigned to this process."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.streams.kafka.lost_input import lost_input
from adloom.streams.kafka.reader import (
    SERVICE_TIMEOUT_S,
    MessageBatch,
    Offsets,
    Partition,
    Reader,
    as_list,
    as_offsets,
)

log = logging.getLogger(__name__)

# How each group's reader fetches, unless the user says otherwise. Waiting for more bytes spares the broker
# a fetch for every message. Events that are fetched far ahead have left the CPU's cache when they are read.
_FETCHING = {
    "intake": {
        "fetch.min.bytes": 1 << 16,
        "fetch.wait.max.ms": 30,
        "max.partition.fetch.bytes": 1 << 17,
        "queued.min.messages": 10_000,
    },
    "archive": {"fetch.min.bytes": 1 << 19},
}


class Assignment:
    """A group member that reads nothing, beside a reader that is in no group.

    A new owner must fence the old one, or look at the archive, before it knows where to start. Keeping
    the two apart lets it take as long as it needs while it still answers the group.
    """

    def __init__(self, kafka: KafkaSettings, group: str, topics: Sequence[str]) -> None:
        self.owned: set[Partition] = set()
        self.joined = False
        self.group_id = kafka.prefix + group
        self._revoked: set[Partition] = set()
        fetching = {
            name: value for name, value in _FETCHING.get(group, {}).items() if name not in kafka.client
        }
        classic = {"group.protocol": "classic"}
        # The reader names the group, for its commits, but never joins it.
        self._reader = Reader(kafka, {"group.id": self.group_id, **classic, **fetching}, service=True)
        # A cooperative rebalance leaves alone the partitions that stay, and so their state.
        cooperative = {"partition.assignment.strategy": "cooperative-sticky", **classic}
        self._member = Reader(kafka, cooperative, group=group, service=True)
        self._member.subscribe(topics, self._assign, self._revoke)

    @property
    def positions(self) -> Offsets:
        return self._reader.positions

    def close(self) -> None:
        self._reader.close()
        self._member.close()

    def refresh(self) -> set[Partition]:
        """Answer the group. Returns the partitions taken away since the last call."""
        self._member.poll(1, 0)
        revoked, self._revoked = self._revoked, set()
        return revoked

    def read_from(self, offsets: Mapping[Partition, int]) -> Offsets:
        """Start reading at these offsets, or at the nearest that Kafka holds. Returns the offsets chosen."""
        firsts, ends = self._member.starts(offsets), self.ends(offsets)
        starts = {key: max(firsts[key], min(offset, ends[key])) for key, offset in offsets.items()}
        for (topic, partition), start in starts.items():
            if (wanted := offsets[topic, partition]) not in (start, OFFSET_BEGINNING):
                log.error(
                    "Partition %d of %s does not hold offset %d, so reading goes on from %d.",
                    partition, topic, wanted, start,
                )  # fmt: skip
        self._reader.assign(starts)
        return starts

    def resume_from(self, offsets: Offsets, skip_lost: bool) -> Offsets:
        """As `read_from`, but an offset that Kafka does not hold is an error unless `skip_lost`."""
        if not skip_lost and self._lost(offsets):
            # The other partitions too, so that the count is whole.
            every = [each for topic in {topic for topic, _ in offsets} for each in self.partitions(topic)]
            if problems := self._lost(self.committed(every) | offsets):
                raise AdloomError(" ".join(problems))
        loose = {key: at for key, at in offsets.items() if skip_lost or at == OFFSET_BEGINNING}
        self._reader.assign({key: at for key, at in offsets.items() if key not in loose})
        return offsets | self.read_from(loose)

    def stop_reading(self, partitions: Iterable[Partition]) -> None:
        self._reader.unassign(partitions)

    def read(self, limit: int, linger_s: float) -> MessageBatch:
        return self._reader.read(limit, linger_s)

    def lag(self) -> int:
        return self._reader.lag()

    def ends(self, partitions: Iterable[Partition]) -> Offsets:
        # Asked of the member, because a request would queue behind the reader's waiting fetch.
        return self._member.ends(partitions)

    def holds_any(self, topic: str) -> bool:
        partitions = self.partitions(topic)
        return self._member.starts(partitions) != self.ends(partitions)

    def partitions(self, topic: str) -> list[Partition]:
        return self._member.partitions(topic)

    def committed(self, partitions: Iterable[Partition]) -> Offsets:
        """The group's offsets, where it has any. It waits for open transactions that hold one."""
        found = as_offsets(
            self._member.consumer.committed(as_list(dict.fromkeys(partitions, 0)), timeout=SERVICE_TIMEOUT_S)
        )
        return {key: offset for key, offset in found.items() if offset >= 0}

    def commit(self, offsets: Offsets) -> None:
        """Publish progress outside any transaction, without waiting."""
        self._member.consumer.commit(offsets=as_list(offsets), asynchronous=True)

    def commit_and_wait(self, offsets: Offsets) -> None:
        """Raises unless this member still belongs to the group."""
        as_offsets(self._member.consumer.commit(offsets=as_list(offsets), asynchronous=False))

    def as_member(self) -> Any:
        """Group metadata under which a commit fails once the group has rebalanced."""
        return self._member.consumer.consumer_group_metadata()

    def as_sole_writer(self) -> Any:
        """Group metadata under which a commit outlives a rebalance.

        It is for offsets that only one transactional id ever commits, since that id fences by itself.
        """
        return self._reader.consumer.consumer_group_metadata()

    def _lost(self, offsets: Offsets) -> list[str]:
        return lost_input(offsets, self._member.starts(offsets), self.ends(offsets))

    def _assign(self, partitions: list[Partition]) -> None:
        parked = as_list(dict.fromkeys(partitions, OFFSET_END))
        self._member.consumer.incremental_assign(parked)
        self._member.consumer.pause(parked)
        self.owned.update(partitions)
        self.joined = True

    def _revoke(self, partitions: list[Partition], lost: bool) -> None:
        self.owned.difference_update(partitions)
        self._revoked.update(partitions)
