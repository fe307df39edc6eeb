"""A layout is a number of shards. Each one's groups read all requests, so only one may serve at a time."""

import re
from collections import defaultdict

from confluent_kafka import KafkaException

from adloom.schemas.shards import Shard
from adloom.streams.kafka.config import REQUEST_TIMEOUT_S
from adloom.streams.kafka.errors import await_leaders
from adloom.streams.kafka.reader import Offsets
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


def carry_over(cluster: TopicAdmin, formers: set[int], count: int) -> None:
    """Move the groups of `count` shards past the requests that the former layouts answered."""
    answered: Offsets = defaultdict(int)
    for former in formers:
        reached = [cluster.committed(group_of(shard)) for shard in Shard.all(former)]
        for place in (place for place in reached[0] if place[0] == cluster.topics.requests):
            answered[place] = max(answered[place], min(each.get(place, 0) for each in reached))
    for group in map(group_of, Shard.all(count)) if answered else ():
        committed = cluster.committed(group)
        if ahead := {place: at for place, at in answered.items() if at > committed.get(place, 0)}:
            cluster.set_offsets(group, ahead)  # if it has members, the first of them has done this
