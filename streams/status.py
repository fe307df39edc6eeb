"""A deployment's health: connection, topics, permissions, storage and lag. It creates no topic."""

import uuid
from collections.abc import Iterator
from typing import Literal, NamedTuple

from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import AclOperation, OffsetSpec, TopicDescription
from msgspec import Struct

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.shards import Shard
from adloom.schemas.times import parse_duration
from adloom.storage.archive import Archive
from adloom.storage.audit import audit
from adloom.storage.data_dir import Storage
from adloom.storage.experiments import running_experiments
from adloom.storage.releases import Releases
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S, producer_config
from adloom.streams.kafka.identity import read_identity
from adloom.streams.kafka.layouts import list_layouts, live_layouts
from adloom.streams.kafka.lost_input import lost_input
from adloom.streams.kafka.reader import Offsets
from adloom.streams.kafka.shard_groups import group_of, members_of_shards
from adloom.streams.kafka.topic_ids import followed_ids, ids_of, remade, remade_error
from adloom.streams.kafka.topics import TopicAdmin
from adloom.streams.settings_warnings import settings_warnings
from adloom.streams.startup import OTHER_DATA_DIR, has_other_data_dir


class _Group(NamedTuple):
    """A consumer group's topics, the lag that is too much for it, and the fix."""

    topics: tuple[str, ...]
    far_behind: int  # offsets; one of the log holds a whole batch
    hint: str


_AUDITED_BYTES = 256 << 20
_MOST_PROBLEMS = 10
_MORE_INTAKES = "unless that is falling, read intake's log or add intakes"
_GROUPS = {
    "catalog": _Group(("ads", "campaigns"), 100_000, "unless that is falling, read intake's log"),
    "intake": _Group(("events",), 100_000, _MORE_INTAKES),
    "log": _Group(("log.staged",), 1_000, _MORE_INTAKES),
    "archive": _Group(
        ("log.events", "log.catalog", "results", "retrievals", "served-features", "dead-letters"),
        100_000,
        "check that intake can write to data_dir",
    ),
}
_WORKERS = _Group(("requests",), 1_000, "add workers")


class Check(Struct):
    """The outcome of one health check."""

    name: str
    state: Literal["ok", "warning", "failed"]
    detail: str


class Lag(Struct):
    """A consumer group's lag: the offsets of a topic that it has yet to commit, transaction markers too."""

    group: str
    members: int
    topic: str
    lag: int


class Status(Struct):
    """A deployment's checks and lag."""

    ok: bool
    checks: list[Check]
    lag: list[Lag]


def check_status(settings: Settings) -> Status:
    try:
        inspection = _Inspection(settings)
    except AdloomError as error:
        checks, lag = [Check("connection", "failed", str(error))], []
    else:
        checks, lag = list(inspection.run()), inspection.lag
    checks.append(_check_storage(settings))
    if checks[-1].state == "ok":
        checks += _check_archive(settings)
    try:
        checks += [Check("project", "warning", warning) for warning in settings_warnings(settings)]
        running = running_experiments(Releases(Storage(settings)))
        checks += [Check("experiments", "ok", each.summary) for each in running]
    except (AdloomError, OSError) as error:
        checks.append(Check("project", "failed", str(error)))
    return Status(all(check.state != "failed" for check in checks), checks, lag)


def _check_storage(settings: Settings) -> Check:
    probe = f".status-{uuid.uuid4().hex}"
    try:
        storage = Storage(settings)
        storage.write(probe, b"adloom")
        storage.delete(probe)
    except AdloomError as error:
        return Check("data_dir", "failed", str(error))
    except OSError as error:
        return Check("data_dir", "failed", f"Cannot write there ({error}): free space, or grant access.")
    return Check("data_dir", "ok", f"{storage.root} can be written.")


def _check_archive(settings: Settings) -> list[Check]:
    try:
        found = audit(Archive(Storage(settings)), _AUDITED_BYTES)
    except (AdloomError, OSError) as error:
        return [Check("archive", "failed", str(error))]
    rest = f" `adloom archive verify` also reads the {found.unread:,} older ones." if found.unread else ""
    whole = Check(
        "archive", "ok", f"No offset is missing, and {found.files:,} files match their checksums.{rest}"
    )
    return [Check("archive", "failed", problem) for problem in found.problems[:_MOST_PROBLEMS]] or [whole]


class _Inspection:
    """One run of the health checks."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cluster = TopicAdmin(settings.kafka)
        self.topics = self.cluster.topics
        self.found: dict[str, TopicDescription] = {}
        self.lag: list[Lag] = []

    def run(self) -> Iterator[Check]:
        yield Check("connection", "ok", f"Kafka answers at {self.settings.kafka.brokers}.")
        if self.cluster.in_memory:
            yield Check(
                "topics", "warning", "The in-memory cluster cannot be inspected: use `adloom broker`."
            )
            return
        steps = {
            "topics": self._topics,
            "permissions": self._permissions,
            "log": self._log,
            "positions": self._positions,
            "lag": self._lag,
            "shards": self._layouts,
        }
        for name, step in steps.items():
            try:
                yield from step()
            except AdloomError as error:
                yield Check(name, "failed", str(error))

    def _topics(self) -> Iterator[Check]:
        self.found = self.cluster.describe(needed := self.topics.needed(self.settings.worker.shards))
        faults = [Check("topics", "failed", problem) for problem in self.cluster.problems(self.found)]
        risks = self.cluster.risks(self.found, parse_duration(self.settings.intake.dedupe_horizon))
        faults += [Check("topics", "warning", risk) for risk in risks]
        if missing := [name for name in needed if name not in self.found]:
            faults.append(
                Check("topics", "warning", f"Missing {', '.join(missing)}: `adloom run` creates them.")
            )
        for name, topic in self.found.items():
            if any(partition.leader is None for partition in topic.partitions):
                faults.append(Check("topics", "failed", f"Part of {name} has no leader: start its brokers."))
            elif any(len(partition.isr) < len(partition.replicas) for partition in topic.partitions):
                faults.append(
                    Check("topics", "warning", f"Replicas of {name} are behind: check their brokers.")
                )
        yield from faults or [Check("topics", "ok", f"All {len(self.found)} exist and are fit for use.")]

    def _permissions(self) -> Iterator[Check]:
        faults = []
        for name, topic in self.found.items():
            if lacking := self._needs(name) - set(topic.authorized_operations or AclOperation):
                operations = " and ".join(sorted(operation.name for operation in lacking))
                faults.append(f"Grant {operations} on the topic {name}.")
        faults += self._group_faults() + self._transaction_faults()
        yield from [Check("permissions", "failed", fault) for fault in faults] or [
            Check("permissions", "ok", "The topics found, groups and transactions may be used.")
        ]

    def _needs(self, topic: str) -> set[AclOperation]:
        if topic in self.topics.inputs and not (topic == self.topics.requests and self.settings.rank_on):
            return {AclOperation.READ}
        return {AclOperation.READ, AclOperation.WRITE}

    def _group_faults(self) -> list[str]:
        prefix = self.settings.kafka.prefix
        (answer,) = self.cluster.admin.describe_consumer_groups(
            [prefix + "status"], include_authorized_operations=True, request_timeout=REQUEST_TIMEOUT_S
        ).values()
        if error := answer.exception():
            allowed = "AUTHORIZATION" not in error.args[0].name()
        else:
            allowed = AclOperation.READ in (answer.result().authorized_operations or list(AclOperation))
        return [] if allowed else [f"Grant READ on the groups that start with {prefix!r}."]

    def _transaction_faults(self) -> list[str]:
        kafka = self.settings.kafka
        # An id of its own, so that the trial fences no intake.
        producer = Producer(
            producer_config(kafka, {"transactional.id": kafka.prefix + "status", "log_level": 0})
        )
        try:
            producer.init_transactions(REQUEST_TIMEOUT_S)
        except KafkaException as exception:
            if "AUTHORIZATION" in exception.args[0].name():
                return [f"Grant WRITE on the transactional ids that start with {kafka.prefix!r}."]
            return [
                f"Transactions do not start ({exception.args[0].str()}): check that the cluster has "
                "as many brokers as its transaction.state.log.replication.factor."
            ]
        return []

    def _log(self) -> Iterator[Check]:
        if not all(name in self.found for name in self.topics.log):
            return
        identity = read_identity(self.settings.kafka, self.found)
        try:
            archive = Archive(Storage(self.settings))
            archived = archive.identity()
        except OSError as error:
            raise AdloomError(f"Cannot read the archive ({error}): check data_dir.") from error
        if archived is not None and archived != identity:
            raise AdloomError(
                f"data_dir holds the archive of another log ({archived.uuid}): "
                "set kafka.brokers and kafka.prefix back, or choose a new data_dir."
            )
        if archived is None and has_other_data_dir(self.cluster, archive):
            yield Check("log", "warning", OTHER_DATA_DIR)
        elif identity is not None:
            yield Check("log", "ok", f"Log {identity.uuid} has {identity.partitions} partitions.")

    def _positions(self) -> Iterator[Check]:
        """Whether Kafka still holds the place where intake would go on."""
        if self.topics.log_identity not in self.found:
            return
        kafka, groups = self.settings.kafka, self.topics.groups
        read = {name: topic for name, topic in self.found.items() if name in groups}
        # Starts, positions and ends only grow, so asked in this order they are in order while intake runs.
        starts, committed = self.cluster.offsets(read, OffsetSpec.earliest()), Offsets()
        for group in set(groups.values()):
            held = self.cluster.committed(group)
            committed |= {key: at for key, at in held.items() if key in starts and groups[key[0]] == group}
        for topic in remade(followed := followed_ids(kafka), ids_of(read)):
            yield Check("positions", "failed", str(remade_error(topic)))
        for problem in lost_input(committed, starts, self.cluster.ends(read)):
            # Until an intake has noted these topics, the offsets may still be being set by hand.
            yield Check("positions", "failed" if followed else "warning", problem)

    def _lag(self) -> Iterator[Check]:
        starts, ends = self.cluster.offsets(self.found, OffsetSpec.earliest()), self.cluster.ends(self.found)
        members, shards = {}, Shard.all(self.settings.worker.shards)
        for name, group in (_GROUPS | dict.fromkeys(map(group_of, shards), _WORKERS)).items():
            group_id = self.settings.kafka.prefix + name
            members[name], committed = self.cluster.members(name), self.cluster.committed(name)
            for topic in filter(self.found.__contains__, map(self.topics.named, group.topics)):
                places = [place for place in ends if place[0] == topic]
                if name == "catalog" and members[name]:  # Kafka expires its offsets while no ad changes
                    places = [place for place in places if place in committed]
                lag = sum(max(0, ends[at] - max(committed.get(at, 0), starts[at])) for at in places)
                self.lag.append(Lag(group_id, members[name], topic, lag))
                if members[name] and lag > group.far_behind:
                    yield Check("lag", "warning", f"{group_id} is {lag:,} behind in {topic}: {group.hint}.")
        for role, name in (("intake", "intake"), ("worker", "workers")):
            if name not in members:
                yield from self._shards(shards)
            elif members[name]:
                yield Check(role, "ok", f"{members[name]} running.")
            else:
                yield Check(role, "warning", f"None is running: start `adloom run --role {role}`.")

    def _layouts(self) -> Iterator[Check]:
        try:
            own, layouts = self.settings.worker.shards, list_layouts(self.cluster)
        except AdloomError as error:  # it takes every broker, which serving does not
            yield Check("shards", "warning", str(error))
            return
        live = live_layouts(self.cluster, layouts) if layouts - {own} else []
        running = f"Workers are running with worker.shards = {' and '.join(map(str, live))}"
        if len(live) > 1:
            why = f"{running}, so requests are answered more than once: stop all but those with one value."
            yield Check("shards", "failed", why)
        elif live and live != [own]:
            yield Check("shards", "warning", f"{running}, and any with {own} wait until those are stopped.")

    def _shards(self, shards: list[Shard]) -> Iterator[Check]:
        """Some shards running without the others is a fault, where none running is a stop."""
        found = members_of_shards(self.cluster, len(shards))
        is_serving = any(members.urls for members in found)
        for shard, (urls, _) in zip(shards, found, strict=True):
            name, start = f"shard {shard.number}", f"start `adloom run --role worker --shard {shard.number}`"
            if urls:
                yield Check(name, "ok", f"{len(urls)} running: {', '.join(urls)}.")
            elif is_serving:
                why = f"Shard {shard.number} has no worker, so its users get degraded results: {start}."
                yield Check(name, "failed", why)
            else:
                yield Check(name, "warning", f"None is running: {start}.")
