"""Tying intake's positions to the topics that they are positions in."""

import logging
import time

from confluent_kafka.admin import OffsetSpec

from adloom.schemas.codecs.log import encode_batch
from adloom.schemas.settings import Settings
from adloom.schemas.tables import ad_schema
from adloom.streams.intake.catalog_copy import CatalogCopy, inputs_header
from adloom.streams.intake.writer import Writer
from adloom.streams.kafka.errors import kafka_errors
from adloom.streams.kafka.reader import Offsets, Reader
from adloom.streams.kafka.topic_ids import TopicWatch, follow, followed_ids, ids_of, remade, remade_error
from adloom.streams.kafka.topics import TopicAdmin

log = logging.getLogger(__name__)

_LEAVING_S = 60  # for intakes that were killed to drop out of their groups


def follow_topics(settings: Settings, copy: CatalogCopy) -> TopicWatch:
    """Note the ids of the topics that intake reads. One that was made again is refused, or started over."""
    kafka, cluster = settings.kafka, TopicAdmin(settings.kafka)
    if cluster.in_memory:
        return TopicWatch(kafka, {})
    groups, deadline = cluster.topics.groups, time.monotonic() + _LEAVING_S
    ids = ids_of(cluster.describe([*groups, cluster.topics.log_events, cluster.topics.log_catalog]))
    own = {name: ids[name] for name in groups}
    while names := remade(followed := followed_ids(kafka), own):
        topic = names[0]
        if not settings.intake.skip_lost_input or time.monotonic() > deadline:
            raise remade_error(topic)
        with kafka_errors(f"start {topic} over"):
            if _start_over(settings, cluster, copy, topic):
                follow(kafka, {topic: own[topic]})
                log.warning("The topic %s was made again, and is read from its start.", topic)
            else:
                time.sleep(1)
    if new := {name: id_ for name, id_ in own.items() if name not in followed}:
        follow(kafka, new)
    return TopicWatch(kafka, ids)


def _start_over(settings: Settings, cluster: TopicAdmin, copy: CatalogCopy, topic: str) -> bool:
    """Kafka refuses while the group has members, so an intake that is reading is never sent back."""
    starts = cluster.offsets(cluster.describe([topic]), OffsetSpec.earliest())
    group = cluster.topics.groups[topic]
    if not cluster.set_offsets(group, starts):
        return False
    if group == "catalog":
        _log_positions(settings, copy, starts)
    return True


def _log_positions(settings: Settings, copy: CatalogCopy, starts: Offsets) -> None:
    """Overrule the catalogue log's own record of how far the old topic was read."""
    writer, topics = Writer(settings.kafka, "catalog"), {topic for topic, _ in starts}
    copy.catch_up()
    header = inputs_header({key: 0 for key in copy.inputs if key[0] in topics} | starts)
    record = encode_batch("ads", ad_schema(settings.attributes).empty_table())
    with Reader(settings.kafka, group="catalog") as outsider:
        group = outsider.consumer.consumer_group_metadata()
    with writer.transaction(starts, group):
        writer.send(settings.kafka.topic_name("log.catalog"), record, partition=0, headers=header)
