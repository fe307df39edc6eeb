"""`[kafka]`: the cluster and the topics."""

from adloom.schemas.settings.section import Section


class KafkaSettings(Section):
    brokers: str = "127.0.0.1:9092"
    prefix: str = "adloom."
