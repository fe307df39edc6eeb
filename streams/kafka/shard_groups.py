"""The workers' consumer groups, one for each shard. Each reads all requests, and answers its own.

A member's client id says whether it holds the shard, and where it listens. So the groups are the only roster.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from confluent_kafka.admin import MemberDescription

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings import Settings
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.schemas.shards import WHOLE, Shard
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S, client_config
from adloom.streams.kafka.errors import await_leaders
from adloom.streams.kafka.reader import Offsets
from adloom.streams.kafka.topics import TopicAdmin

_AT, _FALLBACK = "@", "-fallback"
_ANY_HOST = re.compile(r"//(0\.0\.0\.0|\[::\]|):")
_GROUP = re.compile(r"workers(?:-\d+-of-(\d+))?")


class Members(NamedTuple):
    """The addresses of a shard's workers, and how many others answer in their place."""

    urls: list[str]
    fallbacks: int


def group_of(shard: Shard) -> str:
    return "workers" if shard == WHOLE else f"workers-{shard.number}-of-{shard.of}"


def client_id(kafka: KafkaSettings, url: str | None) -> str:
    """Of a shard's worker that listens at `url`, or with None of a fallback."""
    return str(client_config(kafka)["client.id"]) + (_FALLBACK if url is None else _AT + url)


def members_of_shards(cluster: TopicAdmin, count: int) -> list[Members]:
    found = []
    for members in cluster.members_of([group_of(shard) for shard in Shard.all(count)]):
        workers = [member for member in members if not member.client_id.endswith(_FALLBACK)]
        found.append(Members(sorted(map(_url_of, workers)), len(members) - len(workers)))
    return found


def carry_over(settings: Settings, cluster: TopicAdmin) -> None:
    """Move the groups past the requests that were answered under another number of shards."""
    prefix, count = settings.kafka.prefix, settings.worker.shards
    listed = await_leaders(
        "list the consumer groups",
        lambda: cluster.admin.list_consumer_groups(request_timeout=REQUEST_TIMEOUT_S).result(),
    )
    names = (
        group.group_id.removeprefix(prefix) for group in listed.valid if group.group_id.startswith(prefix)
    )
    answered: Offsets = defaultdict(int)
    for former in {int(found[1] or 1) for found in map(_GROUP.fullmatch, names) if found} - {count}:
        reached = [cluster.committed(group_of(shard)) for shard in Shard.all(former)]
        for place in (place for place in reached[0] if place[0] == cluster.topics.requests):
            answered[place] = max(answered[place], min(each.get(place, 0) for each in reached))
    for group in map(group_of, Shard.all(count)) if answered else ():
        committed = cluster.committed(group)
        if ahead := {place: at for place, at in answered.items() if at > committed.get(place, 0)}:
            cluster.set_offsets(group, ahead)  # if it has members, the first of them has done this


def require_groups(cluster: TopicAdmin) -> None:
    if cluster.in_memory:
        raise AdloomError(
            "The in-memory cluster cannot describe groups, which shards need; use Apache Kafka."
        )


def _url_of(member: MemberDescription) -> str:
    """One that listens on every interface is reached at the address that the broker sees."""
    host = member.host.rpartition("/")[2]
    return _ANY_HOST.sub(f"//[{host}]:" if ":" in host else f"//{host}:", member.client_id.rpartition(_AT)[2])
