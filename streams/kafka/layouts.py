"""A layout is a number of shards. Each one's groups read all requests, so only one may serve at a time."""

import re

from confluent_kafka import KafkaException

from adloom.schemas.shards import Shard
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S
from adloom.streams.kafka.errors import await_leaders
from adloom.streams.kafka.shard_groups import group_of
from adloom.streams.kafka.topics import TopicAdmin

_GROUP = r"workers(?:-\d+-of-(\d+))?"


def list_layouts(cluster: TopicAdmin) -> set[int]:
    """Those that have a group. Kafka lists the groups that a client may read, with no further permission."""

    def ask() -> list[str]:
        listed = cluster.admin.list_consumer_groups(request_timeout=REQUEST_TIMEOUT_S).result()
        if listed.errors:
            raise KafkaException(listed.errors[0])
        return [group.group_id for group in listed.valid]

    ids = [] if cluster.in_memory else await_leaders("list the consumer groups", ask)
    matches = map(re.compile(re.escape(cluster.kafka.prefix) + _GROUP).fullmatch, ids)
    return {int(found[1] or 1) for found in matches if found}


def live_layouts(cluster: TopicAdmin, layouts: set[int]) -> list[int]:
    """Those among `layouts` whose groups have members."""
    return [count for count in sorted(layouts) if any(cluster.members_of([*map(group_of, Shard.all(count))]))]
