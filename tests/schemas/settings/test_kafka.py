import pytest

from adloom.schemas.errors import AdloomError, UsageError
from adloom.schemas.settings import load_settings
from adloom.streams.kafka.config import consumer_config, producer_config
from adloom.streams.kafka.connection import check_connection
from adloom.streams.kafka.topics import Topics


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "adloom.toml").write_text(text)
        return load_settings(tmp_path).kafka

    return load


def test_client_settings_pass_through_quoted_or_not(load):
    kafka = load('[kafka.client]\n"linger.ms" = 9\nsession.timeout.ms = 7000\ncheck.crcs = true')
    assert producer_config(kafka)["linger.ms"] == "9"
    assert consumer_config(kafka, "workers")["session.timeout.ms"] == "7000"
    assert consumer_config(kafka)["check.crcs"] == "true"


def test_secrets_come_from_the_environment_or_a_file(load, tmp_path, monkeypatch):
    kafka = load('[kafka.client]\nsasl.username = { env = "KAFKA_USER" }\nsasl.password = { file = "pw" }')
    monkeypatch.delenv("KAFKA_USER", raising=False)
    with pytest.raises(AdloomError, match="KAFKA_USER"):
        kafka.resolved_client()
    monkeypatch.setenv("KAFKA_USER", "ada")
    with pytest.raises(AdloomError, match="pw"):
        kafka.resolved_client()
    (tmp_path / "pw").write_text(" s3cret\r\n")
    assert kafka.resolved_client() == {"sasl.username": "ada", "sasl.password": " s3cret"}
    assert type(kafka).model_validate_json(kafka.model_dump_json()) == kafka


def test_a_topic_can_have_its_own_name(load):
    topics = Topics.of(load('[kafka]\nprefix = "x-"\n[kafka.topics]\nevents = "clicks"\nlog.events = "log"'))
    assert (topics.events, topics.log_events, topics.dead_letters) == ("clicks", "log", "x-dead-letters")


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ('[kafka.topics]\nevent = "clicks"', "did you mean 'events'"),
        ('[kafka.topics]\nevents = "adloom.ads"', "two topics are named"),
        ('[kafka]\nprefix = "my ads."', "not a topic name"),
        ('[kafka.client]\nisolation.level = "read_uncommitted"', "adloom sets isolation.level itself"),
    ],
)
def test_mistakes_are_named(load, text, sentence):
    with pytest.raises(UsageError, match=sentence):
        load(text)


def test_a_setting_that_librdkafka_lacks_is_named(load):
    with pytest.raises(AdloomError, match=r"linger\.sm"):
        check_connection(load("[kafka.client]\nlinger.sm = 5"))
