"""`[kafka]`: the cluster, the topics and librdkafka's own settings."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from adloom.schemas.errors import AdloomError, quoted, suggestion
from adloom.schemas.settings.section import Duration, Section

TOPICS = (
    "ads",
    "campaigns",
    "events",
    "requests",
    "retrievals",
    "results",
    "dead-letters",
    "served-features",
    "log.staged",
    "log.events",
    "log.catalog",
    "log.identity",
    "log.digests",
)

_TOPIC_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")

# Exactly-once processing rests on these, so they cannot be set.
_RESERVED = {
    "bootstrap.servers": "set kafka.brokers instead",
    "metadata.broker.list": "set kafka.brokers instead",
    "group.id": "set kafka.prefix, which starts every group's id",
    "transactional.id": "set kafka.prefix, which starts every transactional id",
    "oauth_cb": "set kafka.token_callback instead",
    "isolation.level": "remove it",
    "enable.idempotence": "remove it",
    "enable.auto.commit": "remove it",
    "enable.auto.offset.store": "remove it",
}


class Secret(Section):
    """A value that is kept out of adloom.toml: `{ env = "NAME" }` or `{ file = "PATH" }`."""

    env: str | None = None
    file: str | None = None

    def read(self, setting: str) -> str:
        if self.file is not None:
            try:
                return Path(self.file).read_text().rstrip("\r\n")
            except (OSError, UnicodeError) as error:
                reason = error.strerror if isinstance(error, OSError) else "not text"
                raise AdloomError(
                    f"Cannot read {self.file} for {setting} ({reason}): mend that file."
                ) from None
        if value := os.environ.get(self.env or ""):
            return value
        raise AdloomError(f"{setting} comes from the variable {self.env}, which is not set: export it.")


class KafkaSettings(Section):
    """`[kafka]`"""

    brokers: str = Field(default="127.0.0.1:9092", min_length=1)
    prefix: str = "adloom."
    topics: dict[str, str] = Field(default={})
    partitions: int = Field(default=4, ge=1, le=1024)
    replication: int | None = Field(default=None, ge=1, le=32_767)
    topic_config: dict[str, str] = Field(default={})
    connect_timeout: Duration = "10s"
    token_callback: str | None = Field(default=None, pattern=r"^.+:\w+$")  # FILE.py:NAME or MODULE:NAME
    client: dict[str, str | Secret] = Field(default={}, repr=False)

    def topic_name(self, topic: str) -> str:
        return self.topics.get(topic, self.prefix + topic)

    def resolved_client(self) -> dict[str, str]:
        """`client` with its secrets read. Never log it."""
        return {
            name: value.read(f"kafka.client {name}") if isinstance(value, Secret) else value
            for name, value in self.client.items()
        }

    @field_validator("brokers", mode="before")
    @classmethod
    def _join_brokers(cls, brokers: Any) -> Any:
        return ",".join(map(str, brokers)) if isinstance(brokers, list) else brokers

    @field_validator("token_callback")
    @classmethod
    def _from_project(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name and name.rpartition(":")[0].endswith(".py"):
            return str((info.context or {}).get("root", Path()) / Path(name).expanduser())
        return name

    @field_validator("topics", "topic_config", mode="before")
    @classmethod
    def _flatten_table(cls, table: Any) -> Any:
        return dict(_flatten(table)) if isinstance(table, Mapping) else table

    @field_validator("client", mode="before")
    @classmethod
    def _check_client(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, Mapping):
            return table
        root = (info.context or {}).get("root", Path())
        client = dict(_flatten(table))
        for name, value in client.items():
            if name in _RESERVED:
                raise ValueError(f"adloom sets {name} itself; {_RESERVED[name]}")
            if isinstance(value, Mapping) and "file" in value:
                client[name] = {"file": str(root / Path(str(value["file"])).expanduser())}
            elif name.endswith(".location") and isinstance(value, str) and value != "probe":
                client[name] = str(root / Path(value).expanduser())
        return client

    @model_validator(mode="after")
    def _check_topics(self) -> Self:
        for topic in self.topics:
            if topic not in TOPICS:
                raise ValueError(f"unknown topic {quoted(topic)}{suggestion(topic, TOPICS) or '; remove it'}")
        names = [self.topic_name(topic) for topic in TOPICS]
        for name in names:
            if not _TOPIC_NAME.fullmatch(name):
                raise ValueError(f"{quoted(name)} is not a topic name; use letters, digits, '.', '_' and '-'")
            if names.count(name) > 1:
                raise ValueError(f"two topics are named {name!r}; give each its own name")
        return self


def _flatten(table: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    """Kafka's dotted names with text values, whether or not the names were quoted in TOML."""
    for key, value in table.items():
        if isinstance(value, Secret):
            yield within + key, value
        elif isinstance(value, Mapping):
            given = {part: held for part, held in value.items() if held is not None}
            if set(given) in ({"env"}, {"file"}):
                yield within + key, given
            else:
                yield from _flatten(given, f"{within}{key}.")
        elif isinstance(value, list):
            yield within + key, ",".join(map(str, value))
        else:
            yield within + key, str(value).lower() if isinstance(value, bool) else str(value)
