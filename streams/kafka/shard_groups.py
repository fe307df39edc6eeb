"""The workers' consumer groups, one for each shard. Each reads all requests, and answers its own.

A member's client id says whether it holds the shard, and where it listens. So the groups are the only roster.
"""

import re
from typing import NamedTuple

from confluent_kafka.admin import MemberDescription

from adloom.schemas.errors import AdloomError
from adloom.schemas.settings.kafka import KafkaSettings
from adloom.schemas.shards import WHOLE, Shard
from adloom.streams.kafka.config import client_config
from adloom.streams.kafka.topics import TopicAdmin

_AT, _FALLBACK = "@", "-fallback"
_ANY_HOST = re.compile(r"//(0\.0\.0\.0|\[::\]|):")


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


def require_groups(cluster: TopicAdmin) -> None:
    if cluster.in_memory:
        raise AdloomError(
            "The in-memory cluster cannot describe groups, which shards need; use Apache Kafka."
        )


def _url_of(member: MemberDescription) -> str:
    """One that listens on every interface is reached at the address that the broker sees."""
    host = member.host.rpartition("/")[2]
    return _ANY_HOST.sub(f"//[{host}]:" if ":" in host else f"//{host}:", member.client_id.rpartition(_AT)[2])
