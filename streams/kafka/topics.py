"""adloom's topics: their names, their creation, and what they must be like if they exist."""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import astuple, dataclass
from typing import Self

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Node,
    TopicCollection,
    TopicPartition,
    TopicPartitionInfo,
    Uuid,
)
from confluent_kafka.admin import (
    AdminClient,
    ConfigResource,
    ConsumerGroupDescription,
    MemberDescription,
    OffsetSpec,
    TopicDescription,
)
from confluent_kafka.cimpl import NewTopic

from adloom.schemas.codecs.log import LogIdentity
from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.settings.kafka import TOPICS, KafkaSettings
from adloom.schemas.times import parse_duration
from adloom.streams.kafka.config import MAX_RECORD_BYTES, REQUEST_TIMEOUT_S, client_config
from adloom.streams.kafka.connection import is_in_memory
from adloom.streams.kafka.errors import await_leaders, explain, kafka_errors
from adloom.streams.kafka.identity import claim_identity
from adloom.streams.kafka.reader import Offsets, as_list, as_offsets

# librdkafka aborts the process if it finds a group's coordinator after the request for it has timed out
# (github.com/confluentinc/librdkafka/issues/4605). So one that a running worker makes is left, and not ended.
_LONGEST_TIMEOUT_S = 3600
_HAS_MEMBERS = (KafkaError.UNKNOWN_MEMBER_ID, KafkaError.REBALANCE_IN_PROGRESS, KafkaError.ILLEGAL_GENERATION)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Topics:
    """Each topic's name on the cluster."""

    ads: str
    campaigns: str
    events: str
    requests: str
    retrievals: str
    results: str
    dead_letters: str
    served_features: str
    log_staged: str
    log_events: str
    log_catalog: str
    log_identity: str
    log_digests: str

    @classmethod
    def of(cls, kafka: KafkaSettings) -> Self:
        return cls(**{_field(topic): kafka.topic_name(topic) for topic in TOPICS})

    def named(self, topic: str) -> str:
        return str(getattr(self, _field(topic)))

    def __iter__(self) -> Iterator[str]:
        """Those that every project has."""
        return (name for name in astuple(self) if name != self.log_digests)

    def needed(self, shards: int) -> list[str]:
        return [*self, self.log_digests] if shards > 1 else [*self]

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.ads, self.campaigns, self.events, self.requests

    @property
    def log(self) -> tuple[str, ...]:
        return self.log_staged, self.log_events, self.log_catalog, self.log_identity

    @property
    def groups(self) -> dict[str, str]:
        """The topics in which intake keeps its place, and the group whose offsets hold it."""
        return {self.ads: "catalog", self.campaigns: "catalog", self.events: "intake", self.log_staged: "log"}

    @property
    def permanent(self) -> tuple[str, ...]:
        """The topics that have one partition and never expire."""
        return self.log_catalog, self.log_identity


def _field(topic: str) -> str:
    return topic.replace("-", "_").replace(".", "_")


class TopicAdmin:
    """An admin client that creates missing topics and inspects others. It never alters or deletes any."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self.kafka = kafka
        self.topics = Topics.of(kafka)
        self.in_memory = is_in_memory(kafka)
        self.connect()

    def connect(self) -> None:
        self.admin = AdminClient(client_config(self.kafka))

    def describe(self, names: Collection[str]) -> dict[str, TopicDescription]:
        """The topics among `names` that exist."""
        if self.in_memory:
            return {name: self._describe_in_memory(name) for name in names}
        futures = self.admin.describe_topics(
            TopicCollection(list(names)),
            include_authorized_operations=True,
            request_timeout=REQUEST_TIMEOUT_S,
        )
        found = {}
        for name, future in futures.items():
            try:
                found[name] = future.result()
            except KafkaException as exception:
                if exception.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise explain(f"describe the topic {name}", exception.args[0]) from exception
        return found

    def ensure(self, names: Collection[str]) -> dict[str, TopicDescription]:
        """Creates those of `names` that are missing, and describes them all."""
        found = self.describe(names)
        if missing := [name for name in names if name not in found]:
            self._create(missing, found)
        deadline = time.monotonic() + REQUEST_TIMEOUT_S
        while len(found) < len(names):  # brokers learn of a new topic a moment after it is made
            if time.monotonic() > deadline:
                raise AdloomError(f"The new topics {', '.join(missing)} did not appear: check the cluster.")
            time.sleep(0.02)
            found = self.describe(names)
        self.ends(found)  # returns once every partition is being served
        return found

    def ends(self, found: dict[str, TopicDescription]) -> Offsets:
        return self.offsets(found, OffsetSpec.latest())

    def offsets(self, found: dict[str, TopicDescription], which: OffsetSpec) -> Offsets:
        """The earliest or latest offset of each partition of the topics `found`."""
        wanted = {
            TopicPartition(name, p.id): which for name, topic in found.items() for p in topic.partitions
        }

        def ask() -> Offsets:
            answers = self.admin.list_offsets(wanted, request_timeout=REQUEST_TIMEOUT_S)
            return {
                (place.topic, place.partition): answer.result().offset for place, answer in answers.items()
            }

        return await_leaders("read the topics' offsets", ask) if wanted else {}

    def members(self, group: str) -> int:
        """How many processes are in one of adloom's consumer groups."""
        return len(self.members_of([group])[0])

    def members_of(self, groups: Sequence[str]) -> list[list[MemberDescription]]:
        if self.in_memory:
            return [[] for _ in groups]
        ids = [self.kafka.prefix + group for group in groups]

        def ask() -> list[list[MemberDescription]]:
            asked = self.admin.describe_consumer_groups(ids, request_timeout=_LONGEST_TIMEOUT_S)
            if wait(asked.values(), REQUEST_TIMEOUT_S).not_done:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            return [_members(asked[id_]) for id_ in ids]

        return await_leaders(f"describe the group {ids[0]}", ask)

    def committed(self, group: str) -> Offsets:
        """The offsets of one of adloom's consumer groups."""
        group_id = self.kafka.prefix + group

        def ask() -> Offsets:
            asked = self.admin.list_consumer_group_offsets(
                [ConsumerGroupTopicPartitions(group_id)], request_timeout=REQUEST_TIMEOUT_S
            )
            return {(at.topic, at.partition): at.offset for at in asked[group_id].result().topic_partitions}

        return await_leaders(f"read the consumer group {group_id}", ask)

    def set_offsets(self, group: str, offsets: Offsets) -> bool:
        """Move one of adloom's consumer groups, and say whether it moved. One with members does not."""
        group_id = self.kafka.prefix + group

        def ask() -> bool:
            asked = self.admin.alter_consumer_group_offsets(
                [ConsumerGroupTopicPartitions(group_id, as_list(offsets))], request_timeout=REQUEST_TIMEOUT_S
            )
            try:
                as_offsets(asked[group_id].result().topic_partitions)
            except KafkaException as exception:
                if exception.args[0].code() in _HAS_MEMBERS:
                    return False
                raise
            return True

        return await_leaders(f"set the offsets of the group {group_id}", ask)

    def problems(self, found: dict[str, TopicDescription]) -> list[str]:
        """A sentence for each way in which the log's topics could lose or misplace records."""
        if self.in_memory:
            return []
        topics = self.topics
        counts = {name: len(found[name].partitions) for name in found}
        problems = [
            f"The topic {name} has {counts[name]} partitions: create it again with 1."
            for name in topics.permanent
            if counts.get(name, 1) != 1
        ]
        for twin in (topics.log_staged, topics.log_digests):
            own, logged = counts.get(twin), counts.get(topics.log_events)
            if own and logged and own != logged:
                problems.append(
                    f"The topic {twin} has {own} partitions, {topics.log_events} {logged}: "
                    "create them again with the same number, or choose a new kafka.prefix."
                    if twin == topics.log_staged
                    else f"The topic {twin} has {own} partitions: create it again with {logged}."
                )
        for name, config in self._configs([name for name in found if self._required_config(name)]).items():
            problems += self._config_problems(name, config)
        return problems

    def risks(self, found: dict[str, TopicDescription], horizon_ms: int) -> list[str]:
        """A sentence for each setting under which the topics work, until they lose records."""
        if self.in_memory:
            return []
        topics, risks = self.topics, []
        with kafka_errors("count the brokers"):
            brokers = len(self.admin.list_topics(topics.log_identity, timeout=REQUEST_TIMEOUT_S).brokers)
        lone = [name for name, each in found.items() if any(len(p.replicas) == 1 for p in each.partitions)]
        if lone and brokers > 1:
            risks.append(
                f"The cluster has {brokers} brokers, but there is one replica of {', '.join(lone)}, so one "
                "lost disk loses records: raise their replication factor, and set kafka.replication."
            )
        for name, config in self._configs(found, if_allowed=True).items():
            if "compact" in config.get("cleanup.policy", "") and name not in (topics.ads, topics.campaigns):
                risks.append(
                    f"The topic {name} is compacted, so Kafka drops messages that share a key, read or not: "
                    "set its cleanup.policy to delete."
                )
            if config.get("unclean.leader.election.enable") == "true" and name not in lone:
                risks.append(
                    f"The topic {name} can lose records to a leader that is behind: "
                    "set its unclean.leader.election.enable to false."
                )
            if name == topics.log_events and 0 <= int(config.get("retention.ms", -1)) < horizon_ms:
                risks.append(
                    f"The topic {name} expires within intake.dedupe_horizon, so a repeat can count after a "
                    "restart: raise its retention.ms."
                )
        return risks

    def retentions(self, names: Collection[str]) -> dict[str, tuple[int, int] | None]:
        """Each topic's `retention.ms` and `segment.ms`, or None where its records never expire by age."""
        found: dict[str, tuple[int, int] | None] = {}
        for name, config in self._configs([] if self.in_memory else self.describe(names)).items():
            kept_ms = int(config["retention.ms"]) if "delete" in config["cleanup.policy"] else -1
            found[name] = None if kept_ms < 0 else (kept_ms, int(config.get("segment.ms", 0)))
        return found

    def _describe_in_memory(self, name: str) -> TopicDescription:
        # The in-memory cluster takes no admin requests, but makes any topic that it is asked about.
        topic = self.admin.list_topics(name, timeout=REQUEST_TIMEOUT_S).topics[name]
        leader = Node(0, "", 0)
        partitions = [TopicPartitionInfo(partition, leader, [], []) for partition in topic.partitions]
        return TopicDescription(name, Uuid(0, 0), False, partitions)

    def _config_problems(self, name: str, config: dict[str, str]) -> Iterator[str]:
        for key, needed in self._required_config(name).items():
            held = config.get(key, needed)
            if int(held) < int(needed) if key == "max.message.bytes" else held != needed:
                yield f"The topic {name} has {key}={held}, so records could be lost: set it to {needed}."

    def _configs(self, names: Collection[str], if_allowed: bool = False) -> dict[str, dict[str, str]]:
        if not names:
            return {}
        resources = [ConfigResource(ConfigResource.Type.TOPIC, name) for name in names]
        configs = {}
        for resource, future in self.admin.describe_configs(
            resources, request_timeout=REQUEST_TIMEOUT_S
        ).items():
            if if_allowed and future.exception():
                continue
            with kafka_errors(f"read the settings of the topic {resource.name}"):
                configs[resource.name] = {key: entry.value for key, entry in future.result().items()}
        return configs

    def _required_config(self, name: str) -> dict[str, str]:
        config = {}
        if name not in (*self.topics.inputs, self.topics.log_identity):
            config["max.message.bytes"] = str(MAX_RECORD_BYTES)
        # A compacted topic takes only keyed records, and keeps those for ever.
        if name in (*self.topics.log, self.topics.log_digests, self.topics.dead_letters):
            config["cleanup.policy"] = "delete"
        if name in self.topics.permanent:
            config |= {"retention.ms": "-1", "retention.bytes": "-1"}
        return config

    def _create(self, names: list[str], found: dict[str, TopicDescription]) -> None:
        new = [
            NewTopic(
                name,
                self._partitions(name, found),
                self.kafka.replication or -1,
                config={**self.kafka.topic_config, **self._required_config(name)},
            )
            for name in names
        ]
        for name, future in self.admin.create_topics(new, request_timeout=2 * REQUEST_TIMEOUT_S).items():
            try:
                future.result()
            except KafkaException as exception:
                if exception.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise explain(f"create the topic {name}", exception.args[0]) from exception

    def _partitions(self, name: str, found: dict[str, TopicDescription]) -> int:
        twins = (self.topics.log_staged, self.topics.log_events, self.topics.log_digests)
        if name in self.topics.permanent:
            return 1
        if name in twins:
            return next(
                (len(found[twin].partitions) for twin in twins if twin in found), self.kafka.partitions
            )
        return self.kafka.partitions


def _members(described: Future[ConsumerGroupDescription]) -> list[MemberDescription]:
    try:
        return list(described.result().members)
    except KafkaException as exception:
        if exception.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
            return []
        raise


def ensure_topics(settings: Settings) -> LogIdentity:
    """Connects, creates the missing topics, checks the others and returns the log's identity."""
    admin = TopicAdmin(settings.kafka)
    found = admin.ensure(admin.topics.needed(settings.worker.shards))
    if problems := admin.problems(found):
        raise AdloomError(problems[0])
    for risk in admin.risks(found, parse_duration(settings.intake.dedupe_horizon)):
        log.warning("%s", risk)
    return claim_identity(settings.kafka, found)
