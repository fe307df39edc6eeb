import gc
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from confluent_kafka import KafkaError, KafkaException, Uuid
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from adloom.schemas.errors import AdloomError
from adloom.streams.kafka.topic_ids import TopicWatch, ids_of
from adloom.streams.kafka.topics import TopicAdmin, ensure_topics
from adloom.streams.status import check_status

pytestmark = pytest.mark.usefixtures("real_kafka")


@pytest.fixture
def cluster(kafka_settings):
    return TopicAdmin(kafka_settings.kafka)


def done(futures):
    for future in futures.values():
        future.result()


def test_processes_that_start_together_agree_on_the_identity(kafka_settings):
    with ThreadPoolExecutor(4) as pool:
        (identity,) = set(pool.map(ensure_topics, [kafka_settings] * 4))
    assert identity.partitions == 2


def test_existing_topics_are_left_as_they_are(kafka_settings, cluster):
    topics = cluster.topics
    done(cluster.admin.create_topics([NewTopic(topics.events, 5)]))
    done(
        cluster.admin.create_topics(
            [NewTopic(topics.log_events, 3, config={"max.message.bytes": "20000000"})]
        )
    )
    cluster.ensure([topics.events, topics.log_events])

    assert ensure_topics(kafka_settings).partitions == 3
    counts = {name: len(topic.partitions) for name, topic in cluster.describe(list(topics)).items()}
    assert [counts[name] for name in (topics.events, topics.log_staged, topics.log_catalog, topics.ads)] == [
        5,
        3,
        1,
        2,
    ]


def test_a_catalog_that_could_lose_records_is_refused(kafka_settings, cluster):
    catalog = cluster.topics.log_catalog
    done(cluster.admin.create_topics([NewTopic(catalog, 2, config={"cleanup.policy": "compact"})]))
    with pytest.raises(AdloomError, match=f"{catalog} has 2 partitions"):
        ensure_topics(kafka_settings)
    problems = " ".join(cluster.problems(cluster.describe([catalog])))
    for setting in ("cleanup.policy=compact", "retention.ms=", "max.message.bytes="):
        assert setting in problems


def test_topics_that_can_lose_records_are_named_by_status_and_at_the_start(
    kafka_settings, cluster, caplog, monkeypatch
):
    topics, compacted = cluster.topics, {"cleanup.policy": "compact"}
    done(
        cluster.admin.create_topics(
            [NewTopic(name, 1, config=compacted) for name in (topics.events, topics.ads)]
        )
    )
    list_topics = AdminClient.list_topics

    def with_more_brokers(*arguments, **options):
        found = list_topics(*arguments, **options)
        found.brokers |= dict.fromkeys((98, 99))
        return found

    monkeypatch.setattr(AdminClient, "list_topics", with_more_brokers)
    ensure_topics(kafka_settings)
    checks = [check for check in check_status(kafka_settings).checks if check.name == "topics"]
    assert [check.state for check in checks] == ["warning"] * 2
    assert "one replica" in checks[0].detail and topics.log_events in checks[0].detail
    assert f"{topics.events} is compacted" in checks[1].detail
    assert all(check.detail in caplog.text for check in checks)


def test_a_group_is_waited_for_while_a_new_broker_has_no_coordinator(cluster, monkeypatch):
    codes = [KafkaError.NOT_COORDINATOR, KafkaError.COORDINATOR_LOAD_IN_PROGRESS]
    describe = AdminClient.describe_consumer_groups

    def not_yet(admin, groups, **options):
        if not codes:
            return describe(admin, groups, **options)
        (answer := Future()).set_exception(KafkaException(KafkaError(codes.pop())))
        return {groups[0]: answer}

    monkeypatch.setattr(AdminClient, "describe_consumer_groups", not_yet)
    assert (cluster.members("intake"), codes) == (0, [])


def test_a_log_made_again_is_refused(kafka_settings, cluster):
    ensure_topics(kafka_settings)
    done(cluster.admin.delete_topics([cluster.topics.log_events]))
    while cluster.describe([cluster.topics.log_events]):
        pass
    with pytest.raises(AdloomError, match="not the one that this log began with"):
        ensure_topics(kafka_settings)


def test_a_log_with_added_partitions_is_refused(kafka_settings, cluster):
    ensure_topics(kafka_settings)
    pair = [cluster.topics.log_staged, cluster.topics.log_events]
    done(cluster.admin.create_partitions([NewPartitions(name, 3) for name in pair]))
    while any(len(topic.partitions) < 3 for topic in cluster.describe(pair).values()):
        pass
    with pytest.raises(AdloomError, match="began with 2 partitions and now has 3"):
        ensure_topics(kafka_settings)


def test_an_output_topic_too_small_for_its_messages_is_refused(kafka_settings, cluster):
    name = kafka_settings.kafka.topic_name("dead-letters")
    cluster.admin.create_topics([NewTopic(name, 1)])[name].result()
    with pytest.raises(AdloomError, match=r"dead-letters has max\.message\.bytes"):
        ensure_topics(kafka_settings)


def test_confirming_a_topic_keeps_none_of_its_ids(kafka_settings, cluster):
    def ids():
        gc.collect()
        return sum(type(each) is Uuid for each in gc.get_objects())

    topics = [kafka_settings.kafka.topic_name("events")]
    watch, before = TopicWatch(kafka_settings.kafka, ids_of(cluster.ensure(topics))), ids()
    for _ in range(50):
        watch.confirm(topics)
    assert ids() - before < 5
